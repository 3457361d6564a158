//! This executable as the program that a launcher starts.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use nccl::cudarc::driver::CudaContext;
use nccl::launch::{FileRendezvous, Launch, Meeting};
use nccl::{Comm, ReduceOp, UniqueId};
use nccl_harness::Result;

use crate::endpoint::{LONG_DEADLINE, fake_id, free_port};
use crate::job::{Job, command};
use crate::{other_release, plain};

pub const FLAG: &str = "--as-rank";

pub fn run_if_asked() -> Option<ExitCode> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [flag, program] = &arguments[..] else {
        return None;
    };
    (flag == FLAG).then(|| match run_program(program) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // In one write, so that the launcher cannot mix it with another rank's.
            let _ = std::io::stderr().write_all(format!("error: {error}\n").as_bytes());
            ExitCode::FAILURE
        }
    })
}

/// Checks that every rank of `comm` takes part.
pub fn count_ranks(comm: &Comm) -> Result {
    let mut ranks = comm.stream().clone_htod(&[comm.rank() as u32 + 1])?;
    comm.all_reduce_in_place(&mut ranks, ReduceOp::Sum)?;
    comm.synchronize()?;
    assert_eq!(
        comm.stream().clone_dtoh(&ranks)?,
        [(1..=comm.size() as u32).sum::<u32>()]
    );
    Ok(())
}

fn child(program: &str, variables: &str) -> Result<Job> {
    Job::start(&mut plain::program(program, variables)?)
}

