//! It hangs and fails where NCCL does.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use nccl_emulator::hold;
use nccl_harness::{Layout, Outcome, Rank, Result, SIGKILL, SIGSTOP, Suite, World, why};
use nccl_sys::*;

use crate::raw::{F32, LONG, OK, Raw, api, at, nccl};
use crate::results::capture;

pub fn register(suite: &mut Suite) {
    suite
        .case("a_mismatch_hangs_until_aborted", mismatch)
        .on("p2,t2")
        .emulator_only(why::TESTS_THE_EMULATOR);
    suite
        .case("both_send_first", both_send_first)
        .on("p2,t2")
        .emulator_only(why::TESTS_THE_EMULATOR);
    suite
        .case("only_the_last_abort_waits", only_the_last_abort_waits)
        .on("t2")
        .env("NCCL_EMULATOR_ABORT_MS", 50)
        .emulator_only(why::TESTS_THE_EMULATOR);
    suite
        .case("a_shared_device_is_refused", |rank| {
            let (raw, status) = Raw::start(rank)?;
            assert_eq!(status, ncclResult_t::ncclInvalidUsage);
            let text = unsafe { CStr::from_ptr(api().ncclGetLastError.unwrap()(null_mut())) };
            assert!(text.to_str()?.contains("Duplicate GPU detected"));
            raw.abort();
            Ok(())
        })
        .on("p2,t2")
        .env("NCCL_EMULATOR_DEVICES", 1)
        .env("NCCL_HOSTID", "one")
        .env("NCCL_MULTI_RANK_GPU_ENABLE", 0)
        .emulator_only(why::TESTS_THE_EMULATOR);
    suite
        .case("a_shared_device_can_be_allowed", |rank| {
            assert!(rank.shares_gpu() && rank.device() == 0);
            assert_eq!(Raw::new(rank)?.sum_of(1.0)?, 2.0);
            Ok(())
        })
        .on("p2,t2")
        .env("NCCL_EMULATOR_DEVICES", 1)
        .emulator_only(why::TESTS_THE_EMULATOR);

    for (name, signal) in [("killed", SIGKILL), ("stopped", SIGSTOP)] {
        let name = format!("a_peer_is_{name}");
        suite.script(&name, move |rank| lose_rank_1(rank, signal == SIGKILL));
        suite
            .fault(name.clone(), move |layout| {
                let mut world = World::start(layout)?;
                world.start_case(&name);
                (0..3).try_for_each(|rank| world.wait_for_note(rank, "connected", LONG))?;
                world.signal(1, signal);
                assert_eq!(
                    [0, 2].map(|rank| world.outcome(rank, LONG)),
                    [Outcome::Passed, Outcome::Passed]
                );
                Ok(())
            })
            .on("p3")
            .env("NCCL_HOSTID", "host-{rank}")
            .emulator_only(why::TESTS_THE_EMULATOR);
    }
    blocks_the_host(suite, "a_first_call_without_its_peer", |rank| {
        let raw = Raw::new(rank)?;
        if rank.rank() == 0 {
            rank.note("calling");
            raw.sum(&raw.stream.alloc_zeros(1)?);
        }
        Ok(())
    });
    blocks_the_host(suite, "an_abort_under_a_live_graph", |rank| {
        let raw = Raw::new(rank)?;
        let buffer = raw.stream.alloc_zeros(1)?;
        let _graph = capture(&raw.stream, || raw.sum(&buffer))?;
        rank.note("calling");
        raw.abort();
        Ok(())
    });
}

fn blocks_the_host(suite: &mut Suite, name: &'static str, script: fn(&mut Rank) -> Result) {
    suite.script(name, script);
    suite
        .test(format!("{name}_blocks"), move || {
            let mut world = World::start(Layout::processes(2))?;
            world.start_case(name);
            world.wait_for_note(0, "calling", LONG)?;
            assert_eq!(world.outcome(0, Duration::from_millis(100)), Outcome::Hung);
            Ok(())
        })
        .emulator_only(why::TESTS_THE_EMULATOR);
}

fn abort_while_stuck(rank: &Rank, raw: Raw) -> Result {
    assert!(raw.is_stuck()?);
    rank.barrier();
    let stream = raw.stream.clone();
    raw.abort();
    Ok(stream.synchronize()?)
}

fn only_the_last_abort_waits(rank: &mut Rank) -> Result {
    let raw = Raw::new(rank)?;
    let buffer = raw.stream.alloc_zeros::<f32>(1)?;
    let held = hold(raw.stream.cu_stream());
    raw.sum(&buffer);
    if rank.rank() == 0 {
        let start = Instant::now();
        raw.abort();
        assert!(start.elapsed() >= Duration::from_millis(50));
        rank.barrier();
        std::thread::sleep(Duration::from_millis(200));
    } else {
        drop(held);
        let start = Instant::now();
        rank.barrier();
        raw.abort();
        assert!(start.elapsed() >= Duration::from_millis(200));
    }
    Ok(())
}

fn mismatch(rank: &mut Rank) -> Result {
    let raw = Raw::new(rank)?;
    let buffer = raw.stream.clone_htod(&[1f32, 1.0])?;
    assert_eq!(raw.try_sum(at(&buffer), 1 + rank.rank()), OK);
    abort_while_stuck(rank, raw)?;
    assert!(![1.0, 2.0].contains(&buffer.stream().clone_dtoh(&buffer)?[0]));
    Ok(())
}

fn both_send_first(rank: &mut Rank) -> Result {
    let (raw, peer) = (Raw::new(rank)?, 1 - rank.rank() as i32);
    let (input, output) = (
        raw.stream.alloc_zeros::<f32>(1)?,
        raw.stream.alloc_zeros::<f32>(1)?,
    );
    let exchange = || {
        nccl!(ncclSend(at(&input), 1, F32, peer, raw.comm, raw.cu()));
        nccl!(ncclRecv(at(&output), 1, F32, peer, raw.comm, raw.cu()));
    };
    nccl!(ncclGroupStart());
    exchange();
    nccl!(ncclGroupEnd());
    raw.stream.synchronize()?;
    exchange();
    abort_while_stuck(rank, raw)
}

fn lose_rank_1(rank: &mut Rank, dies: bool) -> Result {
    let raw = Raw::new(rank)?;
    raw.sum_of(1.0)?;
    rank.note("connected");
    while rank.rank() == 1 {
        std::thread::park();
    }
    rank.barrier();
    // More than a socket holds, so that sending to a stopped peer stalls too.
    let buffer = raw.stream.alloc_zeros(4 << 20)?;
    raw.sum(&buffer);
    raw.wait_for_status(if dies {
        ncclResult_t::ncclRemoteError
    } else {
        OK
    });
    assert!(raw.is_stuck()?);
    let mut smaller = raw.with(null_mut());
    let status = unsafe {
        api().ncclCommShrink.unwrap()(raw.comm, &mut 1, 1, &mut smaller.comm, null_mut(), 1)
    };
    if dies {
        assert_eq!(status, ncclResult_t::ncclRemoteError);
    } else {
        assert_eq!((status, smaller.sum_of(1.0)?), (OK, 2.0));
    }
    raw.abort();
    Ok(())
}
