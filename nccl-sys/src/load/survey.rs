//! What every place holds, for diagnosis.

use std::fmt;
use std::path::PathBuf;

use super::Library;
use crate::Version;

/// Looks in every place that [`load`](super::load) knows, past the one that it would take.
///
/// On Linux each library is opened in a child process, so none stays in this one, and a damaged
/// file cannot crash it. Which NCCL the process uses is neither decided nor changed.
pub fn survey() -> Survey {
    Survey {
        findings: super::mode::survey(),
    }
}

/// The result of [`survey`]. It prints as a table, with the winner marked.
#[derive(Clone, Debug)]
pub struct Survey {
    findings: Vec<Finding>,
}

impl Survey {
    /// Each place, in the order of the search.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The library that the process uses, or would use if it loaded one now.
    pub fn chosen(&self) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.chosen)
    }
}

/// What one place holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The place, such as `NCCL_RS_LIBRARY` or `system loader`.
    pub place: String,
    /// The library's file, if the place has a usable one.
    pub path: Option<PathBuf>,
    /// That library's version, or why there is none, in the loader's words where it gave any.
    pub version: Result<Version, String>,
    /// Whether this is the one that wins.
    pub chosen: bool,
}

impl Finding {
    pub(super) fn new(place: &str, held: Result<(PathBuf, Version), String>, chosen: bool) -> Self {
        let (path, version) = match held {
            Ok((path, version)) => (Some(path), Ok(version)),
            Err(reason) => (None, Err(reason)),
        };
        Self {
            place: place.to_owned(),
            path,
            version,
            chosen,
        }
    }

    /// The only finding when NCCL is linked.
    #[cfg(any(nccl_link = "static", nccl_link = "dynamic"))]
    pub(super) fn linked(place: &str) -> Self {
        let held = super::load()
            .map(Library::summary)
            .map_err(|error| error.to_string());
        Self::new(place, held.clone(), held.is_ok())
    }
}

impl Library {
    pub(super) fn summary(&self) -> (PathBuf, Version) {
        (self.path().to_owned(), self.version)
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |finding: &Finding| {
            let path = finding.path.clone().unwrap_or_default();
            let mark = if finding.chosen { " (chosen)" } else { "" };
            let held = finding
                .version
                .clone()
                .map(|version| format!("NCCL {version} at {}{mark}", path.display()));
            (finding.place.clone(), held.unwrap_or_else(|reason| reason))
        };
        f.write_str(
            nccl_search::report(&self.findings.iter().map(row).collect::<Vec<_>>()).trim_end(),
        )
    }
}
