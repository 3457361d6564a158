//! Correct programs give correct results.

use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaStream, DriverError, result};
use nccl_emulator::hold;
use nccl_harness::{Rank, Result, Suite, why};
use nccl_sys::*;

use crate::raw::{F32, OK, Raw, api, at, nccl, shared_id, stream_on};

pub fn register(suite: &mut Suite) {
    suite
        .case("collectives", collectives)
        .emulator_only(why::TESTS_THE_EMULATOR);
    suite
        .case("ring", ring)
        .emulator_only(why::TESTS_THE_EMULATOR);
    suite
        .case("types_and_operators", types_and_operators)
        .on("p2")
        .emulator_only(why::TESTS_THE_EMULATOR);
    for (name, case) in [
        (
            "split_shrink_grow",
            split_shrink_grow as fn(&mut Rank) -> Result,
        ),
        ("groups_defer", groups_defer),
        ("issue_order_across_streams", issue_order_across_streams),
        ("graphs", graphs),
        ("windows", windows),
    ] {
        suite
            .case(name, case)
            .on("p3,t4")
            .emulator_only(why::TESTS_THE_EMULATOR);
    }
    suite
        .case("nothing_leaks", nothing_leaks)
        .on("p2")
        .emulator_only(why::TESTS_THE_EMULATOR);
    suite
        .case("nonblocking", nonblocking)
        .on("p2,t2")
        .env("NCCL_COMM_BLOCKING", 0)
        .emulator_only(why::TESTS_THE_EMULATOR);
    suite
        .case("an_old_version", |rank| {
            assert_eq!(load()?.version(), Version::new(2, 15, 5));
            assert!(api().ncclCommFinalize.is_some() && api().ncclCommSplit.is_none());
            let raw = Raw::new(rank)?;
            assert_eq!(raw.sum_of(1.0)?, 1.0);
            assert_eq!(raw.try_sum(null_mut(), 0), ncclResult_t(99));
            Ok(())
        })
        .on("p1")
        .env("NCCL_EMULATOR_VERSION", "2.15.5")
        .env("NCCL_EMULATOR_FAIL", "ncclAllReduce=99@1")
        .emulator_only(why::TESTS_THE_EMULATOR);
}

fn collectives(rank: &mut Rank) -> Result {
    let raw = rank.cached(Raw::new)?;
    let (n, me, root) = (rank.size(), rank.rank(), rank.size() - 1);
    let value = |rank: usize, index: usize| (100 * rank + index) as f32;
    let total = |index| (0..n).map(|rank| value(rank, index)).sum::<f32>();
    let input = raw
        .stream
        .clone_htod(&Vec::from_iter((0..n).map(|index| value(me, index))))?;
    let output = raw.stream.alloc_zeros::<f32>(n)?;
    let check = |expected: Vec<f32>| -> Result {
        assert_eq!(raw.stream.clone_dtoh(&output)?[..expected.len()], expected);
        Ok(())
    };
    let each = |element: &dyn Fn(usize) -> f32| Vec::from_iter((0..n).map(element));
    let on_root = |expected| if me == root { expected } else { Vec::new() };
    let (from, to, sum, comm, stream) = (
        at(&input),
        at(&output),
        ncclRedOp_t::ncclSum,
        raw.comm,
        raw.cu(),
    );
    nccl!(ncclAllReduce(from, to, n, F32, sum, comm, stream));
    check(each(&total))?;
    nccl!(ncclBroadcast(from, to, n, F32, root as i32, comm, stream));
    check(each(&|index| value(root, index)))?;
    nccl!(ncclReduce(from, to, n, F32, sum, root as i32, comm, stream));
    check(on_root(each(&total)))?;
    nccl!(ncclAllGather(from, to, 1, F32, comm, stream));
    check(each(&|rank| value(rank, 0)))?;
    nccl!(ncclReduceScatter(from, to, 1, F32, sum, comm, stream));
    check(vec![total(me)])?;
    nccl!(ncclAlltoAll?(from, to, 1, F32, comm, stream));
    check(each(&|rank| value(rank, me)))?;
    nccl!(ncclGather?(from, to, 1, F32, root as i32, comm, stream));
    check(on_root(each(&|rank| value(rank, 0))))?;
    nccl!(ncclScatter?(from, to, 1, F32, root as i32, comm, stream));
    check(vec![value(root, me)])
}

fn ring(rank: &mut Rank) -> Result {
    let raw = rank.cached(Raw::new)?;
    let (n, me, len) = (rank.size() as i32, rank.rank() as i32, 1 << 20);
    let (input, output) = (
        raw.stream.clone_htod(&vec![me as f32; len])?,
        raw.stream.alloc_zeros::<f32>(len)?,
    );
    nccl!(ncclGroupStart());
    nccl!(ncclSend(
        at(&input),
        len,
        F32,
        (me + 1) % n,
        raw.comm,
        raw.cu()
    ));
    nccl!(ncclRecv(
        at(&output),
        len,
        F32,
        (me + n - 1) % n,
        raw.comm,
        raw.cu()
    ));
    nccl!(ncclGroupEnd());
    assert!(raw.stream.clone_dtoh(&output)? == vec![((me + n - 1) % n) as f32; len]);
    Ok(())
}

