//! Meeting through PMI, the channel of MPICH and of `srun --mpi=pmi2`.

use std::io;
use std::sync::Mutex;

use super::launcher_channel::{ANSWER_LIMIT, Channel, Exchange, Heard, Session};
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
            let descriptor = number("PMI_FD")?;
            let rank_and_size = (number("PMI_RANK")?, number("PMI_SIZE")?);
            Ok((Client::connect(descriptor, deadline)?, rank_and_size))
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

    fn run(&mut self, exchange: Exchange) -> io::Result<Heard> {
        self.set_deadline(exchange.meeting.deadline);
        exchange.through(self)
    }

    fn broadcast(&mut self, key: &str, id: Option<&str>) -> io::Result<String> {
        id.map_or(Ok(()), |id| self.put(key, id))?;
        self.barrier()?;
        Ok(self.get(key)?.unwrap_or_default())
    }

    fn store(&mut self, key: &str, name: &str, rank: usize, text: &str) -> io::Result<()> {
        self.put_text(&format!("{key}-{name}-{rank}"), text)
    }

    fn load(&mut self, key: &str, name: &str, rank: usize) -> io::Result<Option<String>> {
        self.get_text(&format!("{key}-{name}-{rank}"))
    }

    fn wait_for_all(&mut self) -> io::Result<()> {
        self.barrier()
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
