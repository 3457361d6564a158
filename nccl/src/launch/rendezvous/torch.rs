//! Meeting in the store that torchrun's agent serves.

use std::fmt;
use std::io;
use std::time::Duration;

use super::attendance::Participant;
use super::kv_store;
use super::meeting::{Meeting, Rendezvous};
use crate::net::os::retry;
use crate::net::socket::Address;
use crate::net::torch::Store;
use crate::types::error::Result;
use crate::types::launch_error::LaunchError;
use crate::types::unique_id::UniqueId;

/// How long the store stays in use after the deadline, to tell each rank who was missing.
const REPORTING_TIME: Duration = Duration::from_secs(2);

/// Meets in a running `TCPStore` of PyTorch 2.2 or later, such as the one that torchrun's agent
/// keeps at `MASTER_ADDR` and `MASTER_PORT`.
///
/// Keys from before a restart are never taken. The store lets in anyone who can reach its port.
#[derive(Clone, Debug)]
pub struct TorchRendezvous {
    pub(super) address: Address,
    job: String,
}

impl TorchRendezvous {
    /// Takes the store's address as `host:port`.
    ///
    /// # Errors
    /// If `address` has another form.
    pub fn new(address: &str) -> Result<Self> {
        Address::parse(address).map(Self::at)
    }

    pub(crate) fn at(address: Address) -> Self {
        Self {
            address,
            job: String::new(),
        }
    }

    /// Names the job. Ranks that give another name are never seen.
    #[must_use]
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.job = name.into();
        self
    }

    fn connect(&self, meeting: &Meeting) -> io::Result<Store> {
        let mut socket = retry(meeting.deadline, || self.address.connect(meeting.deadline))?;
        socket.deadline = meeting.deadline.extended(REPORTING_TIME);
        Store::open(socket)
    }
}

impl Rendezvous for TorchRendezvous {
    fn share(&self, meeting: &Meeting, make_id: &dyn Fn() -> Result<UniqueId>) -> Result<UniqueId> {
        let mut store = self
            .connect(meeting)
            .map_err(|error| LaunchError::channel(self, error))?;
        kv_store::meet(
            &mut store,
            self,
            &self.job,
            &Participant::new(meeting, make_id),
        )
    }
}

impl fmt::Display for TorchRendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PyTorch's store on {}", self.address)
    }
}
