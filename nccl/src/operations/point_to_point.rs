use super::call::{Call, Enqueue, Staging};
use super::launch_args::LaunchArgs;
use super::lower::{Lower, Operation};
use super::signature::{Kind, Peers};
use super::validator::CommInfo;
use crate::types::buffer::{Operand, Source, Target};
use crate::types::error::Result;

/// Sends a buffer to one peer, which must receive the same count and type.
///
/// The stream waits until the peer receives, so two ranks that both send first wait for ever.
/// Use [`SendRecv`] or a group for that.
#[derive(Debug)]
#[doc(alias = "ncclSend")]
#[must_use = "an operation does nothing until it is run"]
pub struct SendTo<'a> {
    src: Operand<'a>,
    peer: usize,
}

impl<'a> SendTo<'a> {
    /// `peer` may be this rank only in a group that also holds the receive.
    pub fn new<T>(src: impl Source<'a, T>, peer: usize) -> Self {
        Self {
            src: src.into_input(),
            peer,
        }
    }
}

impl<'a> Operation<'a> for SendTo<'a> {}

impl<'a> Lower<'a> for SendTo<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self { src, peer } = self;
        let validator = comm.validator(Kind::Send);
        validator.rank("peer", peer)?;
        let signature = validator.signature(src.len, src.data_type, Peers::To(peer));
        // SAFETY: the call has an input, and `peer` was checked.
        let enqueue = move |args: &LaunchArgs| unsafe { args.exchange(args.whole(0, peer), []) };
        Ok((validator.call(signature, Some(src), None, enqueue)?).staged(Staging::Message))
    }
}

/// Fills a buffer from one peer, which must send the same count and type.
#[derive(Debug)]
#[doc(alias = "ncclRecv")]
#[must_use = "an operation does nothing until it is run"]
pub struct RecvFrom<'a> {
    dst: Operand<'a>,
    peer: usize,
}

impl<'a> RecvFrom<'a> {
    /// `peer` may be this rank only in a group that also holds the send.
    pub fn new<T>(dst: impl Target<'a, T>, peer: usize) -> Self {
        Self {
            dst: dst.into_output(),
            peer,
        }
    }
}

impl<'a> Operation<'a> for RecvFrom<'a> {}

impl<'a> Lower<'a> for RecvFrom<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self { dst, peer } = self;
        let validator = comm.validator(Kind::Recv);
        validator.rank("peer", peer)?;
        let signature = validator.signature(dst.len, dst.data_type, Peers::From(peer));
        // SAFETY: the call has an output, and `peer` was checked.
        let enqueue = move |args: &LaunchArgs| unsafe { args.exchange([], args.whole(0, peer)) };
        Ok((validator.call(signature, None, Some(dst), enqueue)?).staged(Staging::Message))
    }
}

/// Sends one buffer while it receives another, so that a ring or a swap cannot deadlock.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct SendRecv<'a> {
    src: Operand<'a>,
    dst: Operand<'a>,
    to: usize,
    from: usize,
}

impl<'a> SendRecv<'a> {
    /// Sends `src` to rank `to` and fills `dst` from rank `from`. The lengths may differ.
    pub fn new<T>(
        src: impl Source<'a, T>,
        dst: impl Target<'a, T>,
        to: usize,
        from: usize,
    ) -> Self {
        Self {
            src: src.into_input(),
            dst: dst.into_output(),
            to,
            from,
        }
    }
}

impl<'a> Operation<'a> for SendRecv<'a> {}

impl<'a> Lower<'a> for SendRecv<'a> {
    fn lower(self, comm: &CommInfo) -> Result<Call<'a, impl Enqueue + 'a + use<'a>>> {
        let Self { src, dst, to, from } = self;
        let validator = comm.validator(Kind::SendRecv);
        validator.rank("to", to)?;
        validator.rank("from", from)?;
        let (sent, received) = (src.len, dst.len);
        let signature =
            validator.signature(sent, src.data_type, Peers::Exchange { to, from, received });
        // SAFETY: the call has both buffers, and both peers were checked.
        let enqueue = move |args: &LaunchArgs| unsafe {
            args.exchange(args.whole(0, to), args.whole(1, from))
        };
        Ok(validator
            .call(signature, Some(src), Some(dst), enqueue)?
            .compound(true)
            .staged(Staging::Message))
    }
}
