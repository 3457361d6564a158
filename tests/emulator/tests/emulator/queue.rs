//! The launch queue fills, and blocks what a GPU's blocks.

use std::thread::{scope, sleep};
use std::time::Duration;

use cudarc::driver::sys;
use nccl_emulator::hold;
use nccl_harness::{Rank, Result, Suite, why};

use crate::raw::{OK, Raw, at};

const DEPTH: usize = 4;
const PAUSE: Duration = Duration::from_millis(100);

pub fn register(suite: &mut Suite) {
    suite
        .case("a_full_queue_blocks", a_full_queue_blocks)
        .on("p1")
        .env("NCCL_EMULATOR_QUEUE", DEPTH)
        .emulator_only(why::TESTS_THE_EMULATOR);
}

fn a_full_queue_blocks(rank: &mut Rank) -> Result {
    let raw = Raw::new(rank)?;
    let (stream, context) = (&raw.stream, raw.stream.context());
    let (other, buffer) = (context.new_stream()?, stream.alloc_zeros::<f32>(1)?);
    let (early, late) = (context.new_event(None)?, context.new_event(None)?);
    let held = hold(stream.cu_stream());
    for _ in 0..DEPTH {
        raw.sum(&buffer);
        early.record(stream)?;
        stream.wait(&early)?;
    }
    let comm = raw.comm as usize;
    scope(|scope| {
        let launch = scope.spawn(|| {
            let raw = std::mem::ManuallyDrop::new(Raw {
                comm: comm as _,
                stream: stream.clone(),
            });
            assert_eq!(raw.try_sum(at(&buffer), 1), OK);
        });
        sleep(PAUSE);
        let blocked = [
            launch,
            scope.spawn(|| late.record(stream).unwrap()),
            scope.spawn(|| _ = unsafe { sys::cuStreamQuery(stream.cu_stream()) }),
            scope.spawn(|| _ = early.is_complete()),
            scope.spawn(|| drop(context.new_event(None))),
            scope.spawn(|| drop(context.new_stream())),
        ];
        stream.capture_status()?;
        drop(other.alloc_zeros::<f32>(1)?);
        other.wait(&early)?;
        early.record(&other)?;
        sleep(PAUSE);
        assert!(blocked.iter().all(|thread| !thread.is_finished()));
        drop(held);
        Ok(())
    })
}
