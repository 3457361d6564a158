//! Making the id of a new communicator.

use super::used_ids::ids_repeat;
use crate::control::open_registrar;
use crate::ffi::nccl::Caller;
use crate::types::error::{Origin, Result};
use crate::types::unique_id::UniqueId;

const ORIGIN: Origin = Origin::new("UniqueId::new");

impl UniqueId {
    /// Makes a new id, and starts listening for the ranks that will use it.
    ///
    /// # Errors
    /// If NCCL cannot be loaded or finds no network interface.
    #[doc(alias = "ncclGetUniqueId")]
    pub fn new() -> Result<Self> {
        match ids_repeat() {
            // Each rank may make its own, and they must be equal.
            true => Caller::new(ORIGIN)?.unique_id(),
            false => Self::for_sharing(),
        }
    }

    /// One that every rank will be given.
    pub(crate) fn for_sharing() -> Result<Self> {
        let caller = Caller::new(ORIGIN)?;
        open_registrar(caller.unique_id()?, caller.library.version())
    }
}
