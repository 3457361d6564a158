//! The child's side: a rank, running the cases that the parent names.

use std::any::Any;
use std::collections::BTreeMap;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::skip::{Skip, describe};
use crate::{Layout, Mode, Result, wire};

pub type Bodies = BTreeMap<String, Box<dyn Fn(&mut Rank) -> Result + Send + Sync>>;

/// One rank of a world, as a case sees it.
///
/// [`barrier`](Self::barrier), [`broadcast`](Self::broadcast) and [`all_gather`](Self::all_gather)
/// go through the parent and touch no GPU. They wait only for living ranks: not for one that has
/// exited, is stopped, or has already returned from the case.
pub struct Rank {
    rank: usize,
    layout: Layout,
    devices: usize,
    scratch: PathBuf,
    parent: UnixStream,
    cache: Vec<Rc<dyn Any>>,
}

impl Rank {
    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks the world has.
    pub fn size(&self) -> usize {
        self.layout.ranks
    }

    /// The ordinal of this rank's device. No context is current until the case binds one.
    pub fn device(&self) -> usize {
        self.rank % self.devices.max(1)
    }

    /// Whether the ranks are processes or threads.
    pub fn mode(&self) -> Mode {
        self.layout.mode
    }

    /// Whether this is the emulator, which has one more device than the world has ranks.
    pub fn is_emulated(&self) -> bool {
        nccl_emulator::is_installed()
    }

    /// Whether ranks outnumber GPUs. Threads must then keep whatever waits for the whole device
    /// (allocating, freeing, loading a kernel, the default stream) between barriers.
    pub fn shares_gpu(&self) -> bool {
        self.size() > self.devices
    }

    /// A folder that all ranks share, and that lasts as long as the world.
    pub fn scratch_dir(&self) -> &Path {
        &self.scratch
    }

    /// Waits for the other ranks.
    pub fn barrier(&self) {
        self.all_gather(Vec::new());
    }

    /// Returns rank 0's `bytes` on every rank.
    pub fn broadcast(&self, bytes: Vec<u8>) -> Vec<u8> {
        self.all_gather(if self.rank == 0 { bytes } else { Vec::new() })
            .swap_remove(0)
    }

    /// Returns every rank's `bytes`, in rank order. Those of a rank that is not living are empty.
    pub fn all_gather(&self, bytes: Vec<u8>) -> Vec<Vec<u8>> {
        self.tell(wire::SHARE, &bytes);
        let receive = |_| {
            wire::receive(&self.parent)
                .expect("the parent has hung up")
                .1
        };
        (0..self.size()).map(receive).collect()
    }

    /// Tells the parent how far this rank has got: see [`World::wait_for_note`](crate::World::wait_for_note).
    pub fn note(&self, text: &str) {
        self.tell(wire::NOTE, text.as_bytes());
    }

    /// Return this from a case, on every rank, to skip it.
    ///
    /// # Errors
    /// Always, like [`skip`](crate::skip()).
    pub fn skip<T>(&self, reason: impl Into<String>) -> Result<T> {
        crate::skip(reason)
    }

    /// This rank's one value of type `T`, which `make` makes the first time.
    ///
    /// Such values are dropped when the world ends, the newest first.
    ///
    /// # Errors
    /// Those of `make`.
    pub fn cached<T: 'static>(
        &mut self,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Rc<T>> {
        if let Some(value) = self
            .cache
            .iter()
            .find_map(|value| value.clone().downcast().ok())
        {
            return Ok(value);
        }
        let value = Rc::new(make(self)?);
        self.cache.push(value.clone());
        Ok(value)
    }

    fn tell(&self, kind: u8, bytes: &[u8]) {
        wire::send(&self.parent, kind, bytes).expect("the parent has hung up");
    }

    fn serve(mut self, bodies: &Bodies) {
        while let Ok((wire::RUN, name)) = wire::receive(&self.parent) {
            let name = String::from_utf8_lossy(&name);
            let result = catch_unwind(AssertUnwindSafe(|| match bodies.get(&*name) {
                Some(body) => body(&mut self),
                None => Err(format!("no case or script is called {name}").into()),
            }));
            let (kind, text) = match result {
                Ok(Ok(())) => (wire::PASSED, String::new()),
                Ok(Err(error)) => match error.downcast::<Skip>() {
                    Ok(skip) => (wire::SKIPPED, skip.0),
                    Err(error) => (wire::FAILED, describe(&*error)),
                },
                Err(panic) => (wire::FAILED, format!("panicked: {}", panic_text(&*panic))),
            };
            self.tell(kind, text.as_bytes());
        }
        while self.cache.pop().is_some() {}
    }
}

fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned
        .or(panic.downcast_ref().copied())
        .unwrap_or("with no message")
}

/// Runs this process's ranks until the parent ends the world.
pub fn serve_all(assignment: &str, bodies: &Bodies) -> Result {
    let [layout, devices, first, sockets @ ..] = &assignment.split(' ').collect::<Vec<_>>()[..]
    else {
        return Err("the parent's assignment is malformed".into());
    };
    let (layout, devices, first): (Layout, usize, usize) =
        (layout.parse()?, devices.parse()?, first.parse()?);
    let scratch = PathBuf::from(std::env::var(wire::SCRATCH_VARIABLE)?);
    nccl_emulator::install_if_no_gpu();
    std::thread::scope(|scope| {
        for (rank, socket) in (first..).zip(sockets) {
            let descriptor: RawFd = socket.parse()?;
            // SAFETY: the parent left this socket open for this rank alone.
            let inherited = unsafe { UnixStream::from_raw_fd(descriptor) };
            // The copy closes on exec, so a rank's own children cannot hide its death.
            let (parent, layout, scratch) =
                (inherited.try_clone()?, layout.clone(), scratch.clone());
            let serve = move || {
                Rank {
                    rank,
                    layout,
                    devices,
                    scratch,
                    parent,
                    cache: Vec::new(),
                }
                .serve(bodies)
            };
            std::thread::Builder::new()
                .name(format!("rank {rank}"))
                .stack_size(8 << 20)
                .spawn_scoped(scope, serve)?;
        }
        Ok(())
    })
}
