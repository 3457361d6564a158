//! Meeting through PMIx, the channel of Open MPI and of `srun --mpi=pmix`.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::launcher_channel::{ANSWER_LIMIT, Channel, Exchange, Heard, Session};
use super::meeting::{GRACE, Meeting, Rendezvous};
use crate::launch::claim::Claim;
use crate::launch::variables::Variables;
use crate::net::os::with_deadline;
use crate::net::pmix::{Client, OVERRIDE};
use crate::os::deadline::Deadline;
use crate::os::variable::expand_home;
use crate::types::error::Result;
use crate::types::launch_error::{LaunchError, MissingRanks};
use crate::types::unique_id::UniqueId;

static SESSION: Mutex<Option<Session<Arc<Client>>>> = Mutex::new(None);

/// Meets through the PMIx server of Open MPI's `mpirun` or of `srun --mpi=pmix`.
///
/// All ranks of the job take part, as the ranks that the launcher made them. `libpmix` is loaded
/// at run time: the file that `NCCL_RS_PMIX_LIBRARY` names, else one that the process already
/// has, else the launcher's own, else the system's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PmixRendezvous;

impl PmixRendezvous {
    /// Opens the process's session, unless it is open already.
    ///
    /// # Errors
    /// If no library is found, the launcher has no server, or an ancestor of this process has
    /// the session of its rank.
    pub fn connect() -> Result<Self> {
        let variables = Variables::of_this_process();
        if !variables.has("PMIX_NAMESPACE") {
            let reason = "PMIX_NAMESPACE is not set, so the launcher has none";
            return Err(LaunchError::channel(Arc::<Client>::NAME, reason).into());
        }
        // The server would take a child for the rank itself, and confuse their fences.
        Claim::of(["PMIX_NAMESPACE", "PMIX_RANK"].map(|name| variables.get(name))).take()?;
        let connect = move || {
            let library = variables
                .get(OVERRIDE)
                .map(|path| expand_home(path.as_ref()));
            let client = Client::connect(library.as_deref().and_then(Path::to_str))?;
            let rank_and_size = (client.rank(), client.size);
            Ok((Arc::new(client), rank_and_size))
        };
        let connect = || with_deadline(Deadline::after(Some(ANSWER_LIMIT)), connect);
        Session::open(&SESSION, connect, finalize).map(|()| Self)
    }
}

impl Rendezvous for PmixRendezvous {
    fn share(&self, meeting: &Meeting, make_id: &dyn Fn() -> Result<UniqueId>) -> Result<UniqueId> {
        Session::share(&SESSION, meeting, make_id)
    }
}

impl Channel for Arc<Client> {
    const NAME: &str = "the launcher's PMIx server";

    fn run(&mut self, exchange: Exchange) -> io::Result<Heard> {
        let (mut client, deadline) = (self.clone(), exchange.meeting.deadline);
        with_deadline(deadline, move || exchange.through(&mut client))
    }

    fn broadcast(&mut self, key: &str, id: Option<&str>) -> io::Result<String> {
        // Every rank publishes something here, so that a timeout can tell who came.
        self.publish(key, id.unwrap_or("here"))?;
        self.fence()?;
        self.text(0, key, false)
    }

    fn store(&mut self, key: &str, name: &str, _rank: usize, text: &str) -> io::Result<()> {
        self.publish(&format!("{key}-{name}"), text)
    }

    fn load(&mut self, key: &str, name: &str, rank: usize) -> io::Result<Option<String>> {
        // This key exists, and brings the rank's others to this host. One that is absent then
        // need not be waited for.
        self.text(rank, key, false)?;
        Ok(self.text(rank, &format!("{key}-{name}"), true).ok())
    }

    fn wait_for_all(&mut self) -> io::Result<()> {
        self.fence()
    }

    /// Before a fence ends, the server knows only what the ranks of its own host have posted.
    fn missing(&self, key: String) -> MissingRanks {
        if self.local_size != self.size {
            return MissingRanks::default();
        }
        let client = self.clone();
        let absent = with_deadline(Deadline::after(Some(GRACE)), move || {
            let absent: Vec<_> = (0..client.size)
                .filter(|&rank| client.text(rank, &key, true).is_err())
                .collect();
            Ok(MissingRanks::new(absent.len(), absent))
        });
        absent.unwrap_or_default()
    }
}

/// Without this mpirun reports that the rank exited improperly.
fn finalize() {
    if let Ok(mut session) = SESSION.try_lock()
        && let Some(session) = session.take().filter(|session| session.in_sync)
    {
        session.channel.finalize();
    }
}
