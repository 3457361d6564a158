//! The histories are there when they are needed.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Child;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, ReduceOp};
use nccl_harness::fixture::{Team, assert_fails, assert_says};
use nccl_harness::{Rank, Result, Suite, why};
use serde_json::Value;
use tempfile::TempDir;

use crate::{ROLE, Report, embedded};

pub fn register(suite: &mut Suite) {
    let case = suite.case(
        "saving::every_communicator_on_every_rank",
        every_communicator,
    );
    case.on("p3")
        .emulator_only(why::SLOW)
        .env("NCCL_HOSTID", "host-{rank}");
    for (name, test) in [
        ("a_signal_saves_if_asked_to", on_a_signal as fn() -> Result),
        ("a_full_stderr_stops_nothing", a_full_stderr),
        ("a_bad_folder_is_reported", a_bad_folder),
        ("a_variable_starts_a_profile", a_profile),
    ] {
        suite
            .test(format!("saving::{name}"), test)
            .emulator_only(why::SLOW);
    }
}

fn histories(folder: &Path) -> Vec<Value> {
    let files = fs::read_dir(folder)
        .unwrap()
        .flatten()
        .map(|file| file.path());
    let files = files.filter(|path| path.extension().is_some_and(|end| end == "json"));
    Vec::from_iter(files.map(|path| serde_json::from_slice(&fs::read(path).unwrap()).unwrap()))
}

pub fn soon(holds: impl Fn() -> bool) -> bool {
    (0..2000).any(|_| {
        sleep(Duration::from_millis(10));
        holds()
    })
}

/// Only rank 2 makes a call on the child, where it is rank 0. The others are on other hosts.
fn every_communicator(rank: &mut Rank) -> Result {
    let (folder, stream) = (
        rank.scratch_dir().join("every"),
        CudaContext::new(rank.device())?.new_stream()?,
    );
    let builder = Comm::builder().history_dir(&folder);
    let world = Team::all(rank, stream).new_comm(builder.clone().name("world"))?;
    let child = builder.name("tp").split(&world, Some(0), 2 - rank.rank())?;
    let child = child.ok_or("no child")?;
    if rank.rank() == 2 {
        child.set_timeout(Duration::from_millis(300));
        let error = assert_fails(child.barrier(), "timed out");
        let host = fs::read_to_string("/proc/sys/kernel/hostname")?;
        let place = format!(
            "communicator \"tp\", rank 0 (world rank 2), host {}, 20",
            host.trim()
        );
        assert_says(
            error,
            &[
                &place,
                "made at 20",
                "NCCL_DEBUG=INFO",
                "NCCL_P2P_DISABLE=1",
            ],
        );
    }
    assert!(soon(|| histories(&folder).len() == 6));
    for history in histories(&folder) {
        let world_rank = history["world_rank"].as_u64().ok_or("no world rank")?;
        let own = if history["name"] == "tp" {
            2 - world_rank
        } else {
            world_rank
        };
        assert_eq!(history["rank"], own);
    }
    rank.barrier();
    // Rank 2 has aborted, so the others could not close.
    child.abort_handle().abort();
    Ok(())
}

static SIGNALS: AtomicUsize = AtomicUsize::new(0);

/// What a child with this `role` does, as a world of one.
pub fn play(role: &str) -> Result {
    extern "C" fn count(_: i32) {
        SIGNALS.fetch_add(1, Ordering::Relaxed);
    }
    if role == "handler" {
        // SAFETY: the handler only changes an atomic.
        unsafe { libc::signal(libc::SIGINT, count as *const () as usize) };
    }
    let comm = Comm::from_env()?;
    let mut x = comm.stream().alloc_zeros::<f32>(4)?;
    let _held = (role == "stuck").then(|| nccl_emulator::hold(comm.stream().cu_stream()));
    comm.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
    if role == "stuck" {
        let mut stderr = fs::File::from(std::io::stderr().as_fd().try_clone_to_owned()?);
        std::thread::spawn(move || stderr.write_all(&[b'.'; 1 << 20]));
        assert!(soon(|| comm.status().is_err()));
        println!(
            "{}",
            comm.status().unwrap_err().to_string().replace('\n', " ")
        );
    } else {
        println!("ready");
        assert!(soon(|| SIGNALS.load(Ordering::Relaxed) > 0));
        sleep(Duration::from_millis(200));
    }
    std::process::exit(SIGNALS.load(Ordering::Relaxed) as i32)
}

