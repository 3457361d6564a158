//! Timing contenders in turn, and judging their ratios.

use std::fmt;
use std::time::Instant;

use crate::Result;

/// Microseconds for each unit of work, in each round.
pub struct Times(Vec<f64>);

/// Runs every contender once in each of `rounds`, after one round of warm-up. The order rotates, so
/// that none always follows the same one. `between` is not timed.
pub fn race<const N: usize>(
    rounds: usize,
    units: usize,
    between: impl Fn() -> Result,
    contenders: [&mut dyn FnMut() -> Result; N],
) -> Result<[Times; N]> {
    let mut times = [(); N].map(|()| Times(Vec::new()));
    for round in 0..=rounds {
        for turn in 0..N {
            let index = (round + turn) % N;
            between()?;
            let start = Instant::now();
            contenders[index]()?;
            let elapsed = start.elapsed().as_secs_f64() * 1e6 / units as f64;
            times[index].0.extend((round > 0).then_some(elapsed));
        }
    }
    between()?;
    Ok(times)
}

/// How our time is set against the other's, and the limit if there is one.
#[derive(Clone, Copy)]
pub enum Target {
    /// At most this many microseconds more.
    Extra(Option<f64>),
    /// At most this many times as long.
    Time(Option<f64>),
    /// At least this many times as fast.
    Speed(Option<f64>),
}

pub const HEADER: &str =
    "| Work | µs | Against | µs | Median (quartiles) | Target |\n|---|--:|---|--:|---|---|";

/// A line of the table.
pub fn row(
    work: impl fmt::Display,
    ours: &Times,
    against: &str,
    theirs: &Times,
    target: Target,
) -> String {
    let (compare, unit, bound, limit): (fn(f64, f64) -> f64, _, _, _) = match target {
        Target::Extra(limit) => (|ours, theirs| ours - theirs, " µs more", "≤", limit),
        Target::Time(limit) => (|ours, theirs| ours / theirs, "× the time", "≤", limit),
        Target::Speed(limit) => (|ours, theirs| theirs / ours, "× the speed", "≥", limit),
    };
    let pairs = ours
        .0
        .iter()
        .zip(&theirs.0)
        .map(|(&ours, &theirs)| compare(ours, theirs));
    let [low, median, high] = quartiles(pairs.collect());
    let verdict = limit.map_or_else(String::new, |limit| {
        let holds = if bound == "≥" {
            median >= limit
        } else {
            median <= limit
        };
        format!("{bound} {limit}{}", if holds { "" } else { " MISSED" })
    });
    let (ours, theirs) = (quartiles(ours.0.clone())[1], quartiles(theirs.0.clone())[1]);
    format!(
        "| {work} | {ours:.2} | {against} | {theirs:.2} | {median:.2}{unit} ({low:.2} to {high:.2}) | {verdict} |"
    )
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[(values.len() - 1) * quarter / 4])
}

/// This process's resident memory in KiB.
pub fn resident_kib() -> Result<i64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))
        .ok_or("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}
