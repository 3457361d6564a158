//! The addresses at which a rank reaches the others' parts of a window.

use std::sync::Arc;

use super::comm::Comm;
use super::inbox::{Expected, Inbox};
use super::network::{Message, Payload, Process};
use super::status::{Status, refuse};
use super::{Result, call, require};
use crate::boundary::{Handle, Handles, Ptr};
use crate::cuda::heap::Span;
use crate::cuda::mapping::View;
use crate::settings::{PeerStores, SETTINGS};

/// Where the peers' kernels reach a rank. It lasts as long as any mapping of the window does.
pub struct WindowInbox(pub Arc<Inbox>);

impl Drop for WindowInbox {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// One rank's part of a window, as this rank sees it.
pub struct PeerMemory {
    pub len: usize,
    /// `None` if it is another process's.
    pub local: Option<Span>,
    /// This rank's.
    pub own: Arc<WindowInbox>,
    own_rank: usize,
    pub rank: usize,
    process: Process,
    inbox: u64,
}

impl PeerMemory {
    pub fn send(&self, tag: u64, payload: Payload) {
        let message = Message {
            target: self.inbox,
            source: self.own_rank,
            tag,
            store_at: 0,
            payload,
        };
        self.own.0.send(self.process, message);
    }

    pub fn expect(&self, tag: u64) -> Expected {
        Expected {
            process: self.process,
            source: self.rank,
            tag,
        }
    }
}

/// For each rank, its part if it is on this host. NCCL maps them while the window is registered.
pub static WINDOWS: Handles<Vec<Option<View>>> = Handles::new("window");

/// Returns the window's handle. `ranks` has each one's address, length and inbox.
pub fn map_window(comm: &Comm, own: WindowInbox, ranks: &[Vec<u64>]) -> Handle {
    let (own, this) = (Arc::new(own), comm.members()[comm.rank()]);
    let views = (comm.members().iter().zip(ranks).enumerate()).map(|(rank, (member, words))| {
        let is_reached = member.host() == this.host()
            && (rank == comm.rank() || SETTINGS.peer_stores != PeerStores::Unsupported);
        let len = words[1] as usize;
        is_reached.then(|| {
            View::new(PeerMemory {
                len,
                local: (member.process == this.process)
                    .then(|| Span::new("a window", member.device(), words[0], len)),
                own: own.clone(),
                own_rank: comm.rank(),
                rank,
                process: member.process,
                inbox: words[2],
            })
        })
    });
    WINDOWS.add(Vec::from_iter(views))
}

fn address(view: Option<&View>, offset: usize) -> Result<u64> {
    let Some(view) = view else {
        return Ok(0);
    };
    require(offset < view.len, "the offset is outside the window")?;
    Ok(view.address + offset as u64)
}

pub extern "C" fn ncclGetPeerDevicePointer(
    window: Handle,
    offset: usize,
    peer: i32,
    out: Ptr<u64>,
) -> Status {
    call("ncclGetPeerDevicePointer", || {
        match WINDOWS.get(window).get(peer as usize) {
            Some(view) => address(view.as_ref(), offset).map(|address| out.set(address)),
            None => refuse(Status::INVALID_ARGUMENT, "no such peer"),
        }
    })
}

pub extern "C" fn ncclGetLsaDevicePointer(
    window: Handle,
    offset: usize,
    rank_on_host: i32,
    out: Ptr<u64>,
) -> Status {
    call("ncclGetLsaDevicePointer", || {
        match (WINDOWS.get(window).iter().flatten()).nth(rank_on_host as usize) {
            None => refuse(Status::INVALID_ARGUMENT, "no such rank on this host"),
            view => address(view, offset).map(|address| out.set(address)),
        }
    })
}

/// As on a machine without multicast.
pub extern "C" fn ncclGetLsaMultimemDevicePointer(
    window: Handle,
    _offset: usize,
    out: Ptr<u64>,
) -> Status {
    call("ncclGetLsaMultimemDevicePointer", || {
        WINDOWS.get(window);
        out.set(0);
        Ok(())
    })
}
