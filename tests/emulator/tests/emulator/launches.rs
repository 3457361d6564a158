//! The order within one launch, where the wrong one hangs on NCCL.

use nccl_harness::{Rank, Result, Suite, why};

use crate::raw::{F32, Raw, at, nccl};

pub fn register(suite: &mut Suite) {
    for (name, case) in [
        (
            "messages_wait_for_a_large_collective",
            messages_wait as fn(&mut Rank) -> Result,
        ),
        (
            "messages_take_turns_with_an_all_to_all",
            messages_take_turns,
        ),
    ] {
        suite
            .case(name, case)
            .on("p2")
            .emulator_only(why::TESTS_THE_EMULATOR);
    }
}

/// From rank 0 to rank 1.
fn message(rank: &Rank, raw: &Raw, buffer: *mut std::ffi::c_void) {
    match rank.rank() {
        0 => nccl!(ncclSend(buffer, 1, F32, 1, raw.comm, raw.cu())),
        _ => nccl!(ncclRecv(buffer, 1, F32, 0, raw.comm, raw.cu())),
    }
}

fn group(calls: impl FnOnce()) {
    nccl!(ncclGroupStart());
    calls();
    nccl!(ncclGroupEnd());
}

fn hangs(rank: &Rank, raw: Raw) -> Result {
    rank.barrier();
    assert!(raw.is_stuck()?);
    rank.barrier();
    raw.abort();
    Ok(())
}

/// Rank 0 groups them, and rank 1 makes the sum once it has the message.
fn messages_wait(rank: &mut Rank) -> Result {
    let raw = Raw::new(rank)?;
    let zeros = |len| raw.stream.alloc_zeros::<f32>(len);
    let (sent, small, large) = (zeros(1)?, zeros(1)?, zeros(1 << 18)?);
    raw.sum(&small);
    for terms in [&small, &large] {
        raw.stream.synchronize()?;
        let calls = || {
            message(rank, &raw, at(&sent));
            raw.sum(terms);
        };
        match rank.rank() {
            0 => group(calls),
            _ => calls(),
        }
    }
    hangs(rank, raw)
}

fn messages_take_turns(rank: &mut Rank) -> Result {
    let raw = Raw::new(rank)?;
    let zeros = |len| raw.stream.alloc_zeros::<f32>(len);
    let (sent, input, output) = (zeros(1)?, zeros(2)?, zeros(2)?);
    let own_message = || message(rank, &raw, at(&sent));
    let all_to_all = || {
        nccl!(ncclAlltoAll?(
            at(&input),
            at(&output),
            1,
            F32,
            raw.comm,
            raw.cu()
        ))
    };
    let mut calls: [&dyn Fn(); 2] = [&own_message, &all_to_all];
    group(|| calls.iter().for_each(|call| call()));
    raw.stream.synchronize()?;
    calls.rotate_left(rank.rank());
    group(|| calls.iter().for_each(|call| call()));
    hangs(rank, raw)
}
