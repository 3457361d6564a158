//! Meeting in a launcher's store, through PMI or PMIx. Rank 0 stores the id, and every rank its
//! settings. After one barrier each rank reads all of that.
//!
//! A second barrier would let rank 0 read for all, but a rank of another release may never enter it.

use std::io;
use std::sync::Mutex;
use std::time::Duration;

use super::meeting::Meeting;
use super::wire::PROTOCOL;
use crate::launch::comparison::Comparison;
use crate::os::mutex::lock;
use crate::types::error::Result;
use crate::types::launch_error::{LaunchError, MissingRanks};
use crate::types::unique_id::UniqueId;

/// For the requests that the launcher answers by itself, with no other rank involved.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(30);

const OUT_OF_SYNC: &str = "an earlier meeting broke off, so the job must restart";

/// Stored if rank 0 could not make an id, so that the others need not wait for the deadline.
const NO_ID: &str = "none";

pub(super) trait Channel {
    const NAME: &str;

    fn rank_and_size(&self) -> (usize, usize);

    /// Stores the `id`, which only rank 0 has, under the first key, and the settings under the
    /// second. Returns the id, and the settings of each rank that stored any there.
    fn exchange(
        &mut self,
        keys: [String; 2],
        id: Option<String>,
        meeting: &Meeting,
    ) -> io::Result<(String, Vec<Option<String>>)>;

    /// Who has stored nothing for the meeting whose id has this key.
    fn missing(&self, _key: String) -> MissingRanks {
        MissingRanks::default()
    }
}

/// The launcher allows a process one session, which lasts until it exits.
pub(super) struct Session<C> {
    pub channel: C,
    meetings: u64,
    /// False while a response or a barrier is outstanding, which the next request would take for its own.
    pub in_sync: bool,
}

impl<C: Channel> Session<C> {
    /// Unless it is open already.
    pub fn open(
        session: &Mutex<Option<Self>>,
        connect: impl FnOnce() -> io::Result<C>,
        finalize: fn(),
    ) -> Result<()> {
        let mut session = lock(session);
        if session.is_none() {
            *session = Some(Self {
                channel: connect().map_err(|error| LaunchError::channel(C::NAME, error))?,
                meetings: 0,
                in_sync: true,
            });
            crate::os::exit::on_success(finalize);
        }
        Ok(())
    }

    pub fn share(
        session: &Mutex<Option<Self>>,
        meeting: &Meeting,
        make_id: &dyn Fn() -> Result<UniqueId>,
    ) -> Result<UniqueId> {
        let mut session = lock(session);
        let session = session.as_mut().filter(|session| session.in_sync);
        let session = session.ok_or_else(|| LaunchError::channel(C::NAME, OUT_OF_SYNC))?;
        meeting.check_rank_and_size(C::NAME, session.channel.rank_and_size())?;
        session.meetings += 1;

        let made = (meeting.rank() == 0).then(make_id);
        let encode = |made: &Result<_>| made.as_ref().map_or(NO_ID.into(), UniqueId::to_string);
        let key = format!("nccl-rs-{}", session.meetings);
        let keys = [key.clone(), format!("{key}-{PROTOCOL}")];
        let received = (session.channel).exchange(keys, made.as_ref().map(encode), meeting);
        session.in_sync = received.is_ok();
        let (id, settings) = received.map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => meeting.timeout(C::NAME, session.channel.missing(key)),
            _ => LaunchError::channel(C::NAME, error).into(),
        })?;
        let comparison = Comparison::of(settings.iter().map(Option::as_deref));
        comparison.apply(made.unwrap_or_else(|| match id.as_str() {
            NO_ID => Err(LaunchError::NoId { rank: 0 }.into()),
            id => id.parse(),
        }))
    }
}
