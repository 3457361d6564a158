//! This crate against hand-written C and `cudarc::nccl`, in turns and on one NCCL.
//!
//! Each part runs in a process of its own, since NCCL and the loader read their settings once.

mod baseline;
mod collectives;
mod experts;
mod fusion;
mod host_time;
mod low_latency;
mod ranks;
mod timing;
mod waits;

use std::process::{Command, ExitCode};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use nccl::Version;

type Error = Box<dyn std::error::Error>;
type Result<T = ()> = std::result::Result<T, Error>;

/// Set in the process that runs a part, to its name.
const PART_VARIABLE: &str = "NCCL_COMPARE_PART";

/// A name, a number of ranks, and the work.
type Part = (&'static str, usize, fn() -> Result);

const PARTS: [Part; 14] = [
    ("host", 1, host_time::run),
    ("python", 1, python),
    ("waits", 2, || ranks::run(2, waits::run)),
    ("plain2", 2, || ranks::run(2, collectives::plain)),
    ("plain4", 4, || ranks::run(4, collectives::plain)),
    ("replay", 2, || ranks::run(2, collectives::replayed)),
    ("registered", 2, || ranks::run(2, collectives::registered)),
    ("fusion", 2, || {
        ranks::run(2, |rank| {
            [fusion::small_buffers, fusion::mixes, fusion::growth]
                .iter()
                .try_for_each(|work| work(rank))
        })
    }),
    ("low_latency2", 2, || low_latency::run(2)),
    ("low_latency4", 4, || low_latency::run(4)),
    ("low_latency8", 8, || low_latency::run(8)),
    ("experts2", 2, || experts::run(2)),
    ("experts4", 4, || experts::run(4)),
    ("experts8", 8, || experts::run(8)),
];

fn main() -> ExitCode {
    let own = std::env::var(PART_VARIABLE).unwrap_or_default();
    let outcome = PARTS
        .iter()
        .find(|(name, ..)| *name == own)
        .map_or_else(run_parts, |(.., work)| work());
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run_parts() -> Result {
    let (names, arguments) = (
        PARTS.map(|(name, ..)| name),
        Vec::from_iter(std::env::args().skip(1)),
    );
    let chosen: Vec<_> = arguments
        .iter()
        .map(String::as_str)
        .filter(|&argument| argument != "--bench")
        .collect();
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(name)) {
        return Err(format!(
            "{unknown:?} is no part of the comparison. Name any of: {}",
            names.join(" ")
        )
        .into());
    }
    let Ok(gpus) =
        nccl::device_count().inspect_err(|why| println!("The comparison needs a GPU: {why}"))
    else {
        return Ok(());
    };
    let library = nccl::sys::load()?;
    println!(
        "{gpus} × {}, NCCL {}",
        CudaContext::new(0)?.name()?,
        library.version()
    );

    // cudarc looks for this name, and would otherwise find another copy or none.
    let links = tempfile::tempdir()?;
    std::os::unix::fs::symlink(library.path(), links.path().join("libnccl.so"))?;
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = std::env::split_paths(&inherited).filter(|folder| folder.is_absolute());
    let search_path = std::env::join_paths([links.path().to_owned()].into_iter().chain(folders))?;

    let mut failed = Vec::new();
    for (name, ranks, _) in PARTS
        .into_iter()
        .filter(|(name, ..)| chosen.is_empty() || chosen.contains(name))
    {
        let mut command = Command::new(std::env::current_exe()?);
        command.env(PART_VARIABLE, name);
        if name == "host" {
            command.env("LD_LIBRARY_PATH", &search_path);
        }
        if ranks > gpus && library.version() < Version::new(2, 30, 3) {
            println!("\nSKIPPED {name}: it needs {ranks} GPUs, or NCCL 2.30.3 to share one");
            continue;
        } else if ranks > gpus {
            command
                .env("NCCL_MULTI_RANK_GPU_ENABLE", "1")
                .env("NCCL_MAX_CTAS", (64 / ranks).to_string())
                .env("CUDA_DEVICE_MAX_CONNECTIONS", "32")
                .env("CUDA_MODULE_LOADING", "EAGER");
        }
        if !command.status()?.success() {
            failed.push(name);
        }
    }
    if failed.is_empty() {
        Ok(())
    } else {
        Err(format!("these parts failed: {}", failed.join(" ")).into())
    }
}

fn python() -> Result {
    let status = Command::new("python3")
        .args(["-c", include_str!("per_call.py")])
        .status();
    let status = status.map_err(|error| format!("python3 could not be started: {error}"))?;
    if status.success() {
        Ok(())
    } else {
        Err(format!("the Python script ended with {status}").into())
    }
}

/// A stream whose buffers have no events.
fn untracked_stream(device: usize) -> Result<Arc<CudaStream>> {
    let context = CudaContext::new(device)?;
    // SAFETY: this context's buffers are used only on the one stream made here.
    unsafe { context.disable_event_tracking() };
    Ok(context.new_stream()?)
}
