//! A framework's own capture.

use super::feature::Graphs;
use crate::comm::Comm;
use crate::feature::Features;
use crate::state::target::StreamTarget;

impl Comm {
    /// A handle whose calls may be captured into the program's own CUDA graphs.
    ///
    /// Captured calls are neither compared with other ranks' nor watched when they replay, but a
    /// [`synchronize`](Self::synchronize) behind a replay keeps its deadline. CUDA invalidates a
    /// capture that waits for an earlier event, so cudarc's event tracking must be off.
    ///
    /// # Safety
    /// The communicator and every captured buffer outlive the graph. Each replay is ordered with
    /// those buffers' other uses, is made by all ranks alike, and is neither launched nor running
    /// once the communicator is dead, revoked or suspended. In a captured collective, all ranks' buffers
    /// come from the same kind of allocator, argument by argument.
    #[must_use = "this changes nothing: make the calls on the handle that it returns"]
    pub unsafe fn allow_capture(&self) -> Self {
        self.target.state.progress.note_capture();
        self.target.state.channel.note_capture();
        Features::join_launches::<Graphs>(&self.target.state);
        self.with_target(StreamTarget {
            may_capture: true,
            ..self.target.clone()
        })
    }
}
