//! Signals to a program that has started its own ranks, and the signals that it sends them.

use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use libc::{SIGCONT, SIGINT, SIGTERM, SIGTSTP, SIGUSR1};
use nccl::Comm;
use nccl_harness::{Result, Suite};

use crate::job::Job;
use crate::plain::program;
use crate::spawning::send;

/// After a failure the ranks would have no time to save.
const NO_TIME: &str = "NCCL_RS_SIGTERM_AFTER=0 NCCL_RS_SIGKILL_AFTER=0";

pub fn register(suite: &mut Suite) {
    for (name, signal, is_to_all) in [
        ("sigterm", SIGTERM, false),
        ("sigterm_to_all", SIGTERM, true),
        ("ctrl_c", SIGINT, true),
        ("a_schedulers_warning", SIGUSR1, false),
    ] {
        suite.test(format!("signals::ranks_save_after_{name}"), move || {
            ranks_save(signal, is_to_all)
        });
    }
    suite.test(
        "signals::a_stop_reaches_the_ranks",
        a_stop_reaches_the_ranks,
    );
    suite.test(
        "signals::the_schedule_is_an_option",
        the_schedule_is_an_option,
    );
}

static COUNTS: [AtomicUsize; 32] = [const { AtomicUsize::new(0) }; 32];

/// What the program called `signals_NAME` does. Rank 1 ends first and with an error, and rank 0 saves slowly.
pub fn run(name: &str) -> Result {
    extern "C" fn count(signal: i32) {
        COUNTS[signal as usize].fetch_add(1, SeqCst);
    }
    let awaited: Option<i32> = name.parse().ok();
    for signal in awaited
        .into_iter()
        .chain((name == "fails").then_some(SIGTERM))
    {
        // SAFETY: the handler touches only an atomic.
        unsafe { libc::signal(signal, count as extern "C" fn(i32) as usize) };
    }
    Comm::builder().spawn_processes_on(&[0; 2], |comm| {
        comm.barrier()?;
        println!("process {} is ready", std::process::id());
        while awaited.is_some_and(|signal| COUNTS[signal as usize].load(SeqCst) == 0) {
            sleep(Duration::from_millis(5));
        }
        if comm.rank() == 1 {
            std::process::exit(3);
        }
        let seconds = std::env::var("SAVE_SECONDS").map_or(Ok(3), |text| text.parse())?;
        sleep(Duration::from_secs(seconds));
        println!(
            "saved after {} signal",
            COUNTS.iter().map(|it| it.load(SeqCst)).sum::<usize>()
        );
        Ok(())
    })
}

fn start(name: impl std::fmt::Display, variables: &str) -> Result<Job> {
    let job = Job::start(program(&format!("signals_{name}"), variables)?.process_group(0))?;
    job.await_output("is ready", 2).map(|()| job)
}

fn ranks_save(signal: i32, is_to_all: bool) -> Result {
    // One save outlasts the default schedule.
    let is_long = signal == SIGTERM && !is_to_all;
    let job = start(signal, if is_long { "SAVE_SECONDS=12" } else { NO_TIME })?;
    send(
        if is_to_all {
            job.id().wrapping_neg()
        } else {
            job.id()
        },
        signal,
    );
    let (status, output) = job.end()?;
    assert!(output.contains("saved after 1 signal"), "{output}");
    assert_eq!(status.code(), Some(3), "{output}");
    Ok(())
}

fn a_stop_reaches_the_ranks() -> Result {
    let job = start(SIGTSTP, NO_TIME)?;
    send(job.id(), SIGTSTP);
    let status = || std::fs::read_to_string(format!("/proc/{}/status", job.id()));
    for _ in 0..6000 {
        if status()?.contains("(stopped)") {
            job.await_output("saved after 1 signal", 1)?;
            send(job.id(), SIGCONT);
            assert_eq!(job.end()?.0.code(), Some(3));
            return Ok(());
        }
        sleep(Duration::from_millis(10));
    }
    Err("the first process never stopped".into())
}

fn the_schedule_is_an_option() -> Result {
    let cases = [
        (NO_TIME, None),
        ("NCCL_RS_SIGTERM_AFTER=off", Some("saved after 0 signal")),
        (
            "NCCL_RS_SIGTERM_AFTER=0s NCCL_RS_SIGKILL_AFTER=1m",
            Some("saved after 1 signal"),
        ),
    ];
    for (variables, line) in cases {
        let (status, output) = start("fails", variables)?.end()?;
        assert_eq!(
            output.lines().find(|line| line.starts_with("saved")),
            line,
            "{output}"
        );
        assert_eq!(status.code(), Some(3), "{output}");
    }
    Job::start(&mut program("signals_fails", "NCCL_RS_SIGKILL_AFTER=soon")?)?
        .failure("NCCL_RS_SIGKILL_AFTER is \"soon\"")
}
