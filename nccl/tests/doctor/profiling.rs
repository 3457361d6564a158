//! Which calls a profile records, and that it changes nothing else about them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use nccl::ReduceOp::{Max, Sum};
use nccl::{Comm, Error};
use nccl_harness::fixture::{Fixture, assert_fails, builder, terms_of, with_fixture};
use nccl_harness::{Result, Suite, why};
use tempfile::TempDir;

use crate::saving::soon;
use crate::timeline::examine;

/// How many launches can wait to be written.
const CAPACITY: usize = 4096;

pub fn register(suite: &mut Suite) {
    let name = "timeline::events_are_used_again";
    suite.case(name, with_fixture(past_the_events)).on("t2");
    for (name, test) in [
        (
            "calls_past_the_bound_go_untimed",
            past_the_bound as fn(&Fixture) -> Result,
        ),
        ("a_refused_call_uses_up_nothing", refused_calls),
        ("a_stuck_call_times_out", a_stuck_call),
        ("a_call_ends_before_another_reader", another_reader),
    ] {
        (suite.case(format!("timeline::{name}"), with_fixture(test)))
            .env("NCCL_EMULATOR_QUEUE", 10_000)
            .env("NCCL_EMULATOR_FAIL", "ncclBroadcast=4")
            .on("p1")
            .emulator_only(why::INJECTS);
    }
}

/// When each launch that has been written to the folder's one file began and ended.
fn written(folder: &Path) -> Vec<[i64; 2]> {
    let file = fs::read_dir(folder).unwrap().next().unwrap().unwrap();
    let text = fs::read_to_string(file.path()).unwrap();
    let rows = text.lines().flat_map(serde_json::from_str::<[i64; 7]>);
    Vec::from_iter(rows.map(|[.., began, ended]| [began, ended]))
}

fn past_the_events(fixture: &Fixture) -> Result {
    const STEP: usize = CAPACITY / 4;
    let (folder, mut x) = (TempDir::new()?, fixture.terms(8)?);
    let comm = fixture.join(builder().profile(folder.path()))?;
    for step in 1..=6 {
        (0..STEP).try_for_each(|_| comm.all_reduce_in_place(&mut x, Max))?;
        comm.synchronize()?;
        // Joining made a call too.
        assert!(soon(|| written(folder.path()).len() == step * STEP + 1));
    }
    fixture.close(comm)?;
    let both = terms_of(0, 8).into_iter().zip(terms_of(1, 8));
    fixture.assert_holds(&x, &Vec::from_iter(both.map(|(a, b)| a.max(b))))?;
    let launches = written(folder.path());
    assert!(launches.iter().all(|[began, ended]| began < ended));
    assert!(launches.is_sorted_by_key(|[_, ended]| ended));
    Ok(())
}

fn past_the_bound(fixture: &Fixture) -> Result {
    let (folder, mut x) = (TempDir::new()?, fixture.upload(&[0_f32])?);
    let comm = fixture.new_comm(Comm::builder().profile(folder.path()))?;
    let hold = nccl_emulator::hold(comm.stream().cu_stream());
    (0..CAPACITY + 7).try_for_each(|_| comm.all_reduce_in_place(&mut x, Sum))?;
    drop(hold);
    comm.synchronize()?;
    // The next launch that is timed tells of them, once the profile's thread has caught up.
    assert!(soon(|| written(folder.path()).len() >= 100));
    comm.all_reduce_in_place(&mut x, Sum)?;
    fixture.close(comm)?;
    let (report, calls) = examine(folder.path())?;
    report.expect("timeline", "warning", &["7 more came too fast"]);
    assert_eq!(calls.len(), CAPACITY + 1);
    Ok(())
}

fn refused_calls(fixture: &Fixture) -> Result {
    let (folder, mut x) = (TempDir::new()?, fixture.terms(8)?);
    let comm = fixture.new_comm(builder().profile(folder.path()))?;
    for _ in 0..CAPACITY {
        assert_fails(comm.broadcast(&mut x, 0), "ncclBroadcast failed");
    }
    comm.all_reduce_in_place(&mut x, Sum)?;
    fixture.close(comm)?;
    assert_eq!(written(folder.path()).len(), 1);
    Ok(())
}

fn a_stuck_call(fixture: &Fixture) -> Result {
    let (folder, mut x) = (TempDir::new()?, fixture.terms(8)?);
    let comm = fixture.new_comm(builder().profile(folder.path()))?;
    comm.all_reduce_in_place(&mut x, Sum)?;
    assert!(soon(|| written(folder.path()).len() == 1));
    comm.set_timeout(Some(Duration::from_millis(200)));
    let _hold = nccl_emulator::hold(comm.stream().cu_stream());
    comm.all_reduce_in_place(&mut x, Max)?;
    let error = assert_fails(comm.synchronize(), "all_reduce(8 x i32, max)");
    assert!(matches!(error, Error::Timeout { .. }));
    assert_eq!(written(folder.path()).len(), 1);
    Ok(())
}

/// The call's stream waits for the other reader afterwards, which is no part of the call.
fn another_reader(fixture: &Fixture) -> Result {
    let (folder, side) = (TempDir::new()?, fixture.side_stream()?);
    let (x, mut first, mut second) = (fixture.terms(8)?, fixture.terms(8)?, fixture.terms(8)?);
    let comm = fixture.new_comm(builder().profile(folder.path()))?;
    let hold = nccl_emulator::hold(side.cu_stream());
    side.memcpy_dtod(&x, &mut first)?;
    comm.all_reduce(&x, &mut second, Sum)?;
    assert!(soon(|| written(folder.path()).len() == 1));
    drop(hold);
    fixture.close(comm)
}
