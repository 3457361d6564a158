//! Programs that start their own ranks.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nccl::Comm;
use nccl_harness::{Result, Suite, why};

use crate::job::Job;
use crate::plain::program;
use crate::rank_program::count_ranks;

pub fn register(suite: &mut Suite) {
    suite.test("spawn::processes_share_a_gpu", || {
        all_finish("spawn_shared")
    });
    let threads = || match nccl_emulator::has_gpu() && nccl::version()? < THREADS_SHARE_SINCE {
        true => Job::start(&mut program("spawn_threads", "")?)?.failure("needs NCCL 2.30.3"),
        false => all_finish("spawn_threads"),
    };
    suite.test("spawn::threads_share_a_gpu", threads);
    (suite.test("spawn::a_process_for_each_gpu", each_gpu)).emulator_only(why::OTHER_MACHINE);
    (suite.test("spawn::the_list_chooses_the_gpus", listed_gpus)).emulator_only(why::OTHER_MACHINE);
    suite.test(
        "spawn::ranks_start_as_the_program_did",
        ranks_start_as_the_program_did,
    );
    suite.test("spawn::a_program_that_sets_its_rank_is_refused", || {
        Job::start(&mut program("spawn_as_rank_0", "")?)?.failure("has changed the variables")
    });
    let no_pairs = || {
        // The first message would take more memory than the GPU has.
        let mut command = program("spawn_threads", "NCCL_EMULATOR_CONNECTIONS_MIB=2000")?;
        Job::start(&mut command)?.success().map(drop)
    };
    (suite.test("spawn::threads_connect_no_pairs", no_pairs)).emulator_only(why::INJECTS);
    for (how, status) in [
        ("errs", 1),
        ("panics", 101),
        ("exits", 7),
        ("is_killed", 137),
    ] {
        let test = move || a_rank_fails(how, status);
        suite.test(format!("spawn::a_rank_{how}"), test);
    }
    for signal in [libc::SIGKILL, libc::SIGTERM, libc::SIGUSR1] {
        let test = move || the_parent_is_ended(signal);
        suite.test(format!("spawn::the_parent_gets_signal_{signal}"), test);
    }
}

const THREADS_SHARE_SINCE: nccl::Version = nccl::Version::new(2, 30, 3);

/// What the program called `spawn_NAME` does.
pub fn run(name: &str) -> Result {
    let builder = Comm::builder();
    let report = |comm: Comm| {
        count_ranks(&comm)?;
        let (rank, size, device) = (comm.rank(), comm.size(), comm.stream().context().ordinal());
        let launcher = nccl::launch::Launch::detect()?.launcher();
        println!("rank {rank} of {size} is done under {launcher} on GPU {device}");
        Ok(())
    };
    match name {
        "each" => nccl::spawn_processes(report),
        "listed" => builder.spawn_processes_on(&[3, 1], report),
        "only_gpu_2" => builder.spawn_processes_on(&[2], report),
        "after_changes" => change_and_spawn(),
        "as_rank_0" => {
            for (name, value) in [("RANK", "0"), ("WORLD_SIZE", "1")] {
                for prefix in ["", "LOCAL_"] {
                    // SAFETY: no other thread reads the environment yet.
                    unsafe { std::env::set_var(format!("{prefix}{name}"), value) };
                }
            }
            builder.spawn_processes_on(&[0; 2], report)
        }
        "shared" => builder.spawn_processes_on(&[0; 3], report),
        "threads" => {
            let rank = |comm| report(comm).map_err(|error| error.to_string().into());
            let outcome: std::result::Result<_, Box<dyn std::error::Error + Send + Sync>> =
                builder.spawn_threads_on(&[0; 3], rank);
            outcome.map(drop).map_err(|error| error as _)
        }
        how => builder.spawn_processes_on(&[0; 3], |comm| fail(&comm, how)),
    }
}

/// Rank 0 waits for rank 2, which fails. Rank 1 is busy, and would never notice.
fn fail(comm: &Comm, how: &str) -> Result {
    let folder = std::env::var("RANKS_FOLDER")?;
    std::fs::write(Path::new(&folder).join(std::process::id().to_string()), "")?;
    comm.barrier()?;
    match (comm.rank(), how) {
        (0, _) => Ok(comm.barrier()?),
        (2, "errs") => Err("rank 2 has bad data".into()),
        (2, "panics") => panic!("rank 2 has bad data"),
        (2, "exits") => std::process::exit(7),
        (2, "is_killed") => {
            send(std::process::id(), libc::SIGKILL);
            Ok(())
        }
        _ => loop {
            sleep(Duration::from_secs(1));
        },
    }
}

