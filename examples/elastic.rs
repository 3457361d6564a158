//! Rank 0 is killed mid-run. The others find out who is left, regroup, and finish with the right sums.
//!
//! It starts its own processes, because mpirun would kill the survivors too.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nccl::cudarc::driver::CudaContext;
use nccl::launch::FileRendezvous;
use nccl::{Comm, ReduceOp};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const WORKERS: usize = 4;
const STEPS: u64 = 50;

fn main() -> Result {
    nccl_emulator::install_if_no_gpu(); // Only so that the example runs anywhere.
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [worker, folder] => work(worker.parse()?, Path::new(folder)),
        _ => supervise(),
    }
}

/// Starts the workers and kills the first. It tells the others nothing.
fn supervise() -> Result {
    let folder = tempfile::tempdir()?;
    let mut workers = Vec::new();
    for worker in 0..WORKERS {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(worker.to_string()).arg(folder.path());
        if nccl::device_count()? < WORKERS {
            // NCCL lets ranks share a GPU if it takes them for different hosts.
            command.env("NCCL_HOSTID", format!("worker-{worker}"));
        }
        workers.push(
            command
                .stdout(if worker == 0 {
                    Stdio::piped()
                } else {
                    Stdio::inherit()
                })
                .spawn()?,
        );
    }

    let progress = BufReader::new(workers[0].stdout.take().ok_or("no pipe")?);
    let under_way = progress
        .lines()
        .map_while(std::io::Result::ok)
        .any(|line| line == "step 10");
    workers[0].kill()?;
    println!("killed worker 0");

    let statuses = workers
        .iter_mut()
        .map(|worker| worker.wait())
        .collect::<std::io::Result<Vec<_>>>()?;
    if !under_way || statuses[1..].iter().any(|status| !status.success()) {
        return Err("a worker failed".into());
    }
    Ok(())
}

fn work(worker: usize, folder: &Path) -> Result {
    answer_pings(worker, folder)?;
    let rendezvous = FileRendezvous::new(folder);
    let stream = CudaContext::new(worker % nccl::device_count()?)?.default_stream();
    let builder = Comm::builder().timeout(Duration::from_secs(60));
    let mut comm = builder.meet(stream, &rendezvous, worker, WORKERS)?;

    let mut workers = Vec::from_iter(0..WORKERS); // By rank.
    let mut step = 0;
    while step < STEPS {
        let share = |worker: usize| step * 100 + worker as u64;
        match comm.all_reduce_scalar(share(worker), ReduceOp::Sum) {
            Ok(sum) if sum == workers.iter().copied().map(share).sum::<u64>() => step += 1,
            Ok(sum) => return Err(format!("worker {worker} has the wrong sum {sum}").into()),
            Err(error) => {
                eprintln!("worker {worker}: {error}");
                let detected = Instant::now();
                let members = Vec::from_iter(
                    (0..comm.size()).filter(|&rank| is_alive(workers[rank], folder)),
                );
                comm = comm.regroup(&members, &rendezvous)?;
                workers = members.iter().map(|&rank| workers[rank]).collect();
                // Some may have finished the step that others lost, so all go back to the earliest.
                step = comm.all_reduce_scalar(step, ReduceOp::Min)?;
                println!(
                    "worker {worker}: {workers:?} go on from step {step} after {:.2?}",
                    detected.elapsed()
                );
            }
        }
        // Once connected, a short deadline is what reveals a dead neighbour on the same host.
        comm.set_timeout(Duration::from_secs(3));
        if worker == 0 && step <= 10 {
            println!("step {step}");
        }
        std::thread::sleep(Duration::from_millis(20)); // In place of real work.
    }
    if workers.len() != WORKERS - 1 {
        return Err(format!("worker {worker} finished with {workers:?}").into());
    }
    println!(
        "rank {} of {}: all {STEPS} sums were right",
        comm.rank(),
        comm.size()
    );
    Ok(())
}

fn answer_pings(worker: usize, folder: &Path) -> Result {
    let listener = UnixListener::bind(folder.join(worker.to_string()))?;
    std::thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|mut asker| drop(asker.write_all(b"!")))
    });
    Ok(())
}

/// A dying process still accepts connections for a moment, so only an answer counts.
fn is_alive(worker: usize, folder: &Path) -> bool {
    let answer = UnixStream::connect(folder.join(worker.to_string())).and_then(|mut socket| {
        socket.set_read_timeout(Some(Duration::from_millis(500)))?;
        socket.read_exact(&mut [0])
    });
    answer.is_ok()
}
