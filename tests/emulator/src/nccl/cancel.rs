//! Cancelled kernels: where their garbage goes, and the cancel that NCCL makes by itself.
//!
//! Such a kernel stops waiting but still advances its steps, so its neighbours finish on whatever
//! is in their buffers. The cancel stops only its own rank's proxy. A healthy neighbour's proxy
//! sends the garbage on to other hosts. Any rank may be a neighbour, so we assume that all are.

use super::comm::Comm;
use super::inbox::GARBAGE;
use super::status::{Status, refuse};
use super::{Result, hardware, to_bytes};

/// Whether this rank's kernels store into `peer`'s memory with no proxy between them.
pub fn reaches(comm: &Comm, peer: usize) -> bool {
    let host = |rank: usize| comm.members()[rank].host();
    host(peer) == host(comm.rank()) || hardware::has_multi_node_nvlink()
}

/// Lets the peers finish the collective that has `tag` without the pieces that they still lack.
pub fn pass_on_garbage(comm: &Comm, tag: u64) {
    let has_proxy = !comm.inbox.is_interrupted();
    for peer in (0..comm.size()).filter(|&peer| peer != comm.rank()) {
        if has_proxy || reaches(comm, peer) {
            comm.send(peer, GARBAGE, to_bytes(&[tag]).into());
        }
    }
}

/// When one of a launch's connections fails, NCCL sets the abort flag to end the others, and
/// never clears it.
pub fn fail_if_planned(comm: &Comm) -> Result {
    let Some(delay) = comm.state().failing_connection.take() else {
        return Ok(());
    };
    comm.inbox.set_interrupted(true);
    std::thread::sleep(delay);
    refuse(Status::SYSTEM_ERROR, "a test made a connection fail")
}
