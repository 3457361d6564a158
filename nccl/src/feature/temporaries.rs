//! Plain memory that lasts for one launch.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use crate::ffi::cuda::{self, DriverResult, Span};
use crate::ffi::memory::copy;
use crate::scratch::stream_memory::Temporary;
use crate::state::target::StreamTarget;

/// Which way a buffer's data goes between it and the memory that stands in for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copies {
    In,
    Out,
    Both,
}

struct Held<'e> {
    target: &'e StreamTarget,
    memory: Temporary<'e>,
    /// For an output: the buffer, and where its data will be in `memory`.
    output: Option<(Span, u64)>,
}

/// Dropping it frees them, each in the order of its stream.
#[derive(Default)]
pub(crate) struct Temporaries<'e>(SmallVec<[Held<'e>; 2]>);

impl<'e> Temporaries<'e> {
    /// `target`'s context is current.
    pub(crate) fn allocate(
        &mut self,
        target: &'e StreamTarget,
        bytes: usize,
    ) -> DriverResult<Span> {
        let memory = Temporary::new(bytes, target.stream())?;
        let (address, output) = (memory.address(), None);
        self.0.push(Held {
            target,
            memory,
            output,
        });
        Ok(Span { address, bytes })
    }

    /// Returns `bytes` of memory that hold `buffer`'s data from `offset` on.
    ///
    /// # Safety
    /// `target`'s stream may use the buffer as `copies` says, until after [`copy_back`](Self::copy_back).
    pub(crate) unsafe fn replace(
        &mut self,
        target: &'e StreamTarget,
        buffer: Span,
        copies: Copies,
        (offset, bytes): (usize, usize),
    ) -> DriverResult<Span> {
        assert!(offset + buffer.bytes <= bytes);
        let memory = self.allocate(target, bytes)?;
        let address = memory.address + offset as u64;
        if copies != Copies::Out {
            // SAFETY: the caller vouches for the buffer, and the memory has room for it.
            unsafe { copy(Span { address, ..buffer }, buffer.address, target.stream()) }?;
        }
        let held = self.0.last_mut().expect("it was just allocated");
        held.output = (copies != Copies::In).then_some((buffer, address));
        Ok(memory)
    }

    /// Queues the copies to the outputs, once NCCL has launched. The newest comes first, since its
    /// buffer may itself be temporary.
    #[inline(always)]
    pub(crate) fn copy_back(&self) -> DriverResult<()> {
        for Held { target, output, .. } in self.0.iter().rev() {
            if let &Some((to, from)) = output {
                cuda::bind(&target.state.context)?;
                // SAFETY: `replace`'s caller vouched for the buffer, and the memory holds as much.
                unsafe { copy(to, from, target.stream()) }?;
            }
        }
        Ok(())
    }

    /// For when a kernel that uses them is on another stream, which theirs does not wait for.
    pub(crate) fn leak(&mut self) {
        self.0.drain(..).for_each(std::mem::forget);
    }

    #[cold]
    fn free(&mut self) {
        for held in self.0.drain(..) {
            if cuda::bind(&held.target.state.context).is_err() {
                std::mem::forget(held.memory);
            }
        }
    }
}

impl Drop for Temporaries<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.free();
        }
    }
}
