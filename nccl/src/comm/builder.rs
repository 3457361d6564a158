//! Options for a new communicator.

use std::path::PathBuf;
use std::time::Duration;

use super::config::Config;
use crate::state::settings::{Choices, Watchdog};
use crate::supervise::scope::Membership;
use crate::types::error::Result;

/// Options for new communicators.
///
/// An option that the loaded NCCL would drop without a word is an error when the communicator is
/// made. NCCL's own environment variables outrank its options; this crate's yield to the builder.
///
/// ```
/// # nccl_emulator::install(2).unwrap();
/// let comms = nccl::Comm::builder()
///     .timeout(std::time::Duration::from_secs(60))
///     .max_ctas(8)
///     .all_devices()?;
/// assert_eq!(comms.len(), nccl::device_count()?);
/// # Ok::<(), nccl::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[doc(alias = "ncclConfig_t")]
#[must_use]
pub struct CommBuilder {
    pub(crate) choices: Choices,
    pub(crate) config: Config,
    pub(crate) membership: Membership,
}

impl CommBuilder {
    /// How long any step may go without progress; `None` or zero for no limit.
    ///
    /// The default is `NCCL_RS_TIMEOUT`, or else ten minutes.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.choices.timeout = Some(timeout.into());
        self
    }

    /// What happens when the deadline passes outside this crate's waits. The default is
    /// `NCCL_RS_WATCHDOG`, or else [`Watchdog::Exit`].
    pub fn watchdog(mut self, watchdog: Watchdog) -> Self {
        self.choices.watchdog = Some(watchdog);
        self
    }

    /// Whether a collective that differs between ranks is refused before any launches it, where
    /// otherwise a wait finds it and aborts. All must choose alike.
    ///
    /// Each collective then blocks until the earlier work has finished and all ranks have
    /// arrived. The default is `NCCL_RS_CHECK`, or else off.
    pub fn check(mut self, check: bool) -> Self {
        self.choices.check = Some(check);
        self
    }

    /// The folder to which a failure writes the recent calls. The default is
    /// `NCCL_RS_HISTORY_DIR`, or else none.
    ///
    /// A failure writes the calls of all the process's communicators before it prints or logs anything, and
    /// the other ranks then write theirs. A mismatch that launched nothing writes only its own communicator's.
    /// A folder that cannot be written is a warning in the log when the communicator is made.
    pub fn history_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.choices.history_dir = Some(dir.into());
        self
    }

    /// Whether SIGTERM and ctrl-C write the recent calls to that folder too. The signal then does
    /// what it would have done, up to 2 s later. A handler that the program installs later must call the one
    /// that it replaces, as tokio's and signal-hook's do.
    ///
    /// The default is `NCCL_RS_HISTORY_ON_SIGNAL`, or else off.
    pub fn history_on_signal(mut self, saves: bool) -> Self {
        self.choices.history_on_signal = Some(saves);
        self
    }

    /// The folder to which each rank writes when its calls began and ended on the GPU, for
    /// `nccl-doctor` to read. The default is `NCCL_RS_PROFILE`, or else none.
    ///
    /// A folder that cannot be written is an error when the communicator is made.
    pub fn profile(mut self, dir: impl Into<PathBuf>) -> Self {
        self.choices.profile_dir = Some(dir.into());
        self
    }

    /// With `false`, NCCL launches from a thread of its own (NCCL 2.14).
    ///
    /// Calls still return only once their kernel is in the stream. They cost several times as
    /// much, but a launch that blocks on a peer can time out with an error.
    pub fn blocking(mut self, blocking: bool) -> Self {
        self.choices.nonblocking = !blocking;
        self
    }

    /// The deadline that a communicator built now would get, from this builder or the environment.
    ///
    /// # Errors
    /// If one of this crate's environment variables is needed and makes no sense.
    pub fn effective_timeout(&self) -> Result<Option<Duration>> {
        Ok(self.choices.resolve()?.timeout)
    }
}
