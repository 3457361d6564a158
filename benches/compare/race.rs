//! Timing contenders in turn, and judging their ratios.

use std::fmt;
use std::time::Instant;

use crate::Result;

/// Microseconds for each unit of work, in each round.
pub struct Times(Vec<f64>);

/// Runs every contender once in each round, after one round of warm-up, while `goes_on` says so of
/// the number of timed rounds. The order rotates and reverses, so that none is always first or
/// always follows the same one. `between` is not timed.
pub fn race<const N: usize>(
    goes_on: impl Fn(usize) -> bool,
    units: usize,
    between: impl Fn() -> Result,
    contenders: [&mut dyn FnMut() -> Result; N],
) -> Result<[Times; N]> {
    let mut times = [(); N].map(|()| Times(Vec::new()));
    for round in (0..).take_while(|&round| round == 0 || goes_on(round - 1)) {
        for turn in 0..N {
            let step = if round % 2 == 0 { turn } else { N - 1 - turn };
            let index = (round / 2 + step) % N;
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

pub const HEADER: &str = "| Work | µs | Against | µs | Median (quartiles) | Target | The same in C |\n|---|--:|---|--:|---|---|---|";

/// What is timed, and what it is set against.
pub struct Contest<'a> {
    pub work: &'a str,
    pub ours: &'a Times,
    pub against: &'a str,
    pub theirs: &'a Times,
    pub target: Target,
    /// Our technique written in C, which shows how much of a miss is the technique's.
    pub in_c: Option<&'a Times>,
}

impl Contest<'_> {
    /// The quartiles of the rounds' own ratios.
    fn against_theirs(&self, times: &Times) -> [f64; 3] {
        let compare = |(time, theirs): (&f64, &f64)| match self.target {
            Target::Extra(_) => time - theirs,
            Target::Time(_) => time / theirs,
            Target::Speed(_) => theirs / time,
        };
        quartiles(times.0.iter().zip(&self.theirs.0).map(compare).collect())
    }

    fn mark(&self, figure: f64) -> &'static str {
        match self.target {
            Target::Extra(Some(most)) | Target::Time(Some(most)) if figure > most => " MISSED",
            Target::Speed(Some(least)) if figure < least => " MISSED",
            _ => "",
        }
    }
}

/// A line of the table.
impl fmt::Display for Contest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, bound, limit) = match self.target {
            Target::Extra(limit) => (" µs more", "≤", limit),
            Target::Time(limit) => ("× the time", "≤", limit),
            Target::Speed(limit) => ("× the speed", "≥", limit),
        };
        let [ours, theirs] = [self.ours, self.theirs].map(|times| quartiles(times.0.clone())[1]);
        let [low, median, high] = self.against_theirs(self.ours);
        let verdict = limit.map(|limit| format!("{bound} {limit}{}", self.mark(median)));
        let in_c = self.in_c.map(|times| self.against_theirs(times)[1]);
        let in_c = in_c.map(|figure| format!("{figure:.2}{}", self.mark(figure)));
        write!(
            f,
            "| {} | {ours:.2} | {} | {theirs:.2} | {median:.2}{unit} ({low:.2} to {high:.2}) | {} | {} |",
            self.work,
            self.against,
            verdict.unwrap_or_default(),
            in_c.unwrap_or_default()
        )
    }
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
