//! Buffers that several graphs own together.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard};

use super::buffers::{BufferStreams, GraphBuffers, ListBuffers, Listed};
use crate::os::mutex::try_lock;
use crate::types::error::{Error, Origin, Result};

/// Buffers for several [`Graph`](crate::Graph)s, such as the weights and the cache under a graph for each
/// batch size. A clone is another owner of the same buffers.
///
/// One user at a time has them: a guard from [`lock`](Self::lock), or a replay while it is being launched.
/// Another gets an error, and does not wait. On the GPU, cudarc's events order their work.
///
/// ```
/// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
/// let shared = SharedBuffers::new(comm.stream().clone_htod(&[1; 4])?);
/// let mut graphs = [1, 4].map(|len| (len, Graph::new(&comm, shared.clone())));
/// for (len, graph) in &mut graphs {
///     graph.record(|recorder, shared| {
///         let mut guard = shared.lock()?;
///         recorder.all_reduce_in_place(&mut guard.views_mut().slice_mut(..*len), ReduceOp::Sum)
///     })?;
///     graph.replay()?;
/// }
/// comm.synchronize()?;
/// assert_eq!(comm.stream().clone_dtoh(&*shared.lock()?)?, [4, 2, 2, 2]);
/// # comm.synchronize() }).unwrap();
/// ```
pub struct SharedBuffers<B>(Arc<Mutex<Owned<B>>>);

struct Owned<B> {
    _streams: BufferStreams,
    buffers: B,
}

/// Lends [`SharedBuffers`], to read or as views to write.
pub struct SharedBuffersGuard<'a, B>(MutexGuard<'a, Owned<B>>);

pub(super) fn in_use(origin: Origin) -> Error {
    origin.invalid(
        "shared buffers are in use. Drop their guard first, use them on one thread at a time, and give \
         them to each graph only once",
    )
}

impl<B: GraphBuffers> SharedBuffers<B> {
    /// Takes the buffers. They are freed with their last owner.
    pub fn new(mut buffers: B) -> Self {
        let _streams = BufferStreams::of(&mut buffers);
        Self(Arc::new(Mutex::new(Owned { _streams, buffers })))
    }

    /// Lends the buffers until the guard is dropped.
    ///
    /// # Errors
    /// If they are in use.
    pub fn lock(&self) -> Result<SharedBuffersGuard<'_, B>> {
        try_lock(&self.0)
            .map(SharedBuffersGuard)
            .ok_or_else(|| in_use(Origin::new("lock")))
    }
}

impl<B> Clone for SharedBuffers<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: GraphBuffers> GraphBuffers for SharedBuffers<B> {
    type ViewsMut<'a> = &'a Self;

    fn views_mut(&mut self) -> &Self {
        self
    }
}

impl<B: GraphBuffers> ListBuffers for SharedBuffers<B> {
    fn list<'a>(&'a mut self, listed: &mut Listed<'a>) {
        let Some(mut guard) = try_lock(&self.0) else {
            return listed.is_incomplete = true;
        };
        let buffers = &raw mut guard.buffers;
        listed.locks.push(Box::new(guard));
        // SAFETY: the buffers lie in the mutex, which `listed` keeps locked for longer than its outputs.
        unsafe { &mut *buffers }.list(listed);
    }
}

impl<B: GraphBuffers> SharedBuffersGuard<'_, B> {
    /// A view of each buffer, to write.
    pub fn views_mut(&mut self) -> B::ViewsMut<'_> {
        self.0.buffers.views_mut()
    }
}

impl<B> Deref for SharedBuffersGuard<'_, B> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.0.buffers
    }
}

impl<B> fmt::Debug for SharedBuffers<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffers").finish_non_exhaustive()
    }
}

impl<B: fmt::Debug> fmt::Debug for SharedBuffersGuard<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.buffers.fmt(f)
    }
}
