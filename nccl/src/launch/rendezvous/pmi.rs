//! Meeting through PMI, the channel of MPICH and of `srun --mpi=pmi2`.

use std::io;
use std::sync::Mutex;

use super::launcher_channel::{ANSWER_LIMIT, Channel, Session};
use super::meeting::{Meeting, Rendezvous};
use crate::launch::variables::Variables;
use crate::net::pmi::Client;
use crate::os::deadline::Deadline;
use crate::types::error::Result;
use crate::types::unique_id::UniqueId;

static SESSION: Mutex<Option<Session<Client>>> = Mutex::new(None);

/// Meets through the PMI socket of MPICH's `mpiexec` or of `srun --mpi=pmi2`.
///
/// All ranks of the job take part, as the ranks that the launcher made them. The socket has one
/// user, so a program that calls `MPI_Init` needs the feature `mpi` instead.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PmiRendezvous;

impl PmiRendezvous {
    /// Opens the process's session on `PMI_FD`, unless it is open already.
    ///
    /// From then on the launcher ends the whole job if this process exits with a failure.
    ///
    /// # Errors
    /// If the launcher offers no such socket, or does not answer.
    pub fn connect() -> Result<Self> {
        let variables = Variables::of_this_process();
        let number = |name| {
            variables
                .number(name)
                .map_err(io::Error::other)?
                .ok_or_else(|| io::Error::other(format!("{name} is not set")))
        };
        let deadline = Deadline::after(Some(ANSWER_LIMIT));
        let connect = || {
            Client::connect(
                number("PMI_FD")?,
                number("PMI_RANK")?,
                number("PMI_SIZE")?,
                deadline,
            )
        };
        Session::open(&SESSION, connect, finalize).map(|()| Self)
    }
}

impl Rendezvous for PmiRendezvous {
    fn share(&self, meeting: &Meeting, make_id: &dyn Fn() -> Result<UniqueId>) -> Result<UniqueId> {
        Session::share(&SESSION, meeting, make_id)
    }
}

impl Channel for Client {
    const NAME: &str = "the launcher's PMI socket";

    fn rank_and_size(&self) -> (usize, usize) {
        (self.rank, self.size)
    }

    fn exchange(
        &mut self,
        [id_key, settings_key]: [String; 2],
        id: Option<String>,
        meeting: &Meeting,
    ) -> io::Result<(String, Vec<Option<String>>)> {
        let key_of = |rank| format!("{settings_key}-{rank}");
        self.set_deadline(meeting.deadline);
        self.put_text(&key_of(self.rank), &meeting.settings)?;
        if let Some(id) = id {
            self.put(&id_key, &id)?;
        }
        self.barrier()?;
        let id = self.get(&id_key)?.unwrap_or_default();
        let settings = (0..self.size).map(|rank| self.get_text(&key_of(rank)));
        Ok((id, settings.collect::<io::Result<_>>()?))
    }
}

/// Without this Hydra kills the ranks that are still running, and reports success.
fn finalize() {
    if let Ok(mut session) = SESSION.try_lock()
        && let Some(session) = session.as_mut()
    {
        session
            .channel
            .set_deadline(Deadline::after(Some(ANSWER_LIMIT)));
        session.channel.finalize();
    }
}