fn types_and_operators(rank: &mut Rank) -> Result {
    let raw = rank.cached(Raw::new)?;
    let encode = |data_type, value: u8| match data_type {
        0 | 1 => vec![value],
        2 | 3 => u32::from(value).to_ne_bytes().to_vec(),
        4 | 5 => u64::from(value).to_ne_bytes().to_vec(),
        6 => half::f16::from(value).to_ne_bytes().to_vec(),
        7 => f32::from(value).to_ne_bytes().to_vec(),
        8 => f64::from(value).to_ne_bytes().to_vec(),
        9 => half::bf16::from(value).to_ne_bytes().to_vec(),
        10 => vec![float8::F8E4M3::from_f32(value.into()).to_bits()],
        _ => vec![float8::F8E5M2::from_f32(value.into()).to_bits()],
    };
    for code in 0..12 {
        let (data_type, mut scaled) = (ncclDataType_t(code), ncclRedOp_t(0));
        let mut factor = encode(code, [1, 3][rank.rank()]);
        nccl!(ncclRedOpCreatePreMulSum(
            &mut scaled,
            factor.as_mut_ptr().cast(),
            data_type,
            ncclScalarResidence_t(1),
            raw.comm
        ));
        for (operator, expected) in [(0, 6), (1, 8), (2, 4), (3, 2), (4, 3), (scaled.0, 14)] {
            let buffer = raw.stream.clone_htod(&encode(code, [2, 4][rank.rank()]))?;
            nccl!(ncclAllReduce(
                at(&buffer),
                at(&buffer),
                1,
                data_type,
                ncclRedOp_t(operator),
                raw.comm,
                raw.cu()
            ));
            assert_eq!(
                raw.stream.clone_dtoh(&buffer)?,
                encode(code, expected),
                "type {code}, operator {operator}"
            );
        }
        nccl!(ncclRedOpDestroy(scaled, raw.comm));
    }
    Ok(())
}

fn split_shrink_grow(rank: &mut Rank) -> Result {
    let raw = rank.cached(Raw::new)?;
    let (n, me, mut comm, mut number) = (rank.size() as i32, rank.rank() as i32, null_mut(), 0);
    nccl!(ncclCommSplit?(
        raw.comm,
        if me == 0 { -1 } else { 5 },
        -me,
        &mut comm,
        null_mut()
    ));
    assert_eq!(comm.is_null(), me == 0);
    if me > 0 {
        nccl!(ncclCommUserRank(comm, &mut number));
        assert_eq!(
            (number, raw.with(comm).sum_of(1.0)?),
            (n - 1 - me, (n - 1) as f32)
        );
    }
    let mut smaller = raw.with(null_mut());
    if me < n - 1 {
        nccl!(ncclCommShrink?(
            raw.comm,
            &mut (n - 1),
            1,
            &mut smaller.comm,
            null_mut(),
            0
        ));
        assert_eq!(smaller.sum_of(1.0)?, (n - 1) as f32);
    }
    let id = shared_id(rank, |id| nccl!(ncclCommGetUniqueId?(smaller.comm, id)));
    let (id, number) = (
        if me == 0 || me == n - 1 { &id } else { null() },
        if me == n - 1 { me } else { -1 },
    );
    nccl!(ncclCommGrow?(
        smaller.comm,
        n,
        id,
        number,
        &mut comm,
        null_mut()
    ));
    assert_eq!(raw.with(comm).sum_of(1.0)?, n as f32);
    Ok(())
}

fn groups_defer(rank: &mut Rank) -> Result {
    let raw = rank.cached(Raw::new)?;
    let buffer = raw.stream.clone_htod(&[1.0])?;
    nccl!(ncclGroupStart());
    raw.sum(&buffer);
    assert_eq!(raw.stream.clone_dtoh(&buffer)?, [1.0]);
    nccl!(ncclGroupEnd());
    nccl!(ncclGroupStart());
    raw.sum(&buffer);
    let refused = raw.with(null_mut()).try_sum(null_mut(), 1);
    assert_eq!(
        [refused, unsafe { (api().ncclGroupEnd)() }],
        [ncclResult_t::ncclInvalidArgument; 2]
    );
    assert_eq!(raw.stream.clone_dtoh(&buffer)?, [rank.size() as f32]);
    Ok(())
}

fn issue_order_across_streams(rank: &mut Rank) -> Result {
    let raw = rank.cached(Raw::new)?;
    let (buffer, other) = (raw.stream.clone_htod(&[1.0])?, stream_on(rank.device())?);
    let held = hold(raw.stream.cu_stream());
    raw.sum(&buffer);
    nccl!(ncclAllReduce(
        at(&buffer),
        at(&buffer),
        1,
        F32,
        ncclRedOp_t::ncclSum,
        raw.comm,
        other.cu_stream().cast()
    ));
    let second = other.record_event(None)?;
    assert!(raw.is_stuck()? && !second.is_complete());
    drop(held);
    assert_eq!(other.clone_dtoh(&buffer)?, [rank.size().pow(2) as f32]);
    Ok(())
}

