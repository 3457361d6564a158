//! Writing to a peer's window with no matching call there.

use std::ffi::c_int;
use std::sync::Arc;

use nccl_sys::ncclWaitSignalDesc_t;

use super::buffer::CommBuffer;
use super::feature::Memory;
use crate::comm::Comm;
use crate::ffi::nccl::int;
use crate::operations::launch_args::{LaunchArgs, launch};
use crate::operations::signature::{Kind, Peers, Signature};
use crate::operations::validator::Validator;
use crate::types::buffer::Buffer;
use crate::types::element::Element;
use crate::types::error::Result;

/// One-sided operations (NCCL 2.29.2), which need a communicator that has windows.
impl Comm {
    /// Copies `src` into `peer`'s counterpart of `window`, from its element `offset` on, and then
    /// signals `peer`. `src` must lie in one of this communicator's windows too.
    ///
    /// # Safety
    /// The peer's borrows and streams know nothing of this write. From this call until the
    /// peer's stream has passed the matching [`wait_signal`](Self::wait_signal), the peer keeps its
    /// window, and nothing else uses those elements.
    ///
    /// # Errors
    /// If a buffer is in no window of this communicator, or `src` does not fit at `offset`.
    #[doc(alias = "ncclPutSignal")]
    #[track_caller]
    pub unsafe fn put_signal<T: Element>(
        &self,
        src: &impl Buffer<T>,
        window: &CommBuffer<T>,
        offset: usize,
        peer: usize,
    ) -> Result<()> {
        let (validator, src) = (
            self.one_sided(Kind::PutSignal, "ncclPutSignal", peer)?,
            src.input(),
        );
        let (state, count) = (&self.target.state, src.len);
        let outside = |argument| {
            validator.origin().invalid(format!(
                "`{argument}` is in no window of this communicator. Allocate it with \
                 `MemoryKind::Window`, and see that `kind` says so"
            ))
        };
        let target = window
            .window()
            .filter(|_| Arc::ptr_eq(state, &window.comm.target.state))
            .ok_or_else(|| outside("window"))?;
        if offset >= window.len() || count > window.len() - offset {
            return Err(validator.origin().invalid(format!(
                "{count} elements at `offset` {offset} do not fit a window of {}",
                window.len()
            )));
        }
        if !Memory::of(state).regions.is_window(src.address()) {
            return Err(outside("src"));
        }
        let signature = validator.signature(count, T::DATA_TYPE, Peers::OneSided(peer));
        self.submit(&mut validator.call(signature, Some(src), None, move |args: &LaunchArgs| {
            let (data_type, offset) = (T::DATA_TYPE.raw_for_moving(), offset * size_of::<T>());
            // SAFETY: the input holds `count` elements. They fit the peer's window, which is as
            // long as ours, and the caller answers for its other uses.
            unsafe {
                launch!(args, ?ncclPutSignal(args.input(0), count, data_type, int(peer), target, offset, 0, 0, 0))
            }
        })?)
    }

    /// Signals `peer`, with no data.
    ///
    /// # Safety
    /// As [`wait_signal`](Self::wait_signal).
    ///
    /// # Errors
    /// If `peer` is no rank, or NCCL has no one-sided operations here.
    #[doc(alias = "ncclSignal")]
    #[track_caller]
    pub unsafe fn signal(&self, peer: usize) -> Result<()> {
        let validator = self.one_sided(Kind::Signal, "ncclSignal", peer)?;
        self.submit(&mut validator.call(
            signalling(validator, peer),
            None,
            None,
            move |args: &LaunchArgs| {
                // SAFETY: `peer` is a rank, and signal 0 of context 0 always exists.
                unsafe { launch!(args, ?ncclSignal(int(peer), 0, 0, 0)) }
            },
        )?)
    }

    /// Holds the stream until `count` more signals have come from `peer`, those of puts included.
    ///
    /// # Safety
    /// Each signal is matched by one wait, in order, since that is all that protects the data of
    /// a put. An abort does not end an unmatched wait.
    ///
    /// # Errors
    /// As [`signal`](Self::signal), or unless `count` is from 1 to `i32::MAX`.
    #[doc(alias = "ncclWaitSignal")]
    #[track_caller]
    pub unsafe fn wait_signal(&self, count: usize, peer: usize) -> Result<()> {
        let validator = self.one_sided(Kind::WaitSignal, "ncclWaitSignal", peer)?;
        let Ok(count @ 1..) = c_int::try_from(count) else {
            let problem = format!("`count` is {count} but must be from 1 to {}", c_int::MAX);
            return Err(validator.origin().invalid(problem));
        };
        self.submit(&mut validator.call(
            signalling(validator, peer),
            None,
            None,
            move |args: &LaunchArgs| {
                let mut signals = ncclWaitSignalDesc_t {
                    opCnt: count,
                    peer: int(peer),
                    sigIdx: 0,
                    ctx: 0,
                };
                // SAFETY: there is one descriptor, which NCCL copies, and `peer` is a rank.
                unsafe { launch!(args, ?ncclWaitSignal(1, &mut signals)) }
            },
        )?)
    }

    fn one_sided(&self, kind: Kind, function: &'static str, peer: usize) -> Result<Validator<'_>> {
        let validator = self.target.state.validator(kind);
        self.target.state.caller(kind.name()).require(function)?;
        validator.rank("peer", peer)?;
        Ok(validator)
    }
}

fn signalling(validator: Validator<'_>, peer: usize) -> Signature {
    Signature {
        peers: Peers::OneSided(peer),
        ..Signature::of(validator.kind)
    }
}
