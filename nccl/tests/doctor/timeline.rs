//! The timeline that the doctor makes of profiles.

use std::fs;
use std::path::Path;
use std::time::Duration;

use nccl::{Comm, ReduceOp};
use nccl_harness::fixture::{Fixture, with_fixture};
use nccl_harness::{Result, Suite, why};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Report, embedded};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/profile-v1");

pub fn register(suite: &mut Suite) {
    (suite.case("timeline::a_late_rank_is_named", with_fixture(a_late_rank))).on("t4");
    for (name, test) in [
        ("version_1_is_read", version_1_is_read as fn() -> Result),
        ("only_a_straggler_is_named", only_a_straggler_is_named),
        ("clocks_are_aligned", clocks_are_aligned),
        ("bad_files_are_refused", bad_files_are_refused),
    ] {
        suite
            .test(format!("timeline::{name}"), test)
            .emulator_only(why::HOST_ONLY);
    }
}

/// The report, and the trace's calls.
pub fn examine(folder: &Path) -> Result<(Report, Vec<Value>)> {
    let trace = tempfile::NamedTempFile::new()?;
    let report = Report::of(embedded()?.arg(folder).arg("--trace").arg(trace.path()))?;
    report.expect("trace", "ok", &[]);
    let trace: Value = serde_json::from_slice(&fs::read(trace.path())?)?;
    let events = trace["traceEvents"].as_array().ok_or("no events")?;
    Ok((
        report,
        Vec::from_iter(events.iter().filter(|event| event["ph"] == "X").cloned()),
    ))
}

fn number(value: &Value) -> f64 {
    value.as_f64().expect("a number")
}

/// The emulator's threads are late by themselves, so only a GPU is held to the figures.
fn a_late_rank(fixture: &Fixture) -> Result {
    const STEPS: usize = 40;
    let is_gpu = !fixture.world.is_emulated();
    let delays = if is_gpu { &[5, 0][..] } else { &[20] };
    let mut x = fixture.upload(&[0_f32; 1 << 12])?;
    for &delay in delays {
        let folder = fixture.world.scratch_dir().join(format!("profile{delay}"));
        let comm = fixture.join(Comm::builder().profile(&folder))?;
        let (delay, line) = (Duration::from_millis(delay), line!() + 6);
        for _ in 0..STEPS {
            // Sleeping is less exact.
            let start = std::time::Instant::now();
            while comm.rank() == 2 && start.elapsed() < delay {}
            // The line that the report must name.
            comm.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
            comm.synchronize()?;
        }
        fixture.close(comm)?;
        if fixture.rank() > 0 {
            continue;
        }
        let (report, calls) = examine(&folder)?;
        assert_eq!(calls.len(), 4 * (STEPS + 1));
        if delay.is_zero() {
            assert_eq!(
                report.expect("timeline", "ok", &[])["stragglers"],
                json!([])
            );
            continue;
        }
        let place = format!("{}:{line}", file!());
        let data = report.expect("timeline", "warning", &["rank 2 (world rank 2", &place]);
        let [straggler] = &data["stragglers"].as_array().ok_or("no list")?[..] else {
            panic!("{data:#}");
        };
        let ratio = number(&straggler["delay_seconds"]) / delay.as_secs_f64();
        println!("the delay was reported as {ratio:.3} times what it was");
        assert!(!is_gpu || (0.8..=1.2).contains(&ratio));
    }
    Ok(())
}

/// Four ranks of 200 steps, each 1 ms after the last has ended. `late` gives the microseconds by which
/// a rank comes late to a step's all-reduce, which then takes 100. Each rank's clock is 7 ms ahead of
/// the one before, and runs 50 millionths faster.
fn write_job(late: impl Fn(usize, usize) -> i64) -> Result<TempDir> {
    let folder = TempDir::new()?;
    for rank in 0..4 {
        let header = json!({
            "format": "nccl-profile", "version": 1, "communicator": "c", "name": "\"}</b>",
            "rank": rank, "size": 4, "world_rank": rank, "host": "h", "start": 7_000_000 * rank,
        });
        let site = json!({ "call": "all_reduce(\")", "file": "a\\b.rs", "line": 9, "bytes": 400_000, "bus_bytes": 600_000 });
        let (mut text, mut ended) = (format!("{header}\n{site}\n"), 0);
        for step in 0..200 {
            let began = ended + 1000 + late(rank, step);
            ended += 1100 + (0..4).map(|rank| late(rank, step)).max().unwrap();
            let [began, ended] = [began, ended].map(|time| time * 1000 + time * rank as i64 / 20);
            text += &format!("[0,0,{},0,{began},{began},{ended}]\n", step + 1);
        }
        fs::write(
            folder
                .path()
                .join(format!("nccl-profile-c-rank{rank}.jsonl")),
            text + "[0,0,20",
        )?;
    }
    Ok(folder)
}

