//! Keeps an output from replacing a file of another of our formats. `nccl-bench` compiles this
//! file too, through a link.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;

/// Sorted keys put `format` behind long lists.
const SEARCHED_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    History,
    Profile,
    Sweep,
    Report,
    Trace,
    Plot,
}

impl Format {
    /// It goes by marks and parses nothing, so that a file which was cut short is known too.
    fn of(text: &str) -> Option<Self> {
        let starts = [
            ("{\"displayTimeUnit\"", Self::Trace),
            ("<svg", Self::Plot),
            ("[ok] ", Self::Report),
            ("[warning] ", Self::Report),
            ("[problem] ", Self::Report),
        ];
        let values = [
            ("\"nccl-call-history\"", Self::History),
            ("\"nccl-profile\"", Self::Profile),
            ("\"nccl-rs-sweep\"", Self::Sweep),
            ("\"nccl-doctor-report\"", Self::Report),
        ];
        let starting = |text: &str, marks: &[(&str, Self)]| {
            let found = (marks.iter()).find(|(mark, _)| text.trim_start().starts_with(mark));
            found.map(|&(_, format)| format)
        };
        starting(text, &starts).or_else(|| starting(text.split_once("\"format\":")?.1, &values))
    }

    fn name(self) -> &'static str {
        match self {
            Self::History => "a call history",
            Self::Profile => "a profile",
            Self::Sweep => "a sweep's results",
            Self::Report => "a report of nccl-doctor",
            Self::Trace => "a trace",
            Self::Plot => "a plot",
        }
    }
}

/// Refuses a `path` that holds another format than the one that `flag` `writes`.
pub fn check(flag: &str, path: &Path, writes: Format) -> Result<(), String> {
    // Reading a pipe or a terminal would wait.
    if !path.is_file() {
        return Ok(());
    }
    match read_start(path).map(|start| Format::of(&String::from_utf8_lossy(&start))) {
        Ok(Some(found)) if found != writes => Err(refusal(flag, path, found.name())),
        Ok(_) => Ok(()),
        Err(error) => Err(refusal(flag, path, &format!("unreadable ({error})"))),
    }
}

pub fn refusal(flag: &str, path: &Path, what: &str) -> String {
    let path = path.display();
    format!(
        "{flag} would overwrite {path}, which is {what}. Put the name of a new file after {flag}"
    )
}

fn read_start(path: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    DecodeReaderBytes::new(File::open(path)?.take(SEARCHED_BYTES)).read_to_end(&mut start)?;
    Ok(start)
}
