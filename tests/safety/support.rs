//! What the programs share: a process each, held streams, and other threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream};
use nccl_harness::{Result, Suite, World, why};

/// How many GPUs the emulator has for a world of one rank.
pub const DEVICES: usize = 2;

/// Longer than a drop waits for an abort.
pub const PAST_AN_ABORT: Duration = Duration::from_millis(2500);

/// Adds a test that runs in a process of its own, so that a late report is still its own.
pub fn add(
    suite: &mut Suite,
    name: impl Into<String>,
    program: impl Fn() -> Result + Send + Sync + 'static,
) {
    let (name, timeout) = (name.into(), Duration::from_secs(60));
    suite.script(&name, move |_| program());
    let test = suite.fault(name.clone(), move |layout| {
        let mut world = World::start(layout)?;
        world.run_case(&name, timeout)?;
        world.finish(timeout)
    });
    test.on("p1").emulator_only(why::EMULATOR_JUDGES);
}

/// Releases a stream when dropped.
pub struct Hold(#[expect(dead_code, reason = "dropping it ends the timer")] Sender<()>);

/// Keeps `stream` from running, but for no longer than `limit`, since the library may wait for it.
pub fn hold(stream: &CudaStream, limit: Duration) -> Result<Hold> {
    stream.context().bind_to_thread()?;
    let (held, (sender, receiver)) = (nccl_emulator::hold(stream.cu_stream()), channel());
    std::thread::spawn(move || {
        let _ = receiver.recv_timeout(limit);
        drop(held);
    });
    Ok(Hold(sender))
}

/// Which context a new thread has current.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Current {
    SameGpu,
    OtherGpu,
    None,
}

impl Current {
    /// Runs `body` on a new thread, and waits for it. `device` is the GPU that `body` concerns.
    pub fn run<T: Send>(self, device: usize, body: impl FnOnce() -> T + Send) -> T {
        let current = match self {
            Self::SameGpu => Some(device),
            Self::OtherGpu => Some((device + 1) % DEVICES),
            Self::None => None,
        };
        let run = || {
            let _context = current.map(|device| CudaContext::new(device).expect("it has this GPU"));
            body()
        };
        let outcome = std::thread::scope(|scope| scope.spawn(run).join());
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

/// Drops `value` while the thread unwinds.
pub fn drop_in_a_panic<T>(value: T) {
    let _ = catch_unwind(AssertUnwindSafe(move || {
        let _dropped = value;
        resume_unwind(Box::new("on purpose"))
    }));
}
