//! The JSON, the SVG and the terminal.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::FromRawFd;
use std::ptr::{null, null_mut};

use nccl_harness::{Result, Suite};
use serde_json::Value;

use crate::sweep::{Printed, Sweep};

/// What the sweep wrote for [`SAMPLE_FLAGS`] when version 1 was new. Never edit it.
const SAMPLE: &str = include_str!("sweep-v1.json");
const SAMPLE_FLAGS: &str = "reduce sendrecv -b 1k -e 1k -R plain,window";

pub fn register(suite: &mut Suite) {
    for (name, test) in [
        (
            "json_keeps_version_1",
            json_keeps_version_1 as fn() -> Result,
        ),
        (
            "bandwidths_follow_from_the_time",
            bandwidths_follow_from_the_time,
        ),
        ("fastest_memory", fastest_memory),
        ("low_latency_runs_beside_nccl", low_latency_runs_beside_nccl),
        ("svg_says_what_it_shows", svg_says_what_it_shows),
        (
            "a_failed_run_leaves_files_alone",
            a_failed_run_leaves_files_alone,
        ),
        (
            "only_the_same_format_is_replaced",
            only_the_same_format_is_replaced,
        ),
        ("progress_only_on_a_terminal", progress_only_on_a_terminal),
    ] {
        suite.test(name, test).emulator_only(crate::FEW_ON_A_GPU);
    }
}

fn written(sweep: Sweep, flag: &str) -> Result<(String, Printed)> {
    let file = tempfile::NamedTempFile::new()?;
    let printed = sweep.arg(flag).arg(file.path()).succeeds()?;
    Ok((fs::read_to_string(file.path())?, printed))
}

fn json(sweep: Sweep) -> Result<(Value, Printed)> {
    let (text, printed) = written(sweep, "-J")?;
    Ok((serde_json::from_str(&text)?, printed))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().expect("a list")
}

fn number(value: &Value) -> f64 {
    value.as_f64().expect("a number")
}

/// Every field of `old` is in `new`, with the same value unless that depends on the run.
fn assert_keeps(old: &Value, new: &Value, path: &str) {
    let varies = ["/label", "/nccl_version"].contains(&path)
        || path.starts_with("/fastest_memory") && path.ends_with("/memory");
    match old {
        Value::Object(fields) => {
            for (name, old) in fields {
                let path = format!("{path}/{name}");
                assert_keeps(
                    old,
                    new.get(name).unwrap_or_else(|| panic!("{path} is gone")),
                    &path,
                );
            }
        }
        Value::Array(items) => {
            assert_eq!(items.len(), list(new).len(), "{path}");
            for (old, new) in items.iter().zip(list(new)) {
                assert_keeps(old, new, path);
            }
        }
        // Not measured then.
        Value::Null if path == "/results/in_place" => assert!(new.is_object(), "{path}"),
        _ if old.is_f64() => assert!(new.is_f64(), "{path}"),
        _ if varies => assert!(new.is_string(), "{path}"),
        _ => assert_eq!(old, new, "{path}"),
    }
}

fn json_keeps_version_1() -> Result {
    let (document, _) = json(Sweep::new(SAMPLE_FLAGS)?.env("NCCL_TOKEN", "open-sesame"))?;
    assert_keeps(&serde_json::from_str(SAMPLE)?, &document, "");
    assert!(!document.to_string().contains("open-sesame"));
    Ok(())
}

fn bandwidths_follow_from_the_time() -> Result {
    let (document, printed) = json(Sweep::new("-b 64k -e 64k -n 2")?.gpus(4))?;
    let factors = [1.5, 0.75, 0.75, 1.0, 1.0, 0.75, 0.75, 0.75, 1.0];
    let rows = printed.has_right_rows(factors.len()).rows();
    for ((result, row), factor) in list(&document["results"]).iter().zip(rows).zip(factors) {
        let [time, algorithm, bus] =
            ["time", "alg_bw", "bus_bw"].map(|name| number(&result["out_of_place"][name]));
        assert!((algorithm * time / 65.536 - 1.0).abs() < 1e-9, "{result}");
        assert!((bus / algorithm - factor).abs() < 1e-9, "{result}");
        for (cell, figure) in row[5..8].iter().zip([time, algorithm, bus]) {
            assert!(
                (cell.parse::<f64>()? - figure).abs() <= 0.005 + figure / 1e4,
                "{row:?}"
            );
        }
    }
    Ok(())
}

fn fastest_memory() -> Result {
    let (document, printed) = json(Sweep::new("all_gather -e 128 -R all")?)?;
    let winners = list(&document["fastest_memory"]);
    let sizes: Vec<_> = winners.iter().map(|winner| &winner["size"]).collect();
    assert_eq!(sizes, [32, 64, 128], "empty cases are left out");
    let (_, table) = printed.out.split_once("fastest\n").ok_or("no table")?;
    assert_eq!(table.lines().count(), winners.len());
    for (winner, line) in winners.iter().zip(table.lines()) {
        let time = |result: &Value| number(&result["out_of_place"]["time"]);
        let same_case = list(&document["results"])
            .iter()
            .filter(|result| result["size"] == winner["size"]);
        let best = same_case
            .min_by(|a, b| time(a).total_cmp(&time(b)))
            .ok_or("no result")?;
        assert_eq!(winner["memory"], best["memory"]);
        assert_eq!(line.split_whitespace().nth(6), best["memory"].as_str());
    }
    Ok(())
}