fn stragglers(late: fn(usize, usize) -> i64) -> Result<Vec<(Value, i64)>> {
    let (report, _) = examine(write_job(late)?.path())?;
    let check = report.checks().find(|check| check["name"] == "timeline");
    let list = check.and_then(|check| check["data"]["stragglers"].as_array());
    let pair = |one: &Value| {
        (
            one["rank"].clone(),
            (number(&one["delay_seconds"]) * 1e5).round() as i64 * 10,
        )
    };
    Ok(Vec::from_iter(list.ok_or("no list")?.iter().map(pair)))
}

fn only_a_straggler_is_named() -> Result {
    assert_eq!(
        stragglers(|rank, _| 5000 * i64::from(rank == 1))?,
        [(json!(1), 5000)]
    );
    assert_eq!(
        stragglers(|rank, _| 900 * (rank as i64 / 2))?,
        [(json!(2), 900), (json!(3), 900)]
    );
    assert_eq!(
        stragglers(|rank, step| 3000 * i64::from(rank == 3 && step % 10 == 0))?,
        [(json!(3), 3000)]
    );
    // In turn, once, and by a trifle.
    assert_eq!(
        stragglers(|rank, step| 2000 * i64::from(step % 4 == rank))?,
        []
    );
    assert_eq!(
        stragglers(|rank, step| 900_000 * i64::from(rank == 0 && step == 5))?,
        []
    );
    assert_eq!(stragglers(|rank, _| 80 * i64::from(rank == 2))?, []);
    Ok(())
}

fn clocks_are_aligned() -> Result {
    let (report, calls) = examine(write_job(|_, _| 0)?.path())?;
    let parts = ["b.rs:9: 0.020 s in 200 calls of 100.0 µs, 6.00 GB/s on the bus"];
    assert_eq!(
        report.expect("timeline", "ok", &parts)["lines"][0]["calls"],
        200
    );
    assert_eq!(
        (&calls[0]["name"], &calls[0]["args"]["at"]),
        (&json!("all_reduce(\")"), &json!("a\\b.rs:9"))
    );
    let end = |call: &Value| number(&call["ts"]) + number(&call["dur"]);
    for (index, call) in calls.iter().enumerate() {
        assert_eq!(call["pid"], 1 + index / 200);
        assert!((end(call) - end(&calls[index % 200])).abs() < 1.0, "{call}");
    }
    Ok(())
}

fn version_1_is_read() -> Result {
    let (report, calls) = examine(SAMPLE.as_ref())?;
    report.expect(
        "timeline",
        "warning",
        &[
            "from 2 of 2 ranks",
            "rank 1 (world rank 1, on node0) is a straggler",
        ],
    );
    assert_eq!(calls.len(), 2 * 12);
    Ok(())
}

fn bad_files_are_refused() -> Result {
    let folder = write_job(|_, _| 0)?;
    let file = folder.path().join("nccl-profile-c-rank0.jsonl");
    let good = fs::read_to_string(&file)?;
    for (text, why) in [
        (String::new(), "it is not a profile"),
        ("x".repeat(1 << 17), "so long a line"),
        (
            good.replace("\"version\":1", "\"version\":2"),
            "a newer nccl-doctor",
        ),
        (good.replace("[0,0,2,", "[1,0,2,"), "line 4: no site 1"),
        (good.replace("[0,0,3,", "[0,0,-3,"), "line 5: "),
        (good.replace("[0,0,3,", "[0,0\n"), "line 5: EOF"),
    ] {
        fs::write(&file, text)?;
        let (report, _) = examine(folder.path())?;
        report.expect("file", "problem", &[why]);
        report.expect("timeline", "ok", &["from 3 of 4 ranks"]);
    }
    let mut doctor = embedded()?;
    let report = Report::of(doctor.arg(folder.path()).arg("--trace").arg(folder.path()))?;
    report.expect("trace", "problem", &["Is a directory"]);
    let report = Report::of(
        embedded()?
            .arg(SAMPLE.replace("profile", "history"))
            .args(["--trace", "unused"]),
    )?;
    report.expect("trace", "problem", &["NCCL_RS_PROFILE"]);
    Ok(())
}
