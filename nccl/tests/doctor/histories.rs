//! Comparing call histories.

use std::fs;
use std::time::Duration;

use nccl::cudarc::driver::{CudaContext, CudaSlice};
use nccl::{Comm, RecvFrom, ReduceOp, SendTo};
use nccl_harness::fixture::Team;
use nccl_harness::{Rank, Result, Suite, why};
use serde_json::{Value, json};

use crate::{Report, binary, needs_the_checkout};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/history-v1");

pub fn register(suite: &mut Suite) {
    needs_the_checkout(suite.test("version_1_is_read", version_1_is_read));
    needs_the_checkout(suite.test("a_missing_file_is_named", a_missing_file_is_named));
    needs_the_checkout(suite.test("bad_files_are_refused", bad_files_are_refused));
    needs_the_checkout(suite.test("version_2_is_read", version_2_is_read));
    for (name, calls) in [
        ("a_grouped_ring", 1),
        ("a_group_longer_than_the_history", 1500),
    ] {
        let case = move |rank: &mut Rank| a_ring_without_rank_3(rank, name, calls);
        suite
            .case(name, case)
            .on("t4")
            .emulator_only(why::SLOW)
            .env("NCCL_RS_WATCHDOG", "off");
    }
    for (name, case) in [
        (
            "a_skipped_call_is_found",
            a_skipped_call_is_found as fn(&mut Rank) -> Result,
        ),
        ("both_sending_first_is_found", both_sending_first_is_found),
        ("ranks_that_agree_pass", ranks_that_agree_pass),
    ] {
        suite.case(name, case).on("p3").emulator_only(why::SLOW);
    }
}

fn sample(rank: usize) -> Result<Value> {
    let mut files = fs::read_dir(SAMPLE)?.flatten().map(|file| file.path());
    let file = files.find(|path| {
        path.to_string_lossy()
            .ends_with(&format!("rank{rank}.json"))
    });
    Ok(serde_json::from_slice(&fs::read(
        file.ok_or("no sample")?,
    )?)?)
}

fn report_on(contents: &[String]) -> Result<Report> {
    let (folder, mut command) = (tempfile::tempdir()?, binary());
    for (index, text) in contents.iter().enumerate() {
        let path = folder.path().join(format!("file {index}"));
        fs::write(&path, text)?;
        command.arg(path);
    }
    Report::of(&mut command)
}

fn version_1_is_read() -> Result {
    let report = Report::of(binary().arg(SAMPLE))?;
    let parts = [
        "rank 2 diverged at collective 2",
        "rank 2: all_reduce(512 x f32, sum) at examples/train.rs:11",
        "ranks 0-1: all_reduce(1024 x f32, sum) at examples/train.rs:10",
    ];
    assert_eq!(
        report.expect("communicator", "problem", &parts)["diverged"],
        json!([2])
    );
    let text = String::from_utf8(binary().arg(SAMPLE).output()?.stdout)?;
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
    Ok(())
}

/// Each host's files are in a folder of their own.
fn version_2_is_read() -> Result {
    let report = Report::of(binary().arg(SAMPLE.replace("-v1", "-v2")))?;
    let parts = [
        "ring",
        "from 4 of 4 ranks",
        "rank 3 is world rank 3, on node1",
    ];
    assert_eq!(
        report.expect("communicator", "problem", &parts)["unanswering"],
        json!([3])
    );
    Ok(())
}

fn a_missing_file_is_named() -> Result {
    let mut histories = [sample(0)?, sample(1)?];
    let report = report_on(&histories.each_ref().map(Value::to_string))?;
    let parts = ["rank 2 wrote no history", "ranks 0-1: stuck in all_reduce("];
    assert_eq!(
        report.expect("communicator", "problem", &parts)["silent"],
        json!([2])
    );

    histories
        .iter_mut()
        .for_each(|history| history["size"] = 2.into());
    let report = report_on(&histories.each_ref().map(Value::to_string))?;
    report.expect(
        "communicator",
        "problem",
        &["the ranks agree", "suspect the network"],
    );
    Ok(())
}

