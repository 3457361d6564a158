//! The thread that writes a communicator's profile, and its history when another rank has failed. It
//! is not the one that polls, which a slow disk must not hold up.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::profile::Profile;
use crate::feature::Features;
use crate::ffi::cuda;
use crate::os::folder::check_writable;
use crate::os::{exit, helper};
use crate::state::comm_state::CommState;
use crate::state::settings::Settings;
use crate::supervise::history_file::save_healthy;
use crate::supervise::polling::TICK;
use crate::types::error::Result;

const PROFILE_INTERVAL: Duration = Duration::from_millis(5);

/// Whether the folder can be written, if there is one. A job can run without.
pub(crate) fn check_folder(settings: &Settings) -> bool {
    let Some(dir) = &settings.history_dir else {
        if settings.history_on_signal {
            log::warn!("a signal will save no call history, since NCCL_RS_HISTORY_DIR is not set");
        }
        return true;
    };
    let warn = |error: &_| log::warn!("no call history can be saved in {}: {error}", dir.display());
    check_writable(dir).inspect_err(warn).is_ok()
}

/// If the communicator has a folder for either.
pub(crate) fn start(state: &Arc<CommState>) -> Result<()> {
    let (settings, own) = (&state.params.settings, Arc::downgrade(state));
    let interval = match (&settings.profile_dir, &settings.history_dir) {
        (Some(_), _) => PROFILE_INTERVAL,
        (None, Some(_)) => TICK,
        (None, None) => return Ok(()),
    };
    helper::spawn("nccl-disk", move || write(&own, interval)).map(drop)
}

fn write(state: &Weak<CommState>, interval: Duration) {
    let mut has_saved = false;
    let write_profile = || {
        let state = state.upgrade()?;
        if let Some(profile) = Features::find::<Profile>(&state) {
            // Waits and the watchdog report a fault of the GPU. While the driver may be blocked, the
            // progress thread's ticks are enough.
            let _ = match state.progress.may_be_blocked() {
                true => cuda::bind(&state.context),
                false => state.refresh_progress(),
            };
            profile.write_until(state.progress.passed());
        }
        Some((state.health.is_ready() && state.channel.is_history_wanted()).then(|| state.id()))
    };
    while let Some(failed) = exit::unless_exiting(write_profile).flatten() {
        if let Some(id) = failed.filter(|_| !std::mem::replace(&mut has_saved, true)) {
            save_healthy(&format!("communicator {id} failed on another rank"), |_| {
                true
            })
            .log();
        }
        std::thread::sleep(interval);
    }
}
