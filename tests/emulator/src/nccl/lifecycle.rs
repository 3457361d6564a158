//! The calls that pause or end a communicator.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::comm::{COMMS, Claim, Comm, OWN_BYTES};
use super::exit::Teardown;
use super::inbox::tag;
use super::network::Payload;
use super::status::{Status, refuse};
use super::{Result, call, group, grouped_call, require};
use crate::boundary::{Handle, Ptr, lock, violation};
use crate::faults;
use crate::settings::SETTINGS;

fn wait_for_graphs(comm: &Comm) {
    comm.wait_until(|state| state.captured == 0);
}

/// Ends the kernels issued so far, and leaves the communicator able to talk to its peers.
pub fn cancel_kernels(comm: &Comm) {
    comm.inbox.set_interrupted(true);
    comm.wait_for_kernels();
    comm.inbox.set_interrupted(false);
}

/// Ranks that have ended, of the communicators that still have others in this process.
static ENDED: Mutex<BTreeMap<u64, Vec<Arc<Comm>>>> = Mutex::new(BTreeMap::new());

/// Counts `comm` as ended. The last rank in this process gets all of them, to clean up.
fn take_if_last(comm: &Arc<Comm>) -> Vec<Arc<Comm>> {
    let Some((name, count)) = comm.local_ranks() else {
        return vec![comm.clone()];
    };
    let mut ended = lock(&ENDED);
    let ranks = ended.entry(name).or_default();
    ranks.push(comm.clone());
    if ranks.len() < count {
        return Vec::new();
    }
    ended.remove(&name).unwrap()
}

/// The ranks of this host that are in other processes, which are connected to this rank's proxy.
fn neighbours(comm: &Comm) -> Vec<usize> {
    if comm.local_ranks().is_none() {
        return Vec::new();
    }
    let (members, own) = (comm.members(), &comm.members()[comm.rank()]);
    let is_neighbour =
        |&rank: &usize| members[rank].host() == own.host() && members[rank].process != own.process;
    Vec::from_iter((0..comm.size()).filter(is_neighbour))
}

fn stop_proxy(comm: &Comm) {
    for rank in neighbours(comm) {
        comm.send(rank, tag("disconnect", &[]), Payload::default());
    }
}

/// A proxy stays until its neighbours have stopped theirs, or have died.
fn join_proxy(comm: &Comm) {
    for rank in neighbours(comm) {
        let _ = (comm.inbox).receive(&[comm.expect(rank, tag("disconnect", &[]))]);
    }
}

#[derive(Clone, Copy)]
enum Ending {
    Abort,
    Destroy,
}

/// Invalidates the handle now, and frees the communicator when the group ends.
fn end(handle: Handle, comm: Claim, ending: Ending) {
    let teardown = Teardown::begin(match ending {
        Ending::Abort => "ncclCommAbort",
        Ending::Destroy => "ncclCommDestroy",
    });
    COMMS.remove(handle);
    group::make_blocking();
    group::defer(comm, move |comm| {
        comm.join_worker();
        wait_for_graphs(comm);
        if let Ending::Destroy = ending {
            comm.wait_for_kernels();
        }
        stop_proxy(comm);
        let ranks = take_if_last(comm);
        for rank in &ranks {
            let state = rank.state();
            // A few end in the time that the abort takes anyway.
            if faults::ABORT_FREES_EARLY.is_present()
                && state.tickets - state.kernels_finished > 100
            {
                violation!("ncclCommAbort frees what its communicator's queued kernels use");
            }
            drop(state);
            rank.wait_for_kernels();
        }
        match ending {
            Ending::Abort => std::thread::sleep(SETTINGS.abort_time),
            Ending::Destroy if !ranks.is_empty() => join_proxy(comm),
            Ending::Destroy => {}
        }
        comm.state().registrations.clear();
        comm.release();
        drop(teardown);
        Ok(())
    });
}

/// Like `grouped_call`, for the calls that accept a null communicator.
fn unless_null(function: &str, comm: Handle, body: impl FnOnce() -> Result) -> Status {
    grouped_call(function, || if comm == 0 { Ok(()) } else { body() })
}

