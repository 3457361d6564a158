//! This crate's own options for a communicator, and the environment variables that set them.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::os::variable::{self, parse_switch};
use crate::types::error::{Origin, Result};
use crate::types::paths::AllReducePath;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const READING: &str = "reading the environment";
const DURATIONS: &str = "seconds (`90`, `2.5`), a duration (`30s`, `10m`, `1h`), or `off`";

/// What happens when the deadline passes while the program is not in one of this crate's waits.
///
/// That is so when it is stuck in a plain CUDA wait or in a blocked NCCL launch.
///
/// The watchdog acts a quarter of the deadline after that has passed, but at least 0.5 s and at most 5 s after.
/// It does not disturb a graph capture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Watchdog {
    /// Print the diagnosis and end the process with status 124.
    #[default]
    Exit,
    /// Print the diagnosis and abort the communicator.
    ///
    /// A plain CUDA wait then **succeeds with garbage** in the buffers, so ask
    /// [`Comm::status`](crate::Comm::status) before using them. A blocked launch stays blocked.
    Abort,
    /// Print the diagnosis and keep waiting.
    Report,
    /// Do not watch. This crate's waits keep their deadline.
    Off,
}

/// What the program chose. The environment fills in the rest.
#[derive(Clone, Debug, Default)]
pub(crate) struct Choices {
    pub timeout: Option<Option<Duration>>,
    pub watchdog: Option<Watchdog>,
    pub check: Option<bool>,
    pub history_dir: Option<PathBuf>,
    pub history_on_signal: Option<bool>,
    pub profile_dir: Option<PathBuf>,
    pub sigterm_after: Option<Option<Duration>>,
    pub sigkill_after: Option<Option<Duration>>,
    pub nonblocking: bool,
    pub low_latency: Option<bool>,
    pub reproducible: Option<bool>,
    pub forced_path: Option<AllReducePath>,
    /// The mesh axes that lead to it, which name it.
    pub axes: Option<String>,
    /// Its ancestors', if the communicator has any.
    pub world_rank: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub timeout: Option<Duration>,
    pub watchdog: Watchdog,
    pub check: bool,
    pub history_dir: Option<PathBuf>,
    pub history_on_signal: bool,
    pub profile_dir: Option<PathBuf>,
    pub nonblocking: bool,
    pub sums: SumSettings,
    pub axes: Option<String>,
    pub world_rank: Option<usize>,
}

/// How all-reduces add. The ranks must agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SumSettings {
    pub low_latency: bool,
    pub reproducible: bool,
    /// A peer kernel to take wherever it fits, without timing it.
    pub forced_path: Option<AllReducePath>,
}

impl fmt::Display for SumSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            low_latency,
            reproducible,
            ..
        } = self;
        write!(
            f,
            "low_latency({low_latency}), reproducible({reproducible})"
        )?;
        (self.forced_path.iter()).try_for_each(|path| write!(f, ", force_path({path:?})"))
    }
}

impl Choices {
    pub(crate) fn timeout(&self) -> Result<Option<Duration>> {
        let timeout = chosen_or(self.timeout, "NCCL_RS_TIMEOUT", DURATIONS, parse_timeout)?;
        Ok(finite(timeout.unwrap_or(Some(DEFAULT_TIMEOUT))))
    }

    /// Until the other processes get SIGTERM, and then SIGKILL.
    pub(crate) fn delays_after_failure(&self) -> Result<[Option<Duration>; 2]> {
        let delay = |chosen, name, seconds| {
            let delay = chosen_or(chosen, name, DURATIONS, parse_delay)?;
            Result::<_>::Ok(delay.unwrap_or(Some(Duration::from_secs(seconds))))
        };
        Ok([
            delay(self.sigterm_after, "NCCL_RS_SIGTERM_AFTER", 1)?,
            delay(self.sigkill_after, "NCCL_RS_SIGKILL_AFTER", 10)?,
        ])
    }

    pub(crate) fn resolve(&self) -> Result<Settings> {
        let timeout = self.timeout()?;
        let check = switch(self.check, "NCCL_RS_CHECK")?.unwrap_or(false);
        let expected = "`exit`, `abort`, `report` or `off`";
        let watchdog = chosen_or(self.watchdog, "NCCL_RS_WATCHDOG", expected, parse_watchdog)?;
        let on_signal = switch(self.history_on_signal, "NCCL_RS_HISTORY_ON_SIGNAL")?;
        Ok(Settings {
            timeout,
            watchdog: timeout.map_or(Watchdog::Off, |_| watchdog.unwrap_or_default()),
            check,
            history_dir: folder(&self.history_dir, "NCCL_RS_HISTORY_DIR")?,
            history_on_signal: on_signal.unwrap_or(false),
            profile_dir: folder(&self.profile_dir, "NCCL_RS_PROFILE")?,
            nonblocking: self.nonblocking,
            sums: self.sums()?,
            axes: self.axes.clone(),
            world_rank: self.world_rank,
        })
    }

