//! Launching the program's calls, groups and replays. `launch` has the stages, and each has a file.

mod acquire;
pub(crate) mod announce;
mod buffers;
pub(crate) mod check;
mod connect;
mod failure;
mod issue;
pub(crate) mod launch;
mod mark;
mod order;
mod rounds;