pub fn capture(
    stream: &std::sync::Arc<CudaStream>,
    body: impl FnOnce(),
) -> std::result::Result<CudaGraph, DriverError> {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    body();
    Ok(stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?
        .unwrap())
}

fn graphs(rank: &mut Rank) -> Result {
    let raw = rank.cached(Raw::new)?;
    let (stream, side) = (&raw.stream, stream_on(rank.device())?);
    let mut buffer = stream.clone_htod(&[1.0, 1.0])?;
    let mut fork = || {
        side.join(stream).unwrap();
        side.memset_zeros(&mut buffer.slice_mut(1..)).unwrap();
    };
    let error = |body: &mut dyn FnMut()| capture(stream, body).err().map(|error| error.0);
    assert_eq!(
        error(&mut fork),
        Some(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
    );
    let invalidated = Some(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    assert_eq!(
        error(&mut || assert!(stream.synchronize().is_err())),
        invalidated
    );
    assert_eq!(
        error(&mut || assert!(stream.join(&side).is_err())),
        invalidated
    );
    let address = at(&buffer);
    let graph = capture(stream, || {
        side.join(stream).unwrap();
        side.memset_zeros(&mut buffer.slice_mut(1..)).unwrap();
        stream.join(&side).unwrap();
        assert_eq!(raw.try_sum(address, 2), OK);
    })?;
    assert_eq!(stream.clone_dtoh(&buffer)?, [1.0, 1.0]);
    graph.launch()?;
    graph.launch()?;
    assert_eq!(
        stream.clone_dtoh(&buffer)?,
        [rank.size().pow(2) as f32, 0.0]
    );
    Ok(())
}

fn windows(rank: &mut Rank) -> Result {
    let raw = rank.cached(Raw::new)?;
    let (n, me, mut memory, mut window) = (
        rank.size() as i32,
        rank.rank() as i32,
        null_mut(),
        null_mut(),
    );
    nccl!(ncclMemAlloc?(&mut memory, 8));
    let mut seen = [0f32; 2];
    unsafe { result::memcpy_dtoh_sync(&mut seen, memory as sys::CUdeviceptr) }?;
    assert_ne!(seen, [0.0; 2], "fresh memory holds junk");
    unsafe { result::memcpy_htod_sync(memory as _, &[me as f32]) }?;
    nccl!(ncclCommWindowRegister?(raw.comm, memory, 8, &mut window, 1));
    nccl!(ncclPutSignal?(
        memory,
        1,
        F32,
        (me + 1) % n,
        window,
        4,
        0,
        0,
        0,
        raw.comm,
        raw.cu()
    ));
    let mut signal = ncclWaitSignalDesc_t {
        opCnt: 1,
        peer: (me + n - 1) % n,
        sigIdx: 0,
        ctx: 0,
    };
    nccl!(ncclWaitSignal?(1, &mut signal, raw.comm, raw.cu()));
    unsafe { result::memcpy_dtoh_async(&mut seen, memory as _, raw.stream.cu_stream()) }?;
    assert_eq!(seen, [me as f32, signal.peer as f32]);
    nccl!(ncclCommWindowDeregister?(raw.comm, window));
    nccl!(ncclMemFree?(memory));
    Ok(())
}

fn nothing_leaks(rank: &mut Rank) -> Result {
    let raw = rank.cached(Raw::new)?;
    let usage = || -> Result<_> {
        raw.stream.context().synchronize()?;
        let count = |folder| std::fs::read_dir(folder).map(Iterator::count);
        Ok((
            count("/proc/self/task")?,
            count("/proc/self/fd")?,
            raw.stream.context().mem_get_info()?,
        ))
    };
    let before = usage()?;
    for _ in 0..20 {
        assert_eq!(Raw::new(rank)?.sum_of(1.0)?, 2.0);
    }
    // A destroyed stream's thread takes a moment to go. The case times out if anything stays.
    let grew = |now: (usize, usize, (usize, usize))| {
        now.0 > before.0 || now.1 > before.1 || now.2 != before.2
    };
    while grew(usage()?) {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    Ok(())
}

fn nonblocking(rank: &mut Rank) -> Result {
    let (raw, status) = Raw::start(rank)?;
    assert_eq!(status, ncclResult_t::ncclInProgress);
    raw.wait_for_status(OK);
    let buffer = raw.stream.clone_htod(&[1f32])?;
    // Rank 0's first launch cannot happen until rank 1 connects.
    if rank.rank() == 1 {
        rank.barrier();
    }
    assert_eq!(raw.try_sum(at(&buffer), 1), ncclResult_t::ncclInProgress);
    if rank.rank() == 0 {
        assert_eq!(raw.stream.clone_dtoh(&buffer)?, [1.0]);
        assert_eq!(
            unsafe { (api().ncclCommCount)(raw.comm, &mut 0) },
            ncclResult_t::ncclInvalidArgument
        );
        rank.barrier();
    }
    raw.wait_for_status(OK);
    assert_eq!(raw.stream.clone_dtoh(&buffer)?, [2.0]);
    Ok(())
}
