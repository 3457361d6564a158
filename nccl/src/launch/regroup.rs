//! Survivors form a new communicator by aborting the old one and meeting again.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use super::rendezvous::attendance::{Participant, Sealed};
use super::rendezvous::file::FileRendezvous;
use super::rendezvous::meeting::Meeting;
use super::rendezvous::tcp::TcpRendezvous;
use crate::comm::Comm;
use crate::ffi::cuda::StreamRef;
use crate::memory::Memory;
use crate::net::folder::PrivateFolder;
use crate::os::backoff::Backoff;
use crate::os::deadline::Deadline;
use crate::os::helper;
use crate::types::error::{Error, Origin, Result};
use crate::types::launch_error::LaunchError;
use crate::types::ranks::ascending;
use crate::types::unique_id::UniqueId;
use crate::workarounds::Fault;

/// Enough for the list of ranks of any real communicator.
const RECORD_LIMIT: u64 = 64 << 20;

/// A place where survivors can meet: a [`TcpRendezvous`] or a [`FileRendezvous`].
///
/// A launcher's own channel cannot serve, because its barrier waits for the dead.
pub trait RegroupRendezvous: Sealed {}

impl RegroupRendezvous for TcpRendezvous {}
impl RegroupRendezvous for FileRendezvous {}

impl Comm {
    /// Aborts this communicator, and forms a new one of `members` on the same stream with the same
    /// options. Collective among the members.
    ///
    /// `members` are ranks of this communicator, in any order; the new ranks count up from the
    /// lowest. It works on every NCCL version, whichever ranks are dead, rank 0 included.
    /// Buffers that unfinished calls were writing hold garbage.
    ///
    /// ```
    /// # use nccl::{launch::FileRendezvous, *}; let folder = tempfile::tempdir().unwrap(); let shared_folder = folder.path();
    /// # nccl_emulator::install(3).unwrap(); spawn_threads(|comm| {
    /// // Of three ranks, rank 0 is lost.
    /// # if comm.rank() == 0 { comm.abort_handle().abort(); let _ = comm.close(); return Ok(()); }
    /// assert!(comm.barrier().is_err());
    /// let comm = comm.regroup(&[1, 2], &FileRendezvous::new(shared_folder))?;
    /// assert_eq!(comm.all_reduce_scalar(1, ReduceOp::Sum)?, 2);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # The job never splits
    /// A communicator gets at most one successor. The first list whose members have all come is
    /// written to a record, and from then on every other attempt fails, however late. This holds
    /// while **all ranks pass the same rendezvous** and the record is not deleted. A
    /// [`FileRendezvous`] keeps it in its folder. A [`TcpRendezvous`] keeps it in the temporary
    /// folder of the host that its address names, so the ranks there must share that folder, and
    /// one of them must be a member.
    ///
    /// The record is a small file named after the old communicator, and is never deleted for you. The ranks
    /// must run as one user, on a file system that makes exclusive creation atomic, as local ones and NFS
    /// from version 3 do.
    ///
    /// If survivors must choose the rendezvous after the failure, regroup only with more than half of the old
    /// ranks. Two such lists share a rank, so they cannot both succeed unless that rank regroups twice.
    ///
    /// # Errors
    /// - [`LaunchError::LeftOut`] or [`LaunchError::AlreadyRegrouped`]: others went on without
    ///   this rank, which must stop unless it holds that successor.
    /// - [`LaunchError::MembersDiffer`] or [`LaunchError::Timeout`]: the members did not meet.
    ///   The call can be repeated with another list. Over TCP, a rank on another host that comes after
    ///   the winners gets the timeout too.
    /// - [`Error::Timeout`]: the stream is stuck in a call that no abort ends, so this rank must
    ///   restart.
    /// - An error of [`Comm::new`], if a member dies after they met. The record is written by then, so
    ///   the job must restart.
    ///
    /// A list that is empty, repeats a rank or names one out of range is refused before anything
    /// is aborted.
    pub fn regroup(&self, members: &[usize], rendezvous: &impl RegroupRendezvous) -> Result<Comm> {
        let origin = Origin::on("regroup", self.rank());
        let members = ascending(origin, "members", members, self.size())?;
        self.target.require_deadline(origin.operation)?;
        let identity = self.identity().ok_or_else(|| {
            origin.invalid("this communicator was not made from an id, so its ranks cannot recognise each other")
        })?;
        if std::env::var_os("NCCL_COMM_ID").is_some() {
            return Err(origin.invalid(
                "NCCL_COMM_ID gives all communicators one id, at rank 0's address. Unset it",
            ));
        }
        let timeout = self.settings().choices.timeout()?;

        self.abort_handle().abort();
        let rank = members
            .binary_search(&self.rank())
            .map_err(|_| LaunchError::LeftOut { rank: self.rank() })?;
        self.wait_for_cancelled_calls(origin, timeout)?;
        let meeting = Meeting::new(self.rank(), self.size(), timeout)?;
        let mut id = meet_again(&meeting, identity, &members, rendezvous)?;
        id.differences = self.target.state.params.differences.clone();
        self.for_child(self.settings())
            .init(self.stream().clone(), &id, rank, members.len())?
            .connected_if_spawned()
    }

