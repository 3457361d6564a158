//! Where in the user's source a call was made.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// Enough to reach the user's code from beneath `nccl` in a build with no inlining.
const MOST_FRAMES: usize = 48;
/// The first may be in a helper that both sides of a race share.
const MOST_LINES: usize = 3;

/// A call's return addresses. Only a report looks up their lines, which is slow.
#[derive(Clone)]
pub struct Caller(Arc<[usize]>);

impl Caller {
    pub fn here() -> Self {
        let (mut addresses, mut len) = ([0; MOST_FRAMES], 0);
        let note = |frame: &backtrace::Frame| {
            addresses[len] = frame.ip().addr();
            len += 1;
            len < MOST_FRAMES
        };
        // SAFETY: Linux's unwinder is thread-safe. The crate's lock would make the ranks take turns.
        unsafe { backtrace::trace_unsynchronized(note) };
        Self(addresses[..len].into())
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for &address in &*self.0 {
            backtrace::resolve(std::ptr::without_provenance_mut(address), |symbol| {
                let place = symbol.filename().zip(symbol.lineno());
                let place = place.filter(|(file, _)| is_the_users(file));
                lines.extend(place.map(|(file, line)| format!("{}:{line}", file.display())));
            });
        }
        lines.dedup();
        lines.truncate(MOST_LINES);
        lines
    }
}

/// Line tables alone name no function's crate, so this goes by the file.
fn is_the_users(file: &Path) -> bool {
    const LIBRARIES: [&str; 9] = [
        concat!(env!("CARGO_MANIFEST_DIR"), "/src/"),
        "/nccl/src/",
        "/nccl-rs/src/",
        "/nccl-candle/src/",
        "/cudarc/src/",
        "/checkouts/cudarc-",
        "/registry/src/",
        "/rustc/",
        "/rustlib/",
    ];
    let file = file.to_string_lossy();
    file.ends_with(".rs") && !LIBRARIES.iter().any(|folder| file.contains(folder))
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.lines()[..] {
            [] => f.write_str("at no line of yours that has debug information"),
            lines => write!(f, "at {}", lines.join("\n      from ")),
        }
    }
}
