//! Garbage spreads as it does on NCCL, and its mark follows it.

use std::time::{Duration, Instant};

use cudarc::driver::{CudaSlice, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use nccl_emulator::Garbage::{self, CallsDiffered, Cancelled};
use nccl_emulator::{fail_connection, garbage, hold, model};
use nccl_harness::{Rank, Result, Suite, why};
use nccl_sys::*;

use crate::raw::{F32, Raw, api, at, nccl};

const LEN: usize = 4;
const U32: ncclDataType_t = ncclDataType_t::ncclUint32;

pub fn register(suite: &mut Suite) {
    let mut case = |name: &str, layouts, env: &[(&str, &str)], body: fn(&mut Rank) -> Result| {
        let options = suite.case(format!("garbage::{name}"), body);
        options.on(layouts).emulator_only(why::TESTS_THE_EMULATOR);
        for (name, value) in env {
            options.env(name, value);
        }
    };
    let apart = ("NCCL_HOSTID", "host-{rank}");
    let two_and_one = ("NCCL_HOSTID", "host-{rank/2}");
    let nvlink = ("NCCL_MNNVL_ENABLE", "1");
    case("a_neighbour_forwards_it", "p3", &[two_and_one], forwarded);
    case("it_leaves_no_lone_rank", "p2", &[apart], |rank| {
        cancel_queued_calls(rank, false)
    });
    case("it_reaches_the_host", "p2,t2", &[], |rank| {
        cancel_queued_calls(rank, true)
    });
    case("it_crosses_nvlink", "p2", &[apart, nvlink], |rank| {
        cancel_queued_calls(rank, true)
    });
    case(
        "collectives_that_differ_finish",
        "p2,t2",
        &[],
        collectives_differ,
    );
    case("messages_that_differ_finish", "p2,t2", &[], messages_differ);
    case("its_mark_follows_the_data", "p2,t2", &[], mark_follows);
    case("a_failed_connection_cancels", "p3", &[], failed_connection);
}

fn ones(raw: &Raw) -> Result<CudaSlice<f32>> {
    Ok(raw.stream.clone_htod(&[1.0; LEN])?)
}

fn mark(buffer: &CudaSlice<f32>) -> Result<Option<Garbage>> {
    buffer.stream().synchronize()?;
    Ok(garbage(at(buffer) as u64, buffer.num_bytes()))
}

fn broadcast(raw: &Raw, buffer: &CudaSlice<f32>, root: i32) {
    nccl!(ncclBroadcast(
        at(buffer),
        at(buffer),
        LEN,
        F32,
        root,
        raw.comm,
        raw.cu()
    ));
}

/// From rank 0 to rank 1.
fn message(rank: &Rank, raw: &Raw, buffer: &CudaSlice<f32>, count: usize, of: ncclDataType_t) {
    match rank.rank() {
        0 => nccl!(ncclSend(at(buffer), count, of, 1, raw.comm, raw.cu())),
        _ => nccl!(ncclRecv(at(buffer), count, of, 0, raw.comm, raw.cu())),
    }
}

/// Rank 0 is cancelled before it sends, and rank 2 on the other host hears of it only from rank 1.
fn forwarded(rank: &mut Rank) -> Result {
    let raw = Raw::new(rank)?;
    raw.sum_of(1.0)?;
    let buffer = ones(&raw)?;
    if rank.rank() == 0 {
        abort_before(raw, |raw| broadcast(raw, &buffer, 0));
        rank.barrier();
        return Ok(());
    }
    if rank.rank() == 2 {
        broadcast(&raw, &buffer, 0);
        assert!(raw.is_stuck()?);
    }
    rank.barrier();
    if rank.rank() == 1 {
        broadcast(&raw, &buffer, 0);
    }
    assert_eq!(mark(&buffer)?, Some(Cancelled));
    assert_ne!(raw.stream.clone_dtoh(&buffer)?, [1.0; LEN]);
    Ok(())
}

/// Makes `calls`, and aborts before their kernels start.
fn abort_before(raw: Raw, calls: impl FnOnce(&Raw)) {
    let held = hold(raw.stream.cu_stream());
    calls(&raw);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(200));
            drop(held);
        });
        raw.abort();
    });
}

fn cancel_queued_calls(rank: &mut Rank, reaches_rank_1: bool) -> Result {
    let raw = Raw::new(rank)?;
    let [sent, summed, own] = [ones(&raw)?, ones(&raw)?, ones(&raw)?];
    raw.sum_of(1.0)?;
    message(rank, &raw, &sent, LEN, F32);
    assert_eq!(mark(&sent)?, None);
    let calls = |raw: &Raw| {
        message(rank, raw, &sent, LEN, F32);
        raw.sum(&summed);
        broadcast(raw, &own, 1);
    };
    if rank.rank() == 0 {
        abort_before(raw, calls);
        assert_eq!([mark(&sent)?, mark(&summed)?], [None, Some(Cancelled)]);
        rank.barrier();
        return Ok(());
    }
    calls(&raw);
    rank.barrier();
    if reaches_rank_1 {
        let marks = [mark(&sent)?, mark(&summed)?, mark(&own)?];
        assert_eq!(marks, [Some(Cancelled), Some(Cancelled), None]);
    } else {
        assert!(raw.is_stuck()?);
    }
    raw.abort();
    Ok(())
}