    /// A call on copy engines has no kernel to cancel, and would hold up the successor's stream.
    fn wait_for_cancelled_calls(&self, origin: Origin, timeout: Option<Duration>) -> Result<()> {
        let (state, stream) = (Arc::clone(&self.target.state), Arc::clone(self.stream()));
        if !state.workarounds.has(Fault::CopyEnginesIgnoreAborts)
            || !Memory::of(&state).regions.has_had_windows()
        {
            return Ok(());
        }
        let (last, deadline) = (state.progress.placed(), Deadline::after(timeout));
        // On a helper, since the driver can block these queries. Init reports a GPU's error.
        let has_ended = helper::run(deadline, move || {
            let (stream, backoff) = (StreamRef::of(&stream), Backoff::spinning());
            while state.refresh_progress().is_ok()
                && !state.progress.has_passed(last)
                && (stream.is_per_thread() || stream.is_idle() == Ok(false))
            {
                if !backoff.pause_before(deadline) {
                    return Ok(false);
                }
            }
            Ok(true)
        })?;
        if has_ended == Some(true) {
            return Ok(());
        }
        let diagnosis = format!(
            "{:?} after the abort, the stream is still busy. No abort ends a `wait_signal`, or a \
             collective that NCCL runs on copy engines, so restart this process",
            timeout.unwrap_or_default()
        );
        Err((self.target.state).annotate(Error::Timeout { origin, diagnosis }))
    }
}

fn meet_again(
    meeting: &Meeting,
    identity: u128,
    members: &[usize],
    rendezvous: &dyn Sealed,
) -> Result<UniqueId> {
    let record = Record {
        folder: FileRendezvous::new(rendezvous.record_folder()).open()?,
        name: format!("{identity:032x}.regrouped"),
        list: Vec::from_iter(members.iter().map(usize::to_string)).join(", "),
        rank: meeting.rank(),
    };
    rendezvous.attend(&Participant {
        meeting,
        make_id: &|| UniqueId::new().and_then(|id| record.create().map(|()| id)),
        survivors: Some(members),
        identity,
        still_possible: &|| record.check(),
    })
}

/// The file that lists the members of a communicator's successor. It can be created only once.
struct Record {
    folder: PrivateFolder,
    name: String,
    /// The members that this rank wants.
    list: String,
    rank: usize,
}

impl Record {
    fn create(&self) -> Result<()> {
        match self
            .folder
            .create(&self.name, format!("{}\n", self.list).as_bytes())
        {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(self.conflict(self.read()?.unwrap_or("unknown".into())))
            }
            created => created.map_err(|error| self.io_error(error)),
        }
    }

    /// Fails if another list is recorded. This rank's own can be there before its reply arrives.
    fn check(&self) -> Result<()> {
        self.read()?
            .filter(|recorded| *recorded != self.list)
            .map_or(Ok(()), |recorded| Err(self.conflict(recorded)))
    }

    /// The newline shows that the list was written to its end.
    fn read(&self) -> Result<Option<String>> {
        let contents = self
            .folder
            .read_up_to(&self.name, RECORD_LIMIT)
            .map_err(|error| self.io_error(error))?;
        Ok(String::from_utf8_lossy(&contents.unwrap_or_default())
            .strip_suffix('\n')
            .map(str::to_owned))
    }

    fn conflict(&self, recorded: String) -> Error {
        match recorded
            .split(", ")
            .any(|member| member.parse() == Ok(self.rank))
        {
            true => LaunchError::AlreadyRegrouped { members: recorded }.into(),
            false => LaunchError::LeftOut { rank: self.rank }.into(),
        }
    }

    fn io_error(&self, cause: std::io::Error) -> Error {
        Error::system(
            format!(
                "keeping the record of a regroup in {}",
                self.folder.path().display()
            ),
            cause,
        )
    }
}
