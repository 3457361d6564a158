//! A refused call is not in the history, where it would make its rank seem ahead of the others.

use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::DevicePtr;
use nccl::{AllReduce, AllToAll, DataType, RawBuffer};
use nccl_harness::fixture::{Fixture, assert_fails, builder};
use nccl_harness::{Result, Suite, why};
use serde_json::Value;

use crate::cases::case;

pub fn register(suite: &mut Suite) {
    case(suite, a_group_that_mixes_kinds_is_left_out)
        .on("p2,t2")
        .gpu_layouts("p2", why::SLOW);
    case(suite, a_group_that_runs_out_of_memory_is_left_out)
        .on("p2,t2")
        .gpu_layouts("p2", why::SLOW);
    case(suite, a_call_that_nccl_refuses_is_left_out)
        .env("NCCL_EMULATOR_FAIL", "ncclBroadcast=4")
        .emulator_only(why::INJECTS)
        .on("p2");
}

fn calls(fixture: &Fixture) -> Result<Vec<Value>> {
    let file = fixture.comm.write_history(fixture.world.scratch_dir())?;
    let mut history: Value = serde_json::from_slice(&std::fs::read(file)?)?;
    Ok(serde_json::from_value(history["calls"].take())?)
}

/// Only rank 0 makes the call, which must fail with `why`.
fn assert_left_out(
    fixture: &Fixture,
    why: &str,
    call: impl FnOnce() -> nccl::Result<()>,
) -> Result {
    fixture.assert_usable(&fixture.comm)?;
    let before = calls(fixture)?;
    if fixture.rank() == 0 {
        assert_fails(call(), why);
    }
    let after = calls(fixture)?;
    assert_eq!(after.last(), before.last());
    assert!(after == before, "the refusal changed earlier calls");

    fixture.assert_usable(&fixture.comm)?;
    let last_number = |calls: &[Value]| calls.last().and_then(|call| call["collective"].as_u64());
    let earlier = last_number(&before).ok_or("the all-reduce has no number")?;
    assert_eq!(last_number(&calls(fixture)?), Some(earlier + 1));
    Ok(())
}

fn a_group_that_mixes_kinds_is_left_out(fixture: &Fixture) -> Result {
    let nonblocking = fixture.new_comm(builder().blocking(false))?;
    let (mut first, mut second) = (fixture.untouched(8)?, fixture.untouched(8)?);
    assert_left_out(fixture, "it mixes blocking and nonblocking", || {
        nccl::group(|g| {
            g.add(&fixture.comm, AllReduce::in_place(&mut first, Sum))?;
            g.add(&nonblocking, AllReduce::in_place(&mut second, Sum))
        })
    })?;
    fixture.close(nonblocking)
}

fn a_group_that_runs_out_of_memory_is_left_out(fixture: &Fixture) -> Result {
    let (mut small, memory) = (fixture.untouched(8)?, fixture.untouched(8)?);
    let address = memory.device_ptr(&fixture.stream).0;
    // SAFETY: the call copies its buffer first, and no GPU has room for 4 TiB, so it is refused.
    let mut huge = unsafe { RawBuffer::new(address, 1 << 42, DataType::U8) };
    assert_left_out(fixture, "out of memory", || {
        nccl::group(|g| {
            g.add(&fixture.comm, AllReduce::in_place(&mut small, Sum))?;
            g.add(&fixture.comm, AllToAll::in_place(&mut huge))
        })
    })?;
    fixture.assert_untouched(&small)
}

fn a_call_that_nccl_refuses_is_left_out(fixture: &Fixture) -> Result {
    let mut buffer = fixture.untouched(8)?;
    assert_left_out(fixture, "code 4: invalid argument", || {
        fixture.comm.broadcast(&mut buffer, 0)
    })
}