/// Also returns the first line that the child prints.
fn start(role: &str, folder: &Path, variables: &[(&str, &str)]) -> Result<(Child, String)> {
    let mut command = embedded()?;
    command.env(ROLE, role).env("NCCL_RS_HISTORY_DIR", folder);
    let (mut child, mut line) = (
        command.envs(variables.iter().copied()).spawn()?,
        String::new(),
    );
    BufReader::new(child.stdout.as_mut().ok_or("no stdout")?).read_line(&mut line)?;
    Ok((child, line))
}

fn on_a_signal() -> Result {
    for (role, signal, saves, reason) in [
        ("sleeper", libc::SIGTERM, "", None),
        (
            "sleeper",
            libc::SIGTERM,
            "yes",
            Some("the process got SIGTERM"),
        ),
        (
            "handler",
            libc::SIGINT,
            "yes",
            Some("the process got SIGINT"),
        ),
    ] {
        let folder = TempDir::new()?;
        let (mut child, _) = start(role, folder.path(), &[("NCCL_RS_HISTORY_ON_SIGNAL", saves)])?;
        // SAFETY: the process is this test's child, and has not been waited for.
        unsafe { libc::kill(child.id() as i32, signal) };
        let status = child.wait()?;
        match role {
            "handler" => assert_eq!(status.code(), Some(1), "its handler must run once"),
            _ => assert_eq!(status.signal(), Some(signal)),
        }
        let saved = histories(folder.path());
        assert_eq!(
            saved.first().and_then(|history| history["reason"].as_str()),
            reason
        );
    }
    Ok(())
}

const QUICK_ABORT: [(&str, &str); 2] = [("NCCL_RS_WATCHDOG", " Abort"), ("NCCL_RS_TIMEOUT", "0.2")];

fn a_full_stderr() -> Result {
    let folder = TempDir::new()?;
    let (mut child, line) = start("stuck", folder.path(), &QUICK_ABORT)?;
    assert_says(line, &["the watchdog on rank 0: timed out"]);
    assert_eq!(histories(folder.path())[0]["first_unfinished"], 1);
    Ok(child.wait().map(drop)?)
}

fn a_bad_folder() -> Result {
    let file = tempfile::NamedTempFile::new()?;
    let folder = file.path().join("below");
    let report = Report::of(embedded()?.env("NCCL_RS_HISTORY_DIR", &folder))?;
    report.expect("settings", "problem", &["below, which cannot be written"]);
    let (mut child, line) = start("stuck", &folder, &QUICK_ABORT)?;
    assert_says(line, &["a folder that can be written"]);
    child.wait()?;

    let report = Report::of(embedded()?.env("NCCL_RS_WATCHDOG", "kill"))?;
    report.expect(
        "settings",
        "problem",
        &["NCCL_RS_WATCHDOG", "`report` or `off`"],
    );
    Ok(())
}

fn a_profile() -> Result {
    let folder = TempDir::new()?;
    let profiles = folder.path().join("profiles");
    let variable = ("NCCL_RS_PROFILE", profiles.to_str().ok_or("not UTF-8")?);
    let (mut child, _) = start("sleeper", folder.path(), &[variable])?;
    let file = fs::read_dir(&profiles).map(|mut files| files.next());
    child.kill()?;
    child.wait()?;
    assert_says(
        file?.ok_or("no profile")??.path().display(),
        &["nccl-profile-", "-rank0.jsonl"],
    );
    Ok(())
}