    fn sums(&self) -> Result<SumSettings> {
        let reproducible = switch(self.reproducible, "NCCL_RS_REPRODUCIBLE")?.unwrap_or(false);
        let expected = "`one-shot`, `two-shot`, `pipelined`, `direct` or `nccl`";
        let path = chosen_or(self.forced_path, "NCCL_RS_FORCE_PATH", expected, parse_path)?;
        let low_latency = switch(self.low_latency, "NCCL_RS_LOW_LATENCY")?
            .unwrap_or(reproducible || path.is_some())
            && path.is_none_or(AllReducePath::is_peer_kernel);
        Ok(SumSettings {
            low_latency,
            reproducible,
            forced_path: path.filter(|_| low_latency),
        })
    }
}

fn switch(chosen: Option<bool>, name: &str) -> Result<Option<bool>> {
    chosen_or(chosen, name, "`1` or `0`", parse_switch)
}

fn folder(chosen: &Option<PathBuf>, name: &str) -> Result<Option<PathBuf>> {
    match chosen {
        Some(_) => Ok(chosen.clone()),
        None => variable::folder(name).map_err(|problem| Origin::new(READING).invalid(problem)),
    }
}

fn parse_watchdog(text: &str) -> Option<Watchdog> {
    match text.trim_start_matches("watchdog::") {
        "exit" => Some(Watchdog::Exit),
        "abort" => Some(Watchdog::Abort),
        "report" => Some(Watchdog::Report),
        other => parse_switch(other).map(|on| if on { Watchdog::Exit } else { Watchdog::Off }),
    }
}

fn parse_path(text: &str) -> Option<AllReducePath> {
    match text.replace(['-', '_', ' '], "").as_str() {
        "oneshot" => Some(AllReducePath::OneShot),
        "twoshot" => Some(AllReducePath::TwoShot),
        "pipelined" => Some(AllReducePath::Pipelined),
        "direct" => Some(AllReducePath::Direct),
        "nccl" | "ordered" => Some(AllReducePath::Nccl),
        _ => None,
    }
}

/// Zero and a century both mean no limit. Longer would overflow an `Instant`.
pub(crate) fn finite(timeout: Option<Duration>) -> Option<Duration> {
    let finite = Duration::from_nanos(1)..Duration::from_secs(100 * 365 * 86_400);
    timeout.filter(|timeout| finite.contains(timeout))
}

/// What the program chose, or else what the variable says.
fn chosen_or<T>(
    chosen: Option<T>,
    name: &str,
    expected: &str,
    parse: fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    if chosen.is_some() {
        return Ok(chosen);
    }
    let raw = std::env::var_os(name).unwrap_or_default();
    let text = raw.to_string_lossy().trim().to_lowercase();
    if text.is_empty() {
        return Ok(None);
    }
    let refusal =
        || Origin::new(READING).invalid(format!("{name} is {raw:?}; set it to {expected}"));
    parse(&text).map(Some).ok_or_else(refusal)
}

fn parse_timeout(text: &str) -> Option<Option<Duration>> {
    parse_delay(text).map(|delay| delay.filter(|delay| !delay.is_zero()))
}

fn parse_delay(text: &str) -> Option<Option<Duration>> {
    match text.parse() {
        _ if matches!(text, "never" | "inf" | "infinite" | "-1") => Some(None),
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok().map(Some),
        Err(_) if parse_switch(text) == Some(false) => Some(None),
        Err(_) => humantime::parse_duration(text).ok().map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_parse_as_people_type_them() {
        for (text, seconds) in [
            ("2", 2.0),
            ("2.5", 2.5),
            ("1e3", 1e3),
            ("30s", 30.0),
            ("30 s", 30.0),
            ("500ms", 0.5),
            ("10m", 600.0),
            ("10 min", 600.0),
            ("1.5h", 5400.0),
        ] {
            assert_eq!(
                parse_timeout(text),
                Some(Some(Duration::from_secs_f64(seconds))),
                "{text}"
            );
        }
        for text in ["0", "0s", "off", "none", "inf", "-1"] {
            assert_eq!(parse_timeout(text), Some(None), "{text}");
        }
        for text in ["soon", "-5", "nan", "1,5", "1e99"] {
            assert_eq!(parse_timeout(text), None, "{text}");
        }
    }

    #[test]
    fn folders_parse_as_people_type_them() {
        let parse = |text: &str| variable::parse_folder("X", text.as_ref());
        for text in [
            "", " ", "0", "off", "OFF ", "false", "no", "None", "disabled",
        ] {
            assert_eq!(parse(text).unwrap(), None, "{text}");
        }
        let home = std::env::home_dir().unwrap();
        for (text, folder) in [
            ("./off", "./off".into()),
            (" Runs\r", "Runs".into()),
            ("~/a", home.join("a")),
            ("~a", "~a".into()),
        ] {
            assert_eq!(parse(text).unwrap(), Some(folder));
        }
        assert!(parse("1").unwrap_err().contains("such as `./1`"));
    }

    #[test]
    fn no_deadline_means_no_watchdog() {
        for timeout in [None, Some(Duration::ZERO), Some(Duration::MAX)] {
            let choices = Choices {
                timeout: Some(timeout),
                check: Some(false),
                ..Choices::default()
            };
            let settings = choices.resolve().unwrap();
            assert_eq!((settings.timeout, settings.watchdog), (None, Watchdog::Off));
        }
    }
}
