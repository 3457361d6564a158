//! Which files the doctor reads, in which forms, and which it leaves alone.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use nccl_harness::{Result, Suite};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Report, binary, needs_the_checkout};

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples");
const HISTORY: &str = "node0/nccl-history-2dbd264a481c27be-rank1.json";
const PROFILE: &str = "nccl-profile-d0f4239036e1a6dc-rank0.jsonl";

pub fn register(suite: &mut Suite) {
    for (name, test) in [
        (
            "a_trace_spares_our_files",
            a_trace_spares_our_files as fn() -> Result,
        ),
        ("a_trace_spares_its_inputs", a_trace_spares_its_inputs),
        ("a_trace_replaces_a_trace", a_trace_replaces_a_trace),
        ("links_are_followed", links_are_followed),
        ("the_newest_history_counts", the_newest_history_counts),
        ("the_longest_profile_counts", the_longest_profile_counts),
        ("saved_again_reads_alike", saved_again_reads_alike),
    ] {
        needs_the_checkout(suite.test(format!("files::{name}"), test));
    }
}

fn sample(name: &str) -> PathBuf {
    Path::new(SAMPLES).join(name)
}

fn copy_of(name: &str) -> Result<TempDir> {
    let folder = TempDir::new()?;
    let mut copy = Command::new("cp");
    copy.arg("-rT").arg(sample(name)).arg(folder.path());
    assert!(copy.status()?.success());
    Ok(folder)
}

fn report(path: impl AsRef<Path>) -> Result<Report> {
    Report::of(binary().arg(path.as_ref()))
}

fn expect_refusal(trace: &Path, input: &Path, why: &str) -> Result {
    let before = fs::read(trace)?;
    let output = binary().arg("--trace").args([trace, input]).output()?;
    let message = String::from_utf8(output.stderr)?;
    assert!(message.contains(why), "{why}: {message}");
    assert!(message.contains("a new file after --trace"), "{message}");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
    assert_eq!(fs::read(trace)?, before);
    Ok(())
}

fn a_trace_spares_our_files() -> Result {
    let (profiles, file) = (sample("profile-v1"), tempfile::NamedTempFile::new()?);
    let history = fs::read(sample("history-v2").join(HISTORY))?;
    let first_version = sample("history-v1/nccl-history-476d8aa1f58613a9-rank0.json");
    for (contents, why) in [
        (fs::read(profiles.join(PROFILE))?, "is a profile"),
        (history[..200].to_vec(), "is a call history"),
        (fs::read(first_version)?, "is a call history"),
        (report(&profiles)?.0.to_string().into(), "is a report"),
        (binary().arg(&profiles).output()?.stdout, "is a report"),
        (
            br#"{"config": {}, "format": "nccl-rs-sweep"}"#.into(),
            "is a sweep",
        ),
        (b"<svg width=\"1\"></svg>".into(), "is a plot"),
    ] {
        fs::write(&file, contents)?;
        expect_refusal(file.path(), &profiles, why)?;
    }
    Ok(())
}

fn a_trace_spares_its_inputs() -> Result {
    let folder = copy_of("profile-v1")?;
    let [damaged, link] = [PROFILE, "trace.json"].map(|name| folder.path().join(name));
    fs::write(&damaged, "[0,0,1,0,1,2,3]\n")?;
    symlink(&damaged, &link)?;
    expect_refusal(&link, folder.path(), "one of the files to read")
}

fn a_trace_replaces_a_trace() -> Result {
    let folder = copy_of("profile-v1")?;
    let trace = folder.path().join("trace.json");
    let sizes = [folder.path(), &folder.path().join(PROFILE)].map(|input| -> Result<_> {
        Report::of(binary().arg(input).arg("--trace").arg(&trace))?.expect("trace", "ok", &[]);
        Ok(trace.metadata()?.len())
    });
    let [of_both_ranks, of_one] = sizes;
    assert!(of_one? < of_both_ranks?);
    Ok(())
}

fn links_are_followed() -> Result {
    let (folder, clean) = (TempDir::new()?, sample("history-v2"));
    for (name, target) in [
        ("node0", clean.join("node0")),
        ("node1", clean.join("node1")),
        ("same_as_node1", clean.join("node1")),
        ("circle", folder.path().into()),
    ] {
        symlink(target, folder.path().join(name))?;
    }
    assert_eq!(report(&folder)?.0, report(clean)?.0);
    symlink("absent", folder.path().join("node2"))?;
    report(&folder)?.expect("file", "warning", &["node2", "leads nowhere"]);
    Ok(())
}

/// Rank 1 also saved its history before it came to the ring.
fn the_newest_history_counts() -> Result {
    let mut older: Value = serde_json::from_slice(&fs::read(sample("history-v2").join(HISTORY))?)?;
    (older["calls"], older["messages"]) = (json!([]), json!({}));
    older["first_unfinished"] = Value::Null;
    for time in [older["time"].clone(), json!("2026-12-29T03:33:01.000Z")] {
        older["time"] = time;
        for subfolder in ["before", "older"] {
            let folder = copy_of("history-v2")?;
            let subfolder = folder.path().join(subfolder);
            fs::create_dir(&subfolder)?;
            fs::write(subfolder.join("nccl-history-1.json"), older.to_string())?;
            let (report, parts) = (report(&folder)?, ["rank 1 left several files"]);
            let data = report.expect("communicator", "problem", &parts);
            assert_eq!(data["unanswering"], json!([3]));
        }
    }
    Ok(())
}

fn the_longest_profile_counts() -> Result {
    let whole = fs::read(sample("profile-v1").join(PROFILE))?;
    for name in ["nccl-profile-a.jsonl", "nccl-profile-z.jsonl"] {
        let folder = copy_of("profile-v1")?;
        fs::write(folder.path().join(name), &whole[..400])?;
        let parts = ["with 24 calls", "rank 0 left several files"];
        report(&folder)?.expect("timeline", "warning", &parts);
    }
    Ok(())
}

fn saved_again_reads_alike() -> Result {
    let forms: [fn(&str) -> Vec<u8>; 6] = [
        |text| text.into(),
        |text| format!("{text}\n").into(),
        |text| format!("\u{feff}{text}").into(),
        |text| text.trim_end().into(),
        |text| format!("\n{text}").replace('\n', " \r\n\r\n ").into(),
        |text| {
            Vec::from_iter(
                format!("\u{feff}{text}")
                    .encode_utf16()
                    .flat_map(u16::to_le_bytes),
            )
        },
    ];
    for (name, file) in [("history-v2", HISTORY), ("profile-v1", PROFILE)] {
        let (clean, folder) = (report(sample(name))?, copy_of(name)?);
        let path = folder.path().join(file);
        let text = fs::read_to_string(&path)?;
        for form in forms {
            fs::write(&path, form(&text))?;
            assert_eq!(report(&folder)?.0, clean.0);
        }
        let (alone, capitals) = (report(&path)?, file.replace("node0/", "").to_uppercase());
        fs::rename(path, folder.path().join(&capitals))?;
        assert_eq!(report(&folder)?.0, clean.0);
        assert_eq!(report(folder.path().join(capitals))?.0, alone.0);
    }
    Ok(())
}
