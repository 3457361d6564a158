//! Going on after a rank has failed.

mod deadline;
pub(crate) mod regroup;