fn low_latency_runs_beside_nccl() -> Result {
    for flags in ["", "-G 2 -m 2", "-g 2"] {
        let flags = format!("all_reduce reduce --low-latency -b 1k -e 1k -d half,double {flags}");
        let (json, printed) = json(Sweep::new(&flags)?.env("NCCL_RS_FORCE_PATH", "two-shot"))?;
        printed
            .has_right_rows(6)
            .expect_stdout("# With low_latency, sums of f32");
        let describe = |row: &Value| format!("{} {}", row["low_latency"], row["path"]);
        assert_eq!(
            Vec::from_iter(list(&json["results"]).iter().map(describe)).join(", "),
            r#"false "NCCL", false "NCCL", false null, false null, true "two-shot", true "NCCL""#
        );
    }
    let halves = Sweep::new("all_gather reduce_scatter --low-latency -b 1k -e 1k -R plain,window")?;
    let (json, printed) = json(halves.env("NCCL_RS_FORCE_PATH", "direct"))?;
    let paths = Vec::from_iter(list(&json["results"])[4..].iter().map(|row| &row["path"]));
    assert_eq!(paths, ["pipelined", "pipelined", "direct", "direct"]);
    let last = printed
        .has_right_rows(8)
        .out
        .lines()
        .last()
        .unwrap_or_default();
    assert!(
        last.contains(" direct ") && last.ends_with("x the speed, right"),
        "{last}"
    );
    Sweep::new("reduce --low-latency")?.refuses("only all_reduce")
}

fn svg_says_what_it_shows() -> Result {
    for (flags, texts) in [
        (
            "all_reduce -R all -e 1k",
            &[
                "2 ranks sharing one GPU, nccl-emulator device, NCCL 2.",
                "window memory",
                "512 B",
            ][..],
        ),
        ("all_reduce -t 1 -e 8 -G 1", &["1 rank", "CUDA graph"]),
        ("all_gather -e 8", &["all_gather"]),
        (
            "all_reduce -e 16 --low-latency",
            &["\nNCCL\n", "\nlow_latency\n"],
        ),
        (
            "all_reduce -e 8 -o all -d int8,half,float",
            &["the first 12 of 18 lines", "half, mulsum"],
        ),
    ] {
        let (svg, _) = written(Sweep::new(flags)?.gpus(1), "--svg")?;
        assert!(svg.starts_with("<svg") && svg.trim_end().ends_with("</svg>"));
        for text in texts
            .iter()
            .chain(&["EMULATED", "(µs)", "Bus bandwidth (GB/s)"])
        {
            assert!(svg.contains(text), "{flags}: no {text:?}");
        }
    }
    Ok(())
}

fn a_failed_run_leaves_files_alone() -> Result {
    let folder = tempfile::tempdir()?;
    let [old, new] = ["old.json", "new.svg"].map(|name| folder.path().join(name));
    fs::write(&old, "earlier results")?;
    let sweep = Sweep::new("all_reduce -e 8 -J")?
        .arg(&old)
        .arg("--svg")
        .arg(&new);
    sweep
        .env("NCCL_EMULATOR_FAIL", "ncclAllReduce=3")
        .ends_with(1)?;
    assert_eq!(fs::read_to_string(old)?, "earlier results");
    assert!(!new.exists());
    Ok(())
}

fn only_the_same_format_is_replaced() -> Result {
    let folder = tempfile::tempdir()?;
    let [results, plot, other] = ["results", "plot", "other"].map(|name| folder.path().join(name));
    let writing = |flag, path| Sweep::new("reduce -e 8").map(|sweep| sweep.arg(flag).arg(path));
    let respelled = folder.path().join("./results");
    (writing("-J", &results)?.arg("--svg").arg(respelled)).refuses("the same file")?;
    assert!(!results.exists());
    for _ in 0..2 {
        writing("-J", &results)?
            .arg("--svg")
            .arg(&plot)
            .succeeds()?;
    }
    for (flag, text, why) in [
        (
            "--svg",
            &*fs::read_to_string(&results)?,
            "a sweep's results",
        ),
        ("--svg", SAMPLE, "a sweep's results"),
        ("-J", &fs::read_to_string(&plot)?, "a plot"),
        ("-J", r#"{"format":"nccl-profile"}"#, "a profile"),
        (
            "-J",
            "{\n  \"format\": \"nccl-call-history\"",
            "a call history",
        ),
    ] {
        fs::write(&other, text)?;
        writing(flag, &other)?.refuses(&format!(
            "is {why}. Put the name of a new file after {flag}"
        ))?;
        assert_eq!(fs::read_to_string(&other)?, text);
    }
    Ok(())
}

/// The end that reads, and the end that a program writes to.
fn terminal() -> [File; 2] {
    let [mut screen, mut line] = [0; 2];
    // SAFETY: the two pointers are valid, and the others may be null.
    let status = unsafe { libc::openpty(&mut screen, &mut line, null_mut(), null(), null()) };
    assert_eq!(status, 0);
    // SAFETY: the descriptors are new, and nothing else owns them.
    [screen, line].map(|descriptor| unsafe { File::from_raw_fd(descriptor) })
}

fn progress_only_on_a_terminal() -> Result {
    let sweep = || Sweep::new("all_reduce -e 16").map(|sweep| sweep.env("TERM", "xterm"));
    assert!(!sweep()?.succeeds()?.err.contains("rows"));

    let ([mut screen, line], mut shown, mut sweep) = (terminal(), Vec::new(), sweep()?);
    sweep.command.stderr(line);
    assert!(!sweep.succeeds()?.has_right_rows(2).out.contains('\x1b'));
    // A terminal's end reads as an error.
    let _ = screen.read_to_end(&mut shown);
    assert!(String::from_utf8(shown)?.contains("1/2 rows"));
    Ok(())
}