pub extern "C" fn ncclCommFinalize(comm: Handle) -> Status {
    unless_null("ncclCommFinalize", comm, || {
        let comm = Claim::ready(comm)?;
        mark_once(&comm, |state| &mut state.finalized)?;
        group::defer(comm, |comm| {
            wait_for_graphs(comm);
            comm.wait_for_kernels();
            stop_proxy(comm);
            Ok(())
        });
        Ok(())
    })
}

pub extern "C" fn ncclCommRevoke(comm: Handle, flags: i32) -> Status {
    unless_null("ncclCommRevoke", comm, || {
        let comm = Claim::any(comm)?;
        require(flags == 0, "unknown revoke flags")?;
        if !comm.state().lost_peer {
            comm.check_ready()?;
        }
        mark_once(&comm, |state| &mut state.revoked)?;
        group::defer(comm, |comm| {
            cancel_kernels(comm);
            stop_proxy(comm);
            Ok(())
        });
        Ok(())
    })
}

fn mark_once(comm: &Comm, flag: impl FnOnce(&mut super::comm::State) -> &mut bool) -> Result {
    let mut state = comm.state();
    require(
        !state.finalized && !state.revoked,
        "the communicator is already finalized or revoked",
    )?;
    *flag(&mut state) = true;
    Ok(())
}

pub extern "C" fn ncclCommDestroy(handle: Handle) -> Status {
    unless_null("ncclCommDestroy", handle, || {
        let comm = Claim::ready(handle).inspect_err(|_| {
            if faults::DESTROY_LEAVES_GROUP.is_present() {
                group::start();
            }
        })?;
        let left = comm.state().registrations.len();
        if left > 0 {
            violation!("a communicator was destroyed with {left} registrations left");
        }
        end(handle, comm, Ending::Destroy);
        Ok(())
    })
}

pub extern "C" fn ncclCommAbort(handle: Handle) -> Status {
    unless_null("ncclCommAbort", handle, || {
        let comm = Claim::any(handle)?;
        let child = comm.state().failed_child.take();
        if faults::FAILED_CHILD_STAYS_LINKED.is_present()
            && child.is_some_and(|it| it.state().released)
        {
            violation!("ncclCommAbort writes to a failed child that has been freed");
        }
        comm.complete_job();
        comm.inbox.set_interrupted(true);
        let parent = comm.state().parent.clone();
        if let Some(parent) = parent {
            parent.inbox.set_interrupted(true);
            comm.join_worker();
            parent.inbox.set_interrupted(false);
        }
        end(handle, comm, Ending::Abort);
        Ok(())
    })
}

fn set_suspended(comm: Handle, suspended: bool) -> Result {
    let comm = Claim::ready(comm)?;
    if comm.state().suspended == suspended {
        return refuse(Status::INVALID_USAGE, "suspend and resume must alternate");
    }
    group::defer(comm, move |comm| {
        comm.wait_for_kernels();
        comm.all_gather(if suspended { "suspend" } else { "resume" }, &[])?;
        comm.state().suspended = suspended;
        Ok(())
    });
    Ok(())
}

pub extern "C" fn ncclCommSuspend(comm: Handle, flags: i32) -> Status {
    grouped_call("ncclCommSuspend", || {
        if flags & 1 == 0 {
            Ok(())
        } else {
            set_suspended(comm, true)
        }
    })
}

pub extern "C" fn ncclCommResume(comm: Handle) -> Status {
    grouped_call("ncclCommResume", || set_suspended(comm, false))
}

pub extern "C" fn ncclCommMemStats(comm: Handle, statistic: u32, out: Ptr<u64>) -> Status {
    call("ncclCommMemStats", || {
        let (suspended, total) = (Claim::ready(comm)?.state().suspended, OWN_BYTES as u64);
        // Suspendable bytes, whether they are suspended, persistent bytes, and all bytes.
        let values = [total / 4 * 3, suspended.into(), total / 4, total];
        require(statistic < 4, "unknown statistic").map(|()| out.set(values[statistic as usize]))
    })
}