pub fn send(process: u32, signal: i32) {
    // SAFETY: sending a signal touches no memory.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

fn all_finish(name: &str) -> Result {
    let output = Job::start(&mut program(name, "")?)?.success()?;
    assert_eq!(output.matches(" of 3 is done").count(), 3, "{output}");
    Ok(())
}

fn assert_gpus(name: &str, variables: &str, gpus: &[usize]) -> Result {
    let output = Job::start(&mut program(name, variables)?)?.success()?;
    assert_eq!(output.matches("is done").count(), gpus.len(), "{output}");
    for (rank, gpu) in gpus.iter().enumerate() {
        let (start, end) = (format!("rank {rank} of"), format!("on GPU {gpu}"));
        let is_its_line = |line: &str| line.starts_with(&start) && line.ends_with(&end);
        assert!(output.lines().any(is_its_line), "{output}");
    }
    Ok(())
}

fn each_gpu() -> Result {
    // Frameworks leave these behind where nothing is distributed.
    assert_gpus("spawn_each", "LOCAL_RANK=-1 WORLD_SIZE=1", &[0, 1, 2, 3])
}

fn listed_gpus() -> Result {
    assert_gpus("spawn_listed", "", &[3, 1])?;
    let srun = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_JOB_ID=1 SLURM_STEP_ID=0";
    for one_task in ["RANK=0 WORLD_SIZE=1 NCCL_RS_RENDEZVOUS=pmix", srun] {
        assert_gpus("spawn_listed", one_task, &[3, 1])?;
        assert_gpus("spawn_only_gpu_2", one_task, &[2])?;
        let output = Job::start(&mut program("spawn_each", one_task)?)?.success()?;
        let parts = ["rank 0 of 1 is done", "GPUs [1, 2, 3] are idle"];
        assert!(parts.iter().all(|part| output.contains(part)), "{output}");
    }
    Ok(())
}

/// The program begins in one folder, and changes all that it can before it spawns.
fn ranks_start_as_the_program_did() -> Result {
    let folder = tempfile::tempdir()?;
    std::fs::create_dir_all(folder.path().join("runs/a"))?;
    std::fs::write(folder.path().join("settings.toml"), "steps = 3")?;
    let mut command = program("spawn_after_changes", "LIST=a")?;
    command.arg0("train").current_dir(folder.path());
    let input = std::fs::File::open(folder.path().join("settings.toml"))?;
    let output = Job::start_with_input(&mut command, input.into())?.success()?;
    let lines = Vec::from_iter(output.lines().filter(|line| line.starts_with("start: ")));
    assert!(
        lines.len() == 3 && lines.iter().all(|line| *line == lines[0]),
        "{output}"
    );
    assert!(
        lines[0].starts_with("start: train, steps = 3, LIST=a,"),
        "{output}"
    );
    assert_eq!(output.matches("input: steps = 3").count(), 2, "{output}");
    assert!((0..2).all(|rank| folder.path().join(format!("runs/a/rank{rank}")).exists()));
    Ok(())
}

fn change_and_spawn() -> Result {
    let (name, list) = (std::env::args().next().unwrap(), std::env::var("LIST")?);
    let settings = std::fs::read_to_string("settings.toml")?;
    let mut core = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the calls get valid pointers, and no other thread reads the environment yet.
    let (umask, hangup) = unsafe {
        std::env::set_var("LIST", format!("{list}:b"));
        libc::getrlimit(libc::RLIMIT_CORE, &mut core);
        let other = libc::rlimit {
            rlim_cur: u64::from(core.rlim_cur == 0),
            ..core
        };
        libc::setrlimit(libc::RLIMIT_CORE, &other);
        (libc::umask(0o71), libc::signal(libc::SIGHUP, libc::SIG_IGN))
    };
    // Some sandboxes do not show it.
    let umask = std::fs::read_to_string("/proc/self/status")?
        .contains("Umask:")
        .then_some(umask);
    println!(
        "start: {name}, {settings}, LIST={list}, {umask:?}, {hangup}, {}",
        core.rlim_cur
    );
    println!("input: {}", std::io::read_to_string(std::io::stdin())?);
    std::env::set_current_dir("runs/a")?;
    Comm::builder().spawn_processes_on(&[0; 2], |comm| {
        Ok(std::fs::write(format!("rank{}", comm.rank()), "")?)
    })
}

fn start(how: &str) -> Result<(Job, tempfile::TempDir)> {
    let folder = tempfile::tempdir()?;
    let mut command = program(&format!("spawn_{how}"), "")?;
    Ok((
        Job::start(command.env("RANKS_FOLDER", folder.path()))?,
        folder,
    ))
}

/// Waits until so many ranks have started, and so many of them are running.
fn wait_for(folder: &Path, running: usize) -> Result {
    let start = Instant::now();
    loop {
        let ranks = std::fs::read_dir(folder)?.collect::<std::io::Result<Vec<_>>>()?;
        let is_running = |rank: &&std::fs::DirEntry| {
            let status = Path::new("/proc").join(rank.file_name()).join("status");
            std::fs::read_to_string(status).is_ok_and(|status| !status.contains("(zombie)"))
        };
        let counts = (ranks.len(), ranks.iter().filter(is_running).count());
        if counts == (3, running) {
            return Ok(());
        }
        assert!(
            start.elapsed() < Duration::from_secs(40),
            "started and running: {counts:?}"
        );
        sleep(Duration::from_millis(10));
    }
}

fn a_rank_fails(how: &str, expected: i32) -> Result {
    let (job, folder) = start(how)?;
    let (status, output) = job.end()?;
    assert_eq!(status.code(), Some(expected), "{output}");
    assert!(output.contains("rank 2 failed first"), "{output}");
    wait_for(folder.path(), 0)
}

fn the_parent_is_ended(signal: i32) -> Result {
    use std::os::unix::process::ExitStatusExt;
    let (job, folder) = start("waits")?;
    wait_for(folder.path(), 3)?;
    send(job.id(), signal);
    assert_eq!(job.end()?.0.signal(), Some(signal));
    wait_for(folder.path(), 0)
}
