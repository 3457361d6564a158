//! Meeting under torchrun, which says that its agent serves a store at `MASTER_PORT`.
//!
//! It still says so after a script has changed the port, and to ranks that one of its own starts.
//! The agent listens before it starts any rank, so a refusal shows that no store will come. The
//! ranks then meet over TCP at that address.

use std::io::ErrorKind;

use super::meeting::{Meeting, Rendezvous};
use super::tcp::TcpRendezvous;
use super::tcp_server::MAGIC;
use super::torch::TorchRendezvous;
use crate::net::os::retry;
use crate::net::torch::first_answer;
use crate::types::error::Result;
use crate::types::launch_error::LaunchError;
use crate::types::unique_id::UniqueId;

pub(crate) struct AgentStoreOrTcp {
    pub store: TorchRendezvous,
    pub tcp: TcpRendezvous,
}

impl Rendezvous for AgentStoreOrTcp {
    fn share(&self, meeting: &Meeting, make_id: &dyn Fn() -> Result<UniqueId>) -> Result<UniqueId> {
        let address = &self.store.address;
        let probe = || match address.connect(meeting.deadline).and_then(first_answer) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(false),
            // Rank 0 may have found the port free already, and be the one that answers.
            answer => Ok(answer? != *MAGIC),
        };
        let has_store = retry(meeting.deadline, probe);
        if has_store.map_err(|error| LaunchError::channel(&self.store, error))? {
            return self.store.share(meeting, make_id);
        }
        log::debug!("torchrun has no store on {address}");
        self.tcp.share(meeting, make_id)
    }
}
