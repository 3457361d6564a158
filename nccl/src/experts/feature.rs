//! How a kernel's complaint about an expert's id reaches the next wait.

use std::sync::Mutex;
use std::sync::atomic::Ordering;

use crate::feature::{Feature, Features};
use crate::ffi::cuda::DriverResult;
use crate::os::mutex::lock;
use crate::scratch::words::{self, Words};
use crate::state::comm_state::CommState;

/// From the first layer of experts until the communicator has ended.
#[derive(Default)]
pub(crate) struct BadIds(Mutex<Option<Words>>);

impl BadIds {
    /// Where the kernels of all the communicator's layers note one. The context is current.
    pub(super) fn address(state: &CommState) -> DriverResult<u64> {
        let mut own = lock(&Features::get::<Self>(state).0);
        let words = own.map_or_else(|| words::take(&state.context), Ok)?;
        Ok(own.insert(words).as_ptr().addr() as u64)
    }
}

impl Feature for BadIds {
    fn fault(&self) -> Option<String> {
        let word = lock(&self.0).as_ref()?[0].load(Ordering::Acquire);
        let (token, id) = ((word >> 32).checked_sub(1)?, word as i32);
        Some(format!(
            "a dispatch was given the expert id {id} for token {token}. An id must be below the \
             shape's `experts`, or -1 for no expert"
        ))
    }

    unsafe fn release(&self, _: &CommState) {
        lock(&self.0).take().into_iter().for_each(words::give_back);
    }
}
