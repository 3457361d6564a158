//! Plain memory that lasts for one launch.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::entry::Entry;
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

    /// Queues the copies to the outputs, once NCCL has launched. The newest comes first, since its
    /// buffer may itself be temporary.
    #[inline(always)]
    pub(crate) fn copy_back(&self) -> DriverResult<()> {
        for Held { target, output, .. } in self.0.iter().rev() {
            if let &Some((to, from)) = output {
                cuda::bind(&target.state.context)?;
                // SAFETY: the buffer is still acquired, and the memory holds as much.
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

/// The memory that NCCL is to be given for one call.
pub(crate) struct Buffers<'l, 'e, 'a> {
    pub entry: &'l Entry<'e, 'a>,
    pub is_capturing: bool,
    spans: &'l mut [Span],
    temporaries: &'l mut Temporaries<'e>,
}

impl<'l, 'e, 'a> Buffers<'l, 'e, 'a> {
    /// # Safety
    /// `spans` are `entry`'s buffers, which stay acquired until `temporaries` has copied back. An
    /// all-to-all in place has its one buffer twice.
    pub(crate) unsafe fn new(
        entry: &'l Entry<'e, 'a>,
        is_capturing: bool,
        spans: &'l mut [Span],
        temporaries: &'l mut Temporaries<'e>,
    ) -> Self {
        Self {
            entry,
            is_capturing,
            spans,
            temporaries,
        }
    }

    pub(crate) fn spans(&self) -> &[Span] {
        self.spans
    }

    /// Puts temporary memory in a buffer's place.
    pub(crate) fn replace(&mut self, index: usize, copies: Copies) -> DriverResult<()> {
        assert!(copies == Copies::In || index > 0 || !self.entry.plan.has_input);
        let (target, buffer) = (self.entry.target, self.spans[index]);
        self.spans[index] = self.temporaries.allocate(target, buffer.bytes)?;
        let address = self.spans[index].address;
        if copies != Copies::Out {
            // SAFETY: the buffer is acquired, and the memory has room for it.
            unsafe { copy(self.spans[index], buffer.address, target.stream()) }?;
        }
        let held = self
            .temporaries
            .0
            .last_mut()
            .expect("it was just allocated");
        held.output = (copies != Copies::In).then_some((buffer, address));
        Ok(())
    }

    /// Makes the call one in place, by copying its input to that byte of its output.
    pub(crate) fn move_input(&mut self, offset: usize) -> DriverResult<()> {
        let (src, dst) = (self.spans[0], self.spans[1]);
        assert!(offset + src.bytes <= dst.bytes);
        self.spans[0].address = dst.address + offset as u64;
        // SAFETY: both buffers are acquired, and the input fits there.
        unsafe { copy(self.spans[0], src.address, self.entry.target.stream()) }
    }
}
