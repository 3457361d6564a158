//! Launching several operations as one.

use std::fmt;
use std::panic::Location;

use super::communicator::Comm;
use crate::enqueue::launch::enqueue;
use crate::feature::entry::Entry;
use crate::operations::Operation;
use crate::operations::call::AnyCall;
use crate::types::error::Result;

/// Launches together all the operations that `record` adds, on any communicators and streams.
///
/// Use it for sends and receives that depend on each other, to drive several ranks from one
/// thread, or to launch many small operations at the cost of one. They may run in any order, but
/// messages to one peer keep theirs. A gather, scatter or all-to-all is made of messages too, so a
/// send and its receive must be on the same side of it.
///
/// Nothing is launched until `record` returns `Ok`, so an error or a panic in it launches nothing.
/// A direct call or another group inside `record` is launched at once, **before** this group.
///
/// ```
/// # nccl_emulator::install(2).unwrap();
/// use nccl::{AllReduce, Comm, ReduceOp};
///
/// let comms = Comm::all_devices()?;
/// let mut buffers = Vec::new();
/// for comm in &comms {
///     buffers.push(comm.stream().clone_htod(&[1.0_f32; 1024])?);
/// }
/// nccl::group(|g| {
///     for (comm, buffer) in comms.iter().zip(&mut buffers) {
///         g.add(comm, AllReduce::in_place(buffer, ReduceOp::Sum))?;
///     }
///     Ok(())
/// })?;
/// comms.iter().try_for_each(Comm::synchronize)?;
/// assert_eq!(comms[0].stream().clone_dtoh(&buffers[0])?, [2.0; 1024]);
/// # Ok::<(), nccl::Error>(())
/// ```
///
/// # Errors
/// `record`'s own, any of [`Group::add`]'s even if `record` ignored it, or one of
/// [`Comm::run`]'s. A failure inside NCCL aborts every communicator in the group.
#[doc(alias("ncclGroupStart", "ncclGroupEnd"))]
pub fn group<'a, R>(record: impl FnOnce(&mut Group<'a>) -> Result<R>) -> Result<R> {
    let mut group = Group {
        comms: Vec::new(),
        members: Vec::new(),
        refused: Ok(()),
    };
    let value = record(&mut group)?;
    group.refused?;
    let entries = group.members.iter_mut().map(|member| {
        let target = &group.comms[member.comm].target;
        Entry::of(target, &mut *member.call, member.location)
    });
    enqueue(&mut Vec::from_iter(entries))?;
    Ok(value)
}

/// The operations of a [`group`], whose buffers it borrows for `'a`.
pub struct Group<'a> {
    /// Each distinct handle once, to keep it alive.
    comms: Vec<Comm>,
    members: Vec<Member<'a>>,
    /// The first refusal. What is left would be half a group.
    refused: Result<()>,
}

struct Member<'a> {
    comm: usize,
    call: Box<AnyCall<'a>>,
    location: &'static Location<'static>,
}

impl<'a> Group<'a> {
    /// Checks `operation` and adds it, to run on `comm` and its stream.
    ///
    /// # Errors
    /// If the operation's input is bad. The whole group is then refused.
    #[track_caller]
    pub fn add(&mut self, comm: &Comm, operation: impl Operation<'a>) -> Result<()> {
        self.add_at(comm, operation, Location::caller())
    }

    pub(crate) fn add_at(
        &mut self,
        comm: &Comm,
        operation: impl Operation<'a>,
        location: &'static Location<'static>,
    ) -> Result<()> {
        let call = operation.lower(&comm.target.state).inspect_err(|error| {
            self.refused = self.refused.clone().and(Err(error.clone()));
        })?;
        let index = self
            .comms
            .iter()
            .position(|known| known.target.is_same(&comm.target))
            .unwrap_or_else(|| {
                self.comms.push(comm.clone());
                self.comms.len() - 1
            });
        self.members.push(Member {
            comm: index,
            call: Box::new(call),
            location,
        });
        Ok(())
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(
                self.members
                    .iter()
                    .map(|member| member.call.signature.to_string()),
            )
            .finish()
    }
}