/// The result of an all-reduce that rank 0 makes as a sum of floats, and rank 1 as `other`.
fn reduce_unlike(
    rank: &Rank,
    raw: &Raw,
    other: (ncclDataType_t, ncclRedOp_t),
) -> Result<CudaSlice<f32>> {
    let (buffer, (of, operator)) = (
        ones(raw)?,
        [(F32, ncclRedOp_t::ncclSum), other][rank.rank()],
    );
    nccl!(ncclAllReduce(
        at(&buffer),
        at(&buffer),
        LEN,
        of,
        operator,
        raw.comm,
        raw.cu()
    ));
    Ok(buffer)
}

fn collectives_differ(rank: &mut Rank) -> Result {
    let raw = Raw::new(rank)?;
    for other in [(F32, ncclRedOp_t::ncclMax), (U32, ncclRedOp_t::ncclSum)] {
        assert_eq!(
            mark(&reduce_unlike(rank, &raw, other)?)?,
            Some(CallsDiffered)
        );
    }
    let buffer = ones(&raw)?;
    broadcast(&raw, &buffer, 1 - rank.rank() as i32);
    assert_eq!(mark(&buffer)?, Some(CallsDiffered));
    assert_eq!(raw.sum_of(1.0)?, 2.0);
    Ok(())
}

fn messages_differ(rank: &mut Rank) -> Result {
    let raw = Raw::new(rank)?;
    let buffer = ones(&raw)?;
    let bytes = (4 * LEN, ncclDataType_t::ncclUint8);
    for (received_as, expected) in [((LEN, U32), Some(CallsDiffered)), (bytes, None)] {
        let (count, of) = [(LEN, F32), received_as][rank.rank()];
        message(rank, &raw, &buffer, count, of);
        assert_eq!(mark(&buffer)?, expected.filter(|_| rank.rank() == 1));
    }
    Ok(())
}

fn mark_follows(rank: &mut Rank) -> Result {
    model("copy_floats", |launch| {
        let (from, to) = (launch.input::<f32>(0, LEN), launch.output::<f32>(1, LEN));
        move || to.write(&from.read())
    });
    let raw = Raw::new(rank)?;
    let (stream, marked) = (&raw.stream, Some(CallsDiffered));
    let module = stream.context().load_module(Ptx::from_src(""))?;
    let kernel = module.load_function("copy_floats")?;
    let run_kernel = |from: &CudaSlice<f32>, to: &CudaSlice<f32>| {
        let config = LaunchConfig::for_num_elems(1);
        unsafe {
            stream
                .launch_builder(&kernel)
                .arg(from)
                .arg(to)
                .launch(config)
        }
    };
    let first = reduce_unlike(rank, &raw, (F32, ncclRedOp_t::ncclMax))?;
    let (mut copied, computed) = (ones(&raw)?, ones(&raw)?);
    stream.memcpy_dtod(&first, &mut copied)?;
    run_kernel(&copied, &computed)?;
    assert_eq!([mark(&copied)?, mark(&computed)?], [marked; 2]);

    // Rank 1 has clean data each time, and gets the mark from rank 0.
    let sends: [&dyn Fn(); 2] = [&|| raw.sum(&computed), &|| {
        message(rank, &raw, &computed, LEN, F32)
    }];
    for send in sends {
        if rank.rank() == 1 {
            run_kernel(&ones(&raw)?, &computed)?;
            assert_eq!(mark(&computed)?, None);
        }
        send();
        assert_eq!(mark(&computed)?, marked);
    }

    stream.memset_zeros(&mut copied.slice_mut(1..2))?;
    stream.memcpy_htod(&[1.0], &mut copied.slice_mut(2..3))?;
    stream.synchronize()?;
    let elements = [0, 4, 8, 12].map(|offset| garbage(at(&copied) as u64 + offset, 4));
    assert_eq!(elements, [marked, None, None, marked]);
    Ok(())
}

/// Ranks 1 and 2 wait for a root that never calls, until rank 1's next launch fails.
fn failed_connection(rank: &mut Rank) -> Result {
    let (raw, delay) = (Raw::new(rank)?, Duration::from_millis(20));
    raw.sum_of(1.0)?;
    let buffer = ones(&raw)?;
    if rank.rank() > 0 {
        broadcast(&raw, &buffer, 0);
        assert!(raw.is_stuck()?);
    }
    rank.barrier();
    if rank.rank() == 1 {
        fail_connection(raw.comm, delay);
        let (start, buffer) = (Instant::now(), at(&buffer));
        let status = unsafe { (api().ncclSend)(buffer, LEN, F32, 0, raw.comm, raw.cu()) };
        assert_eq!(status, ncclResult_t::ncclSystemError);
        assert!(start.elapsed() >= delay);
    }
    assert_eq!(mark(&buffer)?, (rank.rank() > 0).then_some(Cancelled));
    rank.barrier();
    raw.abort();
    Ok(())
}