fn bad_files_are_refused() -> Result {
    let changed = |key: &str, value: Value| -> Result<String> {
        let mut history = sample(0)?;
        history[key] = value;
        Ok(history.to_string())
    };
    for (text, why) in [
        (String::new(), "not whole JSON"),
        (sample(0)?.to_string()[..100].to_owned(), "not whole JSON"),
        ("[1]".to_owned(), "not a call history"),
        (" ".repeat(17 << 20), "over 16 MiB"),
        (changed("version", 3.into())?, "a newer nccl-doctor"),
        (changed("rank", 3.into())?, "rank 3 of 3"),
        (changed("size", u64::MAX.into())?, "no communicator has"),
        (changed("calls", json!([{}]))?, "`sequence`"),
    ] {
        // The readable file beside it is still used.
        let report = report_on(&[text, sample(1)?.to_string()])?;
        report.expect("file", "problem", &[why, "file 0"]);
        report.expect("communicator", "problem", &["from 1 of 3 ranks"]);
    }
    let folder = tempfile::tempdir()?;
    Report::of(binary().arg(folder.path()))?.expect("file", "problem", &["holds no nccl-history"]);
    let file = folder.path().join("absent");
    Report::of(binary().arg(&file))?.expect("file", "problem", &["No such file"]);

    fs::write(&file, changed("reason", "\u{1b}[2J".into())?)?;
    assert!(!binary().arg(&file).output()?.stdout.contains(&0x1b));
    Ok(())
}

/// Runs `calls` on a new communicator, and reports on the histories that it leaves.
fn after(
    rank: &Rank,
    name: &str,
    calls: impl FnOnce(&Comm, &mut CudaSlice<f32>) -> Result,
) -> Result<Report> {
    let folder = rank.scratch_dir().join(name);
    let stream = CudaContext::new(rank.device())?.default_stream();
    let mut buffer = stream.alloc_zeros(4)?;
    let comm = Team::all(rank, stream).new_comm(Comm::builder().name(name).history_dir(&folder))?;
    calls(&comm, &mut buffer)?;
    rank.barrier();
    comm.set_timeout(Duration::from_secs(1));
    if comm.synchronize().is_ok() {
        comm.write_history(&folder)?;
    }
    rank.barrier();
    Report::of(binary().arg(&folder))
}

fn a_skipped_call_is_found(rank: &mut Rank) -> Result {
    let line = line!() + 3;
    let report = after(rank, "skipped", |comm, buffer| {
        if comm.rank() != 1 {
            comm.all_reduce_in_place(buffer, ReduceOp::Sum)?;
        }
        Ok(comm.all_reduce_in_place(buffer, ReduceOp::Sum)?)
    })?;
    let skipped = format!("ranks 0, 2: all_reduce(4 x f32, sum) at {}:{line}", file!());
    let parts = [
        "rank 1 fell behind",
        "collective 1 is the first to come from different",
        &skipped,
    ];
    assert_eq!(
        report.expect("communicator", "problem", &parts)["behind"],
        json!([1])
    );
    Ok(())
}

fn both_sending_first_is_found(rank: &mut Rank) -> Result {
    let report = after(rank, "sending", |comm, buffer| {
        if comm.rank() < 2 {
            let peer = 1 - comm.rank();
            comm.send_recv(&comm.stream().alloc_zeros::<f32>(4)?, buffer, peer, peer)?;
            comm.send(buffer, peer)?;
        }
        Ok(())
    })?;
    let parts = [
        "rank 0 waits in send(4 x f32, to 1)",
        "rank 1 waits in send(",
        "send_recv",
    ];
    report.expect("communicator", "problem", &parts);
    Ok(())
}

/// Each rank sends to the next and receives from the one before, so many `times` in one group.
fn a_ring_without_rank_3(rank: &mut Rank, name: &str, times: usize) -> Result {
    let report = after(rank, name, |comm, buffer| {
        let (next, previous) = ((comm.rank() + 1) % 4, (comm.rank() + 3) % 4);
        let mut received = vec![buffer.clone(); times];
        comm.send_recv(buffer, &mut received[0], next, previous)?;
        comm.synchronize()?;
        if comm.rank() < 3 {
            nccl::group(|group| {
                received.iter_mut().try_for_each(|received| {
                    group.add(comm, SendTo::new(&*buffer, next))?;
                    group.add(comm, RecvFrom::new(received, previous))
                })
            })?;
        }
        // Freeing them would wait for the group.
        std::mem::forget(received);
        Ok(())
    })?;
    let data = report.expect(
        "communicator",
        "problem",
        &["but rank 3 last called send_recv("],
    );
    assert_eq!(data["unanswering"], json!([3]));
    Ok(())
}

fn ranks_that_agree_pass(rank: &mut Rank) -> Result {
    let report = after(rank, "agreeing", |comm, _| Ok(comm.barrier()?))?;
    report.expect("communicator", "ok", &["from 3 of 3 ranks"]);
    Ok(())
}