fn run_program(program: &str) -> Result {
    let launch = Launch::detect()?;
    let (rank, is_last) = (launch.rank(), launch.rank() + 1 == launch.size());
    if is_last && program == "one_has_other_variables" {
        for name in ["NCCL_NET", "NCCL_TUNER_PLUGIN"] {
            // SAFETY: the process has no other thread yet.
            unsafe { std::env::set_var(name, "a b=".repeat(50)) };
        }
    }
    nccl_emulator::install_if_no_gpu();
    crate::logs::install();
    if let Some(name) = program.strip_prefix("spawn_") {
        return crate::spawning::run(name);
    }
    if let Some(name) = program.strip_prefix("signals_") {
        return crate::signals::run(name);
    }
    if let Some(name) = program.strip_prefix("first_error_") {
        return crate::first_error::run(name);
    }
    match program {
        "sum" => {
            let comm = Comm::from_env()?;
            println!("{}", comm.differences().unwrap_or("no differences"));
            count_ranks(&comm)?;
        }
        "sum_without_comparing" => {
            let meeting = Meeting::new(rank, launch.size(), Some(LONG_DEADLINE))?;
            let id = launch.rendezvous()?.share(&meeting, &UniqueId::new)?;
            let stream = CudaContext::new(launch.device()?)?.default_stream();
            count_ranks(&Comm::new(stream, &id, rank, launch.size())?)?;
        }
        "descendant_times_out" => {
            let comm = Comm::from_env()?;
            let folder = FileRendezvous::new(std::env::var("NCCL_RS_RENDEZVOUS")?);
            let comm = comm.regroup(&[0, 1], &folder)?;
            let child = comm.split(Some(0), 0)?.ok_or("no child")?;
            count_ranks(&child)?;
            if is_last {
                sleep(LONG_DEADLINE);
            }
            child.set_timeout(Duration::from_millis(200));
            count_ranks(&child)?;
        }
        "one_has_other_variables" => {
            let rendezvous = launch.rendezvous()?;
            let last = format!("rank {}", launch.size() - 1);
            let share = |check| {
                Comm::builder()
                    .check(check)
                    .shared_id(&*rendezvous, rank, launch.size())
            };
            let error = share(is_last).unwrap_err().to_string();
            assert!(error.contains(&format!("; 1 on {last}")), "{error}");
            share(false)?;
            assert!(crate::logs::has(&[
                "WARN",
                "NCCL_NET is not set",
                "NCCL_TUNER_PLUGIN",
                "; a b=a b=",
                &last
            ]));
        }
        "one_compares_nothing" | "rank_0_compares_nothing" => {
            let (rendezvous, silent) = (
                launch.rendezvous()?,
                usize::from(program.starts_with("one")),
            );
            if rank == silent {
                rendezvous.share(
                    &Meeting::new(rank, launch.size(), Some(LONG_DEADLINE))?,
                    &fake_id,
                )?;
            } else {
                Comm::builder().shared_id(&*rendezvous, rank, launch.size())?;
                assert!(!crate::logs::has(&["the ranks differed"]));
            }
        }
        "one_has_another_release" | "rank_0_has_another_release" => {
            let other = usize::from(program.starts_with("one"));
            if rank == other {
                return Err(other_release::peer()?.exec().into());
            }
            Comm::from_env()?;
        }
        "three_communicators" => {
            for comm in [Comm::from_env()?, Comm::from_env()?, Comm::from_env()?] {
                assert_eq!((comm.rank(), comm.size()), (rank, launch.size()));
                assert_eq!(comm.stream().context().ordinal(), launch.device()?);
                count_ranks(&comm)?;
            }
        }
        "two_ranks_each" => {
            let id = Comm::builder().shared_id(&*launch.rendezvous()?, rank, launch.size())?;
            let run = |rank| {
                let stream = CudaContext::new(rank).unwrap().default_stream();
                count_ranks(&Comm::new(stream, &id, rank, 2 * launch.size()).unwrap()).unwrap();
            };
            std::thread::scope(|scope| {
                scope.spawn(|| run(2 * rank));
                run(2 * rank + 1);
            });
        }
        "only_meets" | "is_killed_while_it_waits" => {
            if program != "only_meets" {
                std::thread::spawn(|| {
                    sleep(Duration::from_millis(600));
                    println!("still waiting");
                    std::process::exit(1);
                });
            }
            let meeting = Meeting::new(rank, launch.size(), Some(LONG_DEADLINE))?;
            launch.rendezvous()?.share(&meeting, &fake_id)?;
        }
        "is_stopped_while_it_waits" => {
            let meeting = Meeting::new(rank, launch.size(), Some(Duration::from_millis(1500)))?;
            let script = "sleep 0.1; kill -STOP $PPID; sleep 1.7; kill -CONT $PPID";
            let mut stopper = command("sh").args(["-c", script]).spawn()?;
            launch.rendezvous()?.share(&meeting, &fake_id)?;
            stopper.wait()?;
        }
        "one_has_a_child" => {
            count_ranks(&Comm::from_env()?)?;
            if is_last {
                child("sum", "NCCL_RS_TIMEOUT=1")?.failure("NCCL_RS_LAUNCHER=none")?;
                let alone = child("sum", "NCCL_RS_LAUNCHER=none")?.success()?;
                assert!(alone.contains("rank 0 of 1 is done"), "{alone}");
            }
            count_ranks(&Comm::from_env()?)?;
        }
        // They form a second job, as the error for a child suggests.
        "each_has_a_child" => {
            count_ranks(&Comm::from_env()?)?;
            child("sum", "NCCL_RS_JOB=children")?.success()?;
            count_ranks(&Comm::from_env()?)?;
        }
        // The inner rank 0 has the very variables of the outer one.
        "rank_0_runs_mpiexec" => {
            count_ranks(&Comm::from_env()?)?;
            if rank == 0 {
                let mut mpiexec = command("mpiexec.hydra");
                mpiexec.args(["-iface", "lo", "-n", "2"]);
                Job::start(mpiexec.arg(std::env::current_exe()?).args([FLAG, "sum"]))?.success()?;
            }
        }
        "wrapper" => drop(child("sum", "")?.success()?),
        "starts_two_ranks" => {
            let job = format!("WORLD_SIZE=2 MASTER_PORT={}", free_port());
            for rank in [0, 1].map(|rank| child("sum", &format!("{job} RANK={rank}"))) {
                print!("{}", rank?.success()?);
            }
        }
        "one_leaves_early" => {
            count_ranks(&Comm::from_env()?)?;
            sleep(Duration::from_millis(if is_last { 0 } else { 500 }));
        }
        "one_fails" => {
            let comm = Comm::from_env()?;
            if is_last {
                return Err("the last rank gives up".into());
            }
            count_ranks(&comm)?;
        }
        "one_never_comes" if is_last => sleep(Duration::from_secs(4)),
        "one_never_comes" => {
            let meeting = Meeting::new(rank, launch.size(), Some(Duration::from_secs(1)))?;
            launch.rendezvous()?.share(&meeting, &fake_id)?;
        }
        // The first attempt leaves a call and a hello in the store, and is killed while it waits.
        "restarted" if is_last && std::env::var("TORCHELASTIC_RESTART_COUNT")? == "0" => {
            sleep(Duration::from_secs(1));
            return Err("the first attempt fails".into());
        }
        "restarted" => {
            sleep(Duration::from_millis(if rank == 0 { 300 } else { 0 }));
            count_ranks(&Comm::from_env()?)?;
        }
        _ => return Err(format!("no program is called {program}").into()),
    }
    println!(
        "rank {rank} of {} is done under {}",
        launch.size(),
        launch.launcher()
    );
    Ok(())
}
