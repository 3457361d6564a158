//! Time, threads and the end of the process. Nothing here knows of GPUs.

pub(crate) mod backoff;
pub(crate) mod clock;
pub(crate) mod deadline;
pub(crate) mod environment;
pub(crate) mod exit;
pub(crate) mod folder;
pub(crate) mod fork;
pub(crate) mod helper;
pub(crate) mod host;
pub(crate) mod mutex;
pub(crate) mod shared_file;
pub(crate) mod signals;
pub(crate) mod start;
pub(crate) mod variable;
