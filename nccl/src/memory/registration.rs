//! Registering memory that a framework owns.

use std::fmt;

use cudarc::driver::sys::CUdeviceptr;

use super::block::{Block, MemoryKind, Users};
use super::feature::Memory;
use super::window::PendingWindow;
use crate::comm::Comm;
use crate::enqueue::check::check_eager_target;
use crate::ffi::cuda::Span;
use crate::ffi::memory::allocation_of;
use crate::operations::signature::{Kind, Peers};
use crate::types::element::DataType;
use crate::types::error::Result;
use crate::workarounds::Fault;

const WINDOW_ALIGNMENT: u64 = nccl_sys::NCCL_WIN_REQUIRED_ALIGNMENT as u64;

/// A framework's memory, which [`Comm::register`] has made known to NCCL.
///
/// Dropping it is [`deregister`](Self::deregister), without the answer. It keeps its communicator
/// alive.
#[must_use = "dropping it deregisters the memory"]
pub struct RegisteredMemory {
    /// `None` where there was nothing to register.
    block: Option<Block>,
    /// Registration may be half done until this is set.
    is_ready: bool,
    comm: Comm,
}

impl Comm {
    /// Makes `bytes` of a framework's memory at `address` of `kind`, as if [`alloc`](Self::alloc)
    /// had made it. Calls on any buffer inside it then follow that kind's rules.
    ///
    /// Register an allocator's large blocks once, not each tensor. NCCL gains most from memory that
    /// comes from `ncclMemAlloc` or `cuMemCreate`, and a window must. A window is collective.
    ///
    /// # Safety
    /// - The range is a whole allocation on the communicator's GPU. NCCL registers whole pages, so
    ///   no call may use other memory that shares a page with it.
    /// - The peers register memory from the same kind of allocator, and deregister a window at the
    ///   same point.
    /// - It stays allocated until [`RegisteredMemory::deregister`] has returned `Ok`, or else until the
    ///   communicator has ended. That holds after an error here too.
    ///
    /// # Errors
    /// If `address` is null or misaligned, or the range is not one allocation and this NCCL would get
    /// that wrong. Also if it overlaps memory that is registered with this communicator.
    /// Otherwise as [`alloc`](Self::alloc).
    #[doc(alias("ncclCommRegister", "ncclCommWindowRegister"))]
    #[track_caller]
    pub unsafe fn register(
        &self,
        address: CUdeviceptr,
        bytes: usize,
        kind: MemoryKind,
    ) -> Result<RegisteredMemory> {
        check_eager_target(&self.target, Kind::Register.name())?;
        Block::release_dropped(self);
        let (state, is_window) = (&self.target.state, kind == MemoryKind::Window);
        let validator = state.validator(Kind::Register);
        let refuse = |problem: String| validator.origin().invalid(problem);
        validator.fits(bytes as u128, DataType::U8)?;
        if address == 0 || bytes == 0 {
            return Err(refuse(format!(
                "{bytes} bytes at {address:#x} are no memory. Pass a whole allocation"
            )));
        }
        if is_window && !address.is_multiple_of(WINDOW_ALIGNMENT) {
            return Err(refuse(format!(
                "`address` is {address:#x}, but a window needs a multiple of {WINDOW_ALIGNMENT}"
            )));
        }
        if kind.is_registrable(state) {
            let whole = allocation_of(address).map_err(|error| validator.origin().cuda(error))?;
            if state.workarounds.has(Fault::PartOfAllocation)
                && address - whole.address + bytes as u64 > whole.bytes as u64
                || state.workarounds.has(Fault::WindowInsideAllocation)
                    && is_window
                    && address != whole.address
            {
                return Err(refuse(format!(
                    "{bytes} bytes at {address:#x} are not one allocation, which NCCL {} gets wrong. \
                     The one there has {} bytes at {:#x}: register each by itself",
                    state.library.version(),
                    whole.bytes,
                    whole.address
                )));
            }
        }
        let span = Span { address, bytes };
        if Memory::of(state).regions.overlaps(span) {
            return Err(refuse(format!(
                "{bytes} bytes at {address:#x} overlap memory that is registered already. \
                 Deregister that first"
            )));
        }
        // SAFETY: the caller keeps the memory allocated.
        let block = unsafe { Block::borrowed(span) };
        let signature = validator.signature(bytes, DataType::U8, Peers::All);
        let mut window = match is_window {
            true => Some(PendingWindow::begin(self, signature)?),
            false => None,
        };
        let mut registration = RegisteredMemory {
            block: kind.is_registrable(state).then_some(block),
            is_ready: false,
            comm: self.on(self.stream()),
        };
        match (&mut registration.block, &mut window) {
            (Some(block), Some(window)) => window.register(block, Users::Any)?,
            (Some(block), None) => block.register(state, kind, Users::Any)?,
            (None, _) => {}
        }
        registration.is_ready = true;
        Ok(registration)
    }
}

impl RegisteredMemory {
    /// The kind that was asked for, or a lesser one if that was not to be had.
    pub fn kind(&self) -> MemoryKind {
        (self.block.as_ref()).map_or(MemoryKind::Plain, |block| block.kind)
    }

    /// Waits as [`Comm::synchronize`] does, and ends the registration. `Ok` means that the memory
    /// may be freed.
    ///
    /// # Errors
    /// If the communicator has failed, is suspended or has a call with no deadline. The memory then
    /// stays registered until the communicator ends.
    #[doc(alias("ncclCommDeregister", "ncclCommWindowDeregister"))]
    pub fn deregister(mut self) -> Result<()> {
        let (block, target) = (self.take_block(), &self.comm.target);
        target.state.require_same_process("deregister")?;
        let _ = target.state.bind("deregister");
        if block.is_none_or(|block| block.release(target, true, self.is_ready)) {
            return Ok(());
        }
        self.comm.status()?;
        Err(self.comm.target.state.origin("deregister").invalid(
            "the communicator's work could not be awaited. Keep the memory until it has ended",
        ))
    }

    /// A forked child leaves its parent's alone.
    fn take_block(&mut self) -> Option<Block> {
        if !self.comm.target.state.process.is_current() {
            std::mem::forget(self.block.take());
        }
        self.block.take()
    }
}

impl Drop for RegisteredMemory {
    fn drop(&mut self) {
        if let Some(block) = self.take_block() {
            block.release_on_drop(&self.comm, true, self.is_ready);
        }
    }
}

impl fmt::Debug for RegisteredMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegisteredMemory")
            .field("kind", &self.kind())
            .finish_non_exhaustive()
    }
}
