//! Making, using and ending communicators leaves nothing behind.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use nccl::{Comm, ReduceOp, Watchdog};
use nccl_harness::{Layout, Mode, Result, Suite, World, why};

use crate::member::{self, Member, cancels_slowly, pause};
use crate::series::{GPU, Placement, hang_limit, run_script, wait_until_alone};

const CYCLES: usize = 50;

/// What NCCL and CUDA may keep, well under what a leak in every fifth cycle would add.
const SLACK: Usage = Usage {
    threads: 2,
    descriptors: 4,
    gpu_kib: 8 << 10,
};

static BASELINE: Mutex<Option<Usage>> = Mutex::new(None);

#[derive(Clone, Copy, Debug)]
struct Usage {
    threads: usize,
    descriptors: usize,
    /// Of all processes.
    gpu_kib: usize,
}

impl Usage {
    fn now(member: &Member) -> Result<Self> {
        member.stream.synchronize()?;
        let (free, total) = member.stream.context().mem_get_info()?;
        Ok(Self {
            threads: std::fs::read_dir("/proc/self/task")?.count(),
            descriptors: std::fs::read_dir("/proc/self/fd")?.count(),
            gpu_kib: (total - free) >> 10,
        })
    }

    fn is_flat_since(self, before: Self) -> bool {
        let slack_kib = if nccl_emulator::is_installed() {
            0
        } else {
            SLACK.gpu_kib
        };
        self.threads <= before.threads + SLACK.threads
            && self.descriptors <= before.descriptors + SLACK.descriptors
            && self.gpu_kib <= before.gpu_kib + slack_kib
    }
}

pub fn register(suite: &mut Suite) {
    suite.script("cycles/warm_up", member::warm_up);
    for (name, scenario) in [
        ("cycles/before", before as fn(&mut Member) -> Result),
        ("cycles/run", |member| run(member, CYCLES)),
        ("cycles/after", after),
    ] {
        suite.script(name, move |rank| member::run_scenario(rank, name, scenario));
    }
    suite.fault("cycles", drive).on("p2");
    suite
        .fault("cycles", drive)
        .on("t2")
        .emulator_only(why::SLOW);
}

/// CUDA tells only the whole GPU's memory use, so no other world may run while that is read.
fn drive(layout: Layout) -> Result {
    let placement = match layout.mode {
        Mode::Processes => Placement::Hosts,
        Mode::Threads => Placement::Threads,
    };
    let alone = (nccl_harness::gpu_count() > 0).then(|| GPU.write());
    let mut world = World::start(placement.layout(layout.ranks))?;
    world.run_case("cycles/warm_up", Duration::from_secs(120))?;
    run_script(&mut world, "cycles/before", hang_limit())?;
    let is_real = alone.is_some();
    drop(alone);
    let beside_others = GPU.read();
    run_script(&mut world, "cycles/run", 5 * hang_limit())?;
    drop(beside_others);
    let _alone = is_real.then(wait_until_alone);
    run_script(&mut world, "cycles/after", hang_limit())?;
    world.finish(hang_limit())
}

fn run(member: &mut Member, cycles: usize) -> Result {
    for cycle in 0..cycles {
        let comm = member.join_unconnected(Comm::builder())?;
        member.step(&comm)?;
        member.barrier();
        match cycle % 5 {
            0 => comm.abort_handle().abort(),
            1 => comm.close()?,
            _ => drop(comm),
        }
    }
    Ok(())
}

fn before(member: &mut Member) -> Result {
    run(member, 2)?;
    pause(200);
    member.stream.synchronize()?;
    member.barrier();
    *BASELINE.lock().unwrap() = Some(Usage::now(member)?);
    Ok(())
}

fn after(member: &mut Member) -> Result {
    member.barrier();
    let (before, start) = (
        BASELINE.lock().unwrap().ok_or("no baseline")?,
        Instant::now(),
    );
    // The driver takes a moment to reclaim the memory of other tests' processes.
    while !Usage::now(member)?.is_flat_since(before) && start.elapsed() < Duration::from_secs(5) {
        pause(100);
    }
    let after = Usage::now(member)?;
    member.measured(format!("{before:?}, and after {CYCLES} cycles {after:?}"));
    assert!(after.is_flat_since(before));
    Ok(())
}

/// In each round all ranks but the last launch a collective on host values, which then times out or
/// is aborted. A leak would add at least 1 MiB for each of them.
pub fn failed_host_collectives_keep_no_memory(member: &mut Member) -> Result {
    let rounds = if member.world.is_emulated() { 24 } else { 6 };
    let mut baseline = None;
    for round in 0..=rounds {
        let comm = member.join_unconnected(Comm::builder().watchdog(Watchdog::Off))?;
        comm.all_reduce_scalar(1, ReduceOp::Sum)?;
        member.barrier();
        if !member.is_last() {
            let handle = comm.abort_handle();
            if round % 2 == 0 {
                comm.set_timeout(Duration::from_millis(50));
            } else {
                std::thread::spawn(move || {
                    pause(50);
                    handle.abort();
                });
            }
            assert!(comm.all_reduce_scalar(1, ReduceOp::Sum).is_err());
        }
        member.barrier();
        drop(comm);
        member.barrier();
        // The memory is reused only once the aborts have finished in the background.
        if cancels_slowly() {
            member.stream.context().synchronize()?;
            pause(1000);
        }
        pause(100);
        if round == 0 {
            baseline = Some(member.between_barriers(|| Usage::now(member))?.gpu_kib);
        }
    }
    let used = member.between_barriers(|| Usage::now(member))?.gpu_kib;
    let growth = used.saturating_sub(baseline.ok_or("no baseline")?);
    member.measured(format!("uses {growth} KiB more after {rounds} failures"));
    assert!(growth <= SLACK.gpu_kib, "{growth} KiB have leaked");
    Ok(())
}
