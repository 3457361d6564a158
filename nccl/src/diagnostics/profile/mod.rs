//! Timing launches on the GPU, for the timeline.

mod format;
mod launch;
mod recorder;
mod writer;

pub(crate) use recorder::Profile;
