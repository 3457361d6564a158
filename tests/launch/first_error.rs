//! Rank 0 of four threads fails while the others wait for it, and its error is not lost.

use std::sync::Barrier;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nccl::ReduceOp::Sum;
use nccl::{Comm, MemoryKind, Version};
use nccl_harness::{Result, Suite};

use crate::job::Job;
use crate::plain::program;

type Error = Box<dyn std::error::Error + Send + Sync>;

const RANKS: usize = 4;

pub fn register(suite: &mut Suite) {
    let mut test = |name: &'static str, check: fn(Job) -> Result| {
        // As on a GPU, CUDA's exit handler then waits for what is stuck.
        let start = move || {
            Job::start(&mut program(
                &format!("first_error_{name}"),
                "NCCL_EMULATOR_EXIT_WAITS=1",
            )?)
        };
        let is_too_old = || nccl::version().is_ok_and(|it| it < Version::new(2, 30, 3));
        (suite.test(format!("first_error::{name}"), move || check(start()?)))
            .not_if("this NCCL does not let threads share a GPU", is_too_old);
    };
    for name in [
        "behind_many_calls",
        "behind_many_calls_on_two_communicators",
        "behind_many_fused_calls",
        "in_a_first_message",
        "in_a_first_ring",
        "in_a_first_all_to_all",
        "with_a_registered_buffer",
    ] {
        test(name, comes_back);
    }
    test("behind_a_rank_that_never_returns", |job| {
        job.await_output(
            "rank 0 failed first: it returned the error \"bad batch\"",
            1,
        )
    });
    test("behind_a_blocked_launch", |job| {
        let (status, output) = job.end()?;
        let (printed, watchdog) = output
            .split_once("cannot give this error yet")
            .ok_or(&*output)?;
        assert!(printed.contains("bad batch"), "{output}");
        let is_quoted = watchdog.contains("bad batch") && !status.success();
        assert!(is_quoted, "{output}");
        Ok(())
    });
    for name in ["exit_behind_many_calls", "exit_behind_a_blocked_launch"] {
        test(name, |job| job.success().map(drop));
    }
}

fn comes_back(job: Job) -> Result {
    let output = job.success()?;
    let (_, rest) = output
        .split_once("bad batch came back after ")
        .ok_or(&*output)?;
    let millis: u64 = rest.split(' ').next().unwrap_or_default().parse()?;
    println!("{millis} ms");
    // The emulator shares its cores, so it only must not hang.
    assert!(millis < 5000 || !nccl_emulator::has_gpu(), "{output}");
    assert!(!output.contains("failed first"), "{output}");
    Ok(())
}

/// What the program called `first_error_NAME` does.
pub fn run(name: &str) -> Result {
    let (all_are_ready, failed) = (Barrier::new(RANKS), std::sync::OnceLock::new());
    let outcome = Comm::builder().spawn_threads_on(&[0; RANKS], |comm| {
        let (rank, stream) = (comm.rank(), comm.stream());
        let other = comm.split(Some(0), 0)?.ok_or("no child")?;
        let alloc = || stream.alloc_zeros::<i32>(RANKS);
        let (mut x, y) = (alloc()?, alloc()?);
        let mut list = (0..32)
            .map(|_| alloc())
            .collect::<std::result::Result<Vec<_>, _>>()?;
        // While ranks share a GPU, each allocation and first launch must come before any is stuck.
        let mut registered = comm.alloc::<i32>(RANKS, MemoryKind::Registered)?;
        all_are_ready.wait();
        comm.all_reduce_fused(&mut list, Sum)?;
        if name == "with_a_registered_buffer" {
            comm.connect()?;
        }
        comm.synchronize()?;
        let id = comm.broadcast_bytes(nccl::UniqueId::new()?.to_string().as_bytes(), 0)?;
        let unconnected = (name.ends_with("a_blocked_launch"))
            .then(|| {
                Comm::builder().max_ctas(4).init(
                    stream.clone(),
                    &String::from_utf8_lossy(&id).parse()?,
                    rank,
                    RANKS,
                )
            })
            .transpose()?;
        all_are_ready.wait();
        if rank == 0 {
            sleep(Duration::from_secs(2));
            if name.starts_with("exit_") {
                std::process::exit(0);
            }
            if name == "with_a_registered_buffer" {
                comm.recv(&mut registered, 1)?;
            }
            failed.get_or_init(Instant::now);
            return Err::<(), Error>("bad batch".into());
        }
        match name.trim_start_matches("exit_") {
            "behind_many_calls" => {
                (0..3000).try_for_each(|_| comm.all_reduce_in_place(&mut x, Sum))?
            }
            "behind_many_calls_on_two_communicators" => {
                ([&comm, &other].into_iter().cycle().take(3000))
                    .try_for_each(|it| it.all_reduce_in_place(&mut x, Sum))?
            }
            "behind_many_fused_calls" => {
                (0..3000).try_for_each(|_| comm.all_reduce_fused(&mut list, Sum))?
            }
            "in_a_first_message" => comm.recv(&mut x, 0)?,
            "in_a_first_ring" => comm.send_recv(&y, &mut x, (rank + 1) % RANKS, rank - 1)?,
            "in_a_first_all_to_all" => comm.all_to_all(&y, &mut x)?,
            "with_a_registered_buffer" => comm.barrier()?,
            "behind_a_blocked_launch" => unconnected
                .ok_or("no communicator")?
                .all_reduce_in_place(&mut x, Sum)?,
            _ => loop {
                thread::park();
            },
        }
        Ok(comm.synchronize()?)
    });
    let (error, took) = (outcome.unwrap_err(), failed.get().map(Instant::elapsed));
    println!(
        "{error} came back after {} ms",
        took.unwrap_or_default().as_millis()
    );
    Ok(())
}
