//! What the ranks' channel costs a large job. The hosts are processes on loopback, and the GPUs are
//! emulated, so the calls are empty ones, which are compared but never reach NCCL.
//!
//! `cargo bench --bench many_hosts -- [HOSTS]`

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, ReduceOp, UniqueId};
use nccl_harness::processor_time;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const RANKS_OF_A_HOST: usize = 8;
const WAITS: usize = 20;
const IDLE: Duration = Duration::from_secs(5);
/// Set in a host's process, to its number, the number of hosts, and the id.
const HOST_VARIABLE: &str = "NCCL_BENCH_HOST";

/// The most that the library has logged for a wait.
static TRIPS: AtomicU32 = AtomicU32::new(0);

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let text = record.args().to_string();
        if let Some(Ok(trips)) = text
            .strip_prefix("round trips between hosts: ")
            .map(str::parse)
        {
            TRIPS.fetch_max(trips, Ordering::Relaxed);
        }
    }

    fn flush(&self) {}
}

/// Gives the parent a figure, and waits until all hosts have.
fn report(figure: f64) -> Result {
    println!("{figure}");
    Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?)
}

fn call_and_wait(comm: &Comm) -> Result {
    let mut buffer = comm.stream().alloc_zeros::<f32>(1)?;
    for _ in 0..WAITS {
        comm.all_reduce_in_place(&mut buffer.slice_mut(..0), ReduceOp::Sum)?;
        comm.synchronize()?;
    }
    Ok(())
}

fn host(number: usize, hosts: usize, id: &UniqueId) -> Result {
    log::set_logger(&Logger).map_err(|error| error.to_string())?;
    log::set_max_level(log::LevelFilter::Trace);
    let streams = (0..RANKS_OF_A_HOST).map(|device| CudaContext::new(device)?.new_stream());
    let streams = streams.collect::<std::result::Result<Vec<_>, _>>()?;
    let (first, size) = (number * RANKS_OF_A_HOST, hosts * RANKS_OF_A_HOST);
    let comms = Comm::builder().init_many(&streams, id, first, size)?;
    let all_wait = || {
        std::thread::scope(|scope| {
            let threads =
                Vec::from_iter(comms.iter().map(|comm| scope.spawn(|| call_and_wait(comm))));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("it does not panic"))
        })
    };
    all_wait()?;
    report(f64::from(u8::from(comms.iter().all(Comm::confirms_waits))))?;
    let start = Instant::now();
    all_wait()?;
    report(start.elapsed().as_secs_f64() / WAITS as f64)?;
    report(TRIPS.load(Ordering::Relaxed).into())?;
    let (start, used) = (Instant::now(), processor_time());
    std::thread::sleep(IDLE);
    report((processor_time() - used).div_duration_f64(start.elapsed()) / RANKS_OF_A_HOST as f64)?;
    std::process::exit(0)
}

fn main() -> Result {
    nccl_emulator::install(RANKS_OF_A_HOST as u8)?;
    if let Ok(own) = std::env::var(HOST_VARIABLE) {
        let [number, hosts, id] = Vec::from_iter(own.split(' '))[..] else {
            return Err(format!("{HOST_VARIABLE} is for this program to set").into());
        };
        return host(number.parse()?, hosts.parse()?, &id.parse()?);
    }
    let hosts = std::env::args()
        .skip(1)
        .find(|argument| argument != "--bench");
    let hosts = hosts.map_or(Some(128), |text| {
        text.parse().ok().filter(|it| (1..=1024).contains(it))
    });
    let (hosts, id): (usize, _) = (
        hosts.ok_or("give a number of hosts from 1 to 1024")?,
        UniqueId::new()?,
    );
    let start = |number| {
        let mut child = Command::new(std::env::current_exe()?)
            .env(HOST_VARIABLE, format!("{number} {hosts} {id}"))
            .env("NCCL_HOSTID", format!("host-{number}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        Result::Ok((child, lines))
    };
    let mut children = (0..hosts).map(start).collect::<Result<Vec<_>>>()?;
    let mut figures = || {
        let mut all = Vec::new();
        for (_, lines) in &mut children {
            all.push(lines.next().ok_or("a host has failed")??.parse::<f64>()?);
        }
        for (child, _) in &mut children {
            writeln!(child.stdin.as_ref().expect("it is piped"))?;
        }
        all.sort_by(f64::total_cmp);
        Result::Ok((all[0], all[hosts / 2], all[hosts - 1]))
    };
    if figures()?.0 == 0.0 {
        return Err("a rank's waits are not confirmed".into());
    }
    let ((_, wait, _), (.., trips), (_, idle, busiest)) = (figures()?, figures()?, figures()?);
    let cores = std::thread::available_parallelism()?;
    println!(
        "{} emulated ranks as {hosts} hosts on loopback, on {cores} cores",
        hosts * RANKS_OF_A_HOST
    );
    println!(
        "round trips between hosts in a wait: at most {trips} (log2 of the hosts: {:.1})",
        (hosts as f64).log2()
    );
    println!("one wait of all ranks: {:.2} ms", wait * 1e3);
    println!(
        "idle, of a core for each rank: {:.3}% on the median host, {:.3}% on the busiest",
        idle * 100.0,
        busiest * 100.0
    );
    for (mut child, _) in children {
        child.wait()?;
    }
    Ok(())
}
