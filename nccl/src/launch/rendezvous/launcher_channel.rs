//! Meeting in a launcher's store, through PMI or PMIx. Rank 0 stores the id, and every rank its
//! settings. After a barrier rank 0 compares them, and all read the outcome after a second one.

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
const COMPARISON: &str = "comparison";

pub(super) trait Channel {
    const NAME: &str;

    /// Runs `exchange` until its deadline.
    fn run(&mut self, exchange: Exchange) -> io::Result<Heard>;
    /// A barrier that is given the id on rank 0, and returns it on every rank.
    fn broadcast(&mut self, key: &str, id: Option<&str>) -> io::Result<String>;
    /// `rank` is the caller's. The others can load its `name` after the next barrier.
    fn store(&mut self, key: &str, name: &str, rank: usize, text: &str) -> io::Result<()>;
    fn load(&mut self, key: &str, name: &str, rank: usize) -> io::Result<Option<String>>;
    fn wait_for_all(&mut self) -> io::Result<()>;

    /// Who has stored nothing for the meeting whose id has this key.
    fn missing(&self, _key: String) -> MissingRanks {
        MissingRanks::default()
    }
}

/// One rank's part in a meeting. It owns its data, so that it can run on another thread.
pub(super) struct Exchange {
    pub meeting: Meeting,
    key: String,
    id: Option<String>,
}

/// The id, and the comparison. That is `Err` if it found another release, and so came without the
/// second barrier, which such a rank may never enter.
pub(super) type Heard = (String, Result<Comparison, Comparison>);

impl Exchange {
    pub fn through(self, channel: &mut impl Channel) -> io::Result<Heard> {
        let Self { meeting, key, id } = &self;
        channel.store(key, PROTOCOL, meeting.rank(), &meeting.settings)?;
        let id = channel.broadcast(key, id.as_deref())?;
        // The others read only rank 0's settings, to learn that it has this protocol.
        let is_first = meeting.rank() == 0;
        let ranks = 0..if is_first { meeting.size() } else { 1 };
        let settings = ranks.map(|rank| channel.load(key, PROTOCOL, rank));
        let settings = settings.collect::<io::Result<Vec<_>>>()?;
        let comparison = Comparison::of(settings.iter().map(Option::as_deref));
        if settings.contains(&None) {
            return Ok((id, Err(comparison)));
        }
        if is_first {
            channel.store(key, COMPARISON, 0, &comparison.0)?;
        }
        channel.wait_for_all()?;
        let comparison = channel.load(key, COMPARISON, 0)?;
        let comparison = comparison.ok_or_else(|| io::Error::other("rank 0 left the meeting"))?;
        Ok((id, Ok(Comparison(comparison))))
    }
}

/// The launcher allows a process one session, which lasts until it exits.
pub(super) struct Session<C> {
    pub channel: C,
    rank_and_size: (usize, usize),
    meetings: u64,
    /// False while a response or a barrier is outstanding, which the next request would take for its own.
    pub in_sync: bool,
}

impl<C: Channel> Session<C> {
    /// Unless it is open already. `connect` also gives the rank and size that the launcher knows.
    pub fn open(
        session: &Mutex<Option<Self>>,
        connect: impl FnOnce() -> io::Result<(C, (usize, usize))>,
        finalize: fn(),
    ) -> Result<()> {
        let mut session = lock(session);
        if session.is_none() {
            let (channel, rank_and_size) =
                connect().map_err(|error| LaunchError::channel(C::NAME, error))?;
            *session = Some(Self {
                channel,
                rank_and_size,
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
        meeting.check_rank_and_size(C::NAME, session.rank_and_size)?;
        session.meetings += 1;

        let made = (meeting.rank() == 0).then(make_id);
        let encode = |made: &Result<_>| made.as_ref().map_or(NO_ID.into(), UniqueId::to_string);
        let key = format!("nccl-rs-{}", session.meetings);
        let heard = session.channel.run(Exchange {
            meeting: meeting.clone(),
            key: key.clone(),
            id: made.as_ref().map(encode),
        });
        session.in_sync = matches!(heard, Ok((_, Ok(_))));
        let (id, Ok(comparison) | Err(comparison)) = heard.map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => meeting.timeout(C::NAME, session.channel.missing(key)),
            _ => LaunchError::channel(C::NAME, error).into(),
        })?;
        comparison.apply(made.unwrap_or_else(|| match id.as_str() {
            NO_ID => Err(LaunchError::NoId { rank: 0 }.into()),
            id => id.parse(),
        }))
    }
}
