//! Going on after a rank has failed.

pub(crate) mod regroup;
