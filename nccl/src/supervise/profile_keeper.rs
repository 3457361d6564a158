//! The thread that writes a communicator's profile. It is not the one that polls, which a slow disk
//! must not hold up.

use std::sync::Arc;
use std::time::Duration;

use crate::os::{exit, helper};
use crate::state::comm_state::CommState;
use crate::types::error::Result;

const INTERVAL: Duration = Duration::from_millis(5);

/// If the communicator has a profile.
pub(crate) fn start(state: &Arc<CommState>) -> Result<()> {
    if state.profile.is_none() {
        return Ok(());
    }
    let own = Arc::downgrade(state);
    let write = move || own.upgrade().map(|state| state.write_profile());
    let keep = move || {
        while exit::unless_exiting(&write).flatten().is_some() {
            std::thread::sleep(INTERVAL);
        }
    };
    helper::spawn("nccl-profile", keep).map(drop)
}
