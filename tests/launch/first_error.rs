//! Rank 0 of four threads fails while the others wait for it, and its error is not lost.

use std::sync::Barrier;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::CudaContext;
use nccl::{AllReduce, Comm, Graph, MemoryKind, Version};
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
        "behind_many_large_calls",
        "behind_many_fused_calls",
        "behind_many_groups",
        "behind_many_staged_calls",
        "behind_many_replays",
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
    // It is also printed once it is 3 s late, as it can be while a GPU cancels a full queue.
    assert!(
        millis >= 3000 || !output.contains("failed first"),
        "{output}"
    );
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
        let mut large =
            stream.alloc_zeros::<i32>(if nccl_emulator::has_gpu() { 4 << 20 } else { 1 })?;
        let mut graph = Graph::new(&comm, alloc()?);
        all_are_ready.wait();
        if name.ends_with("replays") {
            graph.record(|recorder, mut x| {
                (0..8).try_for_each(|_| recorder.all_reduce_in_place(&mut x, Sum))
            })?;
        }
        let mut many_calls = |either: &Comm| match name.rsplit_once("many_").map(|it| it.1) {
            Some("calls") => comm.all_reduce_in_place(&mut x, Sum),
            Some("calls_on_two_communicators") => either.all_reduce_in_place(&mut x, Sum),
            Some("large_calls") => comm.all_reduce_in_place(&mut large, Sum),
            Some("fused_calls") => comm.all_reduce_fused(&mut list, Sum),
            Some("groups") => nccl::group(|group| {
                (list.iter_mut()).try_for_each(|it| group.add(&comm, AllReduce::in_place(it, Sum)))
            }),
            Some("staged_calls") => comm.all_to_all_in_place(&mut x),
            Some("replays") => graph.replay(),
            _ => Ok(()),
        };
        all_are_ready.wait();
        many_calls(&comm)?;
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
            many if many.starts_with("behind_many") => {
                (0..3000).try_for_each(|turn| many_calls([&comm, &other][turn % 2]))?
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
    // The aborts go on in the background, and must leave the GPU usable.
    sleep(Duration::from_secs(nccl_emulator::has_gpu().into()));
    CudaContext::new(0)?.synchronize()?;
    println!(
        "{error} came back after {} ms",
        took.unwrap_or_default().as_millis()
    );
    Ok(())
}
