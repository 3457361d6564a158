//! Changing the deadline of a communicator that is in use.

use std::time::Duration;

use crate::Comm;
use crate::values::settings::Choices;

impl Comm {
    /// Changes this rank's deadline, and starts it afresh; `None` or zero for no limit.
    ///
    /// Start-up is often far slower than any later step, so a job can be built with a long
    /// deadline and go on with a short one. Communicators made from this one start with the
    /// builder's. One that was built with no deadline has no watchdog, and does not gain one.
    ///
    /// ```no_run
    /// # fn example() -> nccl::Result<()> {
    /// let comm = nccl::Comm::from_env()?;
    /// comm.barrier()?;
    /// comm.set_timeout(std::time::Duration::from_secs(30));
    /// # Ok(()) }
    /// ```
    pub fn set_timeout(&self, timeout: impl Into<Option<Duration>>) {
        let chosen = Choices {
            timeout: Some(timeout.into()),
            ..Choices::default()
        };
        // Only reading the environment can fail, which a chosen timeout does not.
        self.lane
            .shared
            .set_deadline(chosen.timeout().ok().flatten());
    }
}
