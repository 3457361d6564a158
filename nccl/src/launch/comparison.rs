//! Comparing the settings of the ranks that meet. No input or output happens here.

use std::fmt::Display;

use super::rank_settings::{VERSION, conflict, meaning, names};
use crate::types::agreement::{briefly, groups};
use crate::types::differences::Differences;
use crate::types::error::Result;
use crate::types::launch_error::LaunchError;
use crate::types::unique_id::UniqueId;

/// The most that is sent of a rank's settings, or of a comparison.
pub(super) const TEXT_BYTES: usize = 2032;

const MOST_VALUES: usize = 4;

const ERROR: char = 'E';
const WARNING: char = 'W';

const ADVICE: &str = "Give every rank the same. NCCL_RS_LIBRARY chooses the NCCL, variables also \
                      come from ~/.nccl.conf and /etc/nccl.conf, and Open MPI passes them to other \
                      hosts only with -x";

/// What the ranks differ in, as it is sent: empty, or `ERROR` or `WARNING` and then the lines.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Comparison(pub String);

impl Comparison {
    /// Takes each rank's settings in rank order, or `None` where it has another protocol.
    pub fn of<'a>(ranks: impl IntoIterator<Item = Option<&'a str>>) -> Self {
        let alike = groups(ranks);
        if let Some((_, ranks)) = alike.iter().find(|(settings, _)| settings.is_none()) {
            return Self(format!("{ERROR}{}", other_release(briefly(ranks))));
        }
        let (mut errors, mut warnings) = (Vec::new(), Vec::new());
        for name in names() {
            let values = distinct_values(name, &alike);
            if values.len() > 1 {
                let texts = Vec::from_iter(values.iter().map(|(value, _)| *value));
                match conflict(name, &texts) {
                    true => errors.push(describe(name, &values)),
                    false => warnings.push(describe(name, &values)),
                }
            }
        }
        let text = |kind, lines: Vec<String>| format!("{kind}{}", lines.join("\n"));
        Self(if !errors.is_empty() {
            let room = TEXT_BYTES - ADVICE.len() - 1;
            format!("{}\n{ADVICE}", cut(&text(ERROR, errors), room))
        } else if !warnings.is_empty() {
            cut(&text(WARNING, warnings), TEXT_BYTES).to_owned()
        } else {
            String::new()
        })
    }

    pub fn is_error(&self) -> bool {
        self.0.starts_with(ERROR)
    }

    /// Adds the warning to the id, or puts the error in place of the meeting's outcome.
    pub fn apply(&self, outcome: Result<UniqueId>) -> Result<UniqueId> {
        if let Some(lines) = self.0.strip_prefix(ERROR) {
            let differences = lines.to_owned();
            return Err(LaunchError::RanksDiffer { differences }.into());
        }
        let mut id = outcome?;
        if let Some(lines) = self.0.strip_prefix(WARNING) {
            let warning = format!(
                "the ranks differed when they met, which can make NCCL fail or hang:\n{lines}"
            );
            log::warn!("{warning}");
            id.differences = Differences(Some(warning.into()));
        }
        Ok(id)
    }
}

/// The `differences` of ranks that have different protocols.
pub(super) fn other_release(who: impl Display) -> String {
    format!(
        "    {who} came with another release of the crate `nccl`, whose protocol differs\n\
         Build all ranks with one release"
    )
}

/// The whole lines that fit `limit`.
pub(super) fn cut(text: &str, limit: usize) -> &str {
    if text.len() <= limit {
        return text;
    }
    let end = text.as_bytes()[..limit]
        .iter()
        .rposition(|&byte| byte == b'\n');
    &text[..end.unwrap_or(0)]
}

/// One spelling of each value that `name` has, with its ranks. It starts from groups of ranks that
/// are alike in all settings, since even a large job has few.
fn distinct_values<'a>(
    name: &str,
    alike: &[(Option<&'a str>, Vec<usize>)],
) -> Vec<(&'a str, Vec<usize>)> {
    let spelled = Vec::from_iter(alike.iter().filter_map(|(settings, ranks)| {
        // A meeting that was made by hand has no settings.
        let mut lines = settings.filter(|text| !text.is_empty())?.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        // A rank that has no NCCL gets a better error from its init.
        Some((value.or((name != VERSION).then_some(""))?, &ranks[..]))
    }));
    let meanings = groups(spelled.iter().map(|(value, _)| meaning(name, value)));
    let merge = |(_, same): (_, Vec<usize>)| {
        let mut ranks = Vec::from_iter(same.iter().flat_map(|&index| spelled[index].1).copied());
        ranks.sort_unstable();
        (spelled[same[0]].0, ranks)
    };
    meanings.into_iter().map(merge).collect()
}

fn describe(name: &str, values: &[(&str, Vec<usize>)]) -> String {
    let mut parts = Vec::from_iter(values.iter().take(MOST_VALUES).map(|(value, ranks)| {
        let value = if value.is_empty() { "not set" } else { value };
        format!("{value} on {}", briefly(ranks))
    }));
    if values.len() > MOST_VALUES {
        parts.push("something else on the others".into());
    }
    format!("    {name} is {}", parts.join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(name: &str, values: [&str; 2]) -> Option<char> {
        let ranks = values.map(|value| format!("{name}={value}\n"));
        Comparison::of(ranks.iter().map(|text| Some(&**text)))
            .0
            .chars()
            .next()
    }

    #[test]
    fn only_what_cannot_work_is_an_error() {
        for (name, values, expected) in [
            (VERSION, ["2.21.5", "2.22.3"], Some(WARNING)),
            (VERSION, ["2.22.3", "2.23.4"], Some(ERROR)),
            ("NCCL_PROTO", ["", "LL"], Some(ERROR)),
            ("NCCL_PROTO", ["^LL", "LL"], Some(ERROR)),
            ("NCCL_PROTO", ["^LL128", "simple,LL"], None),
            ("NCCL_PROTO", ["", "LL,LL128,Simple"], Some(WARNING)),
            ("NCCL_PROTO", ["", "^LL128"], Some(WARNING)),
            ("NCCL_ALGO", ["", "Ring"], Some(ERROR)),
            ("NCCL_ALGO", ["", "AllReduce:^NVLS"], Some(WARNING)),
            (
                "NCCL_ALGO",
                ["Ring;AllReduce:Tree", "ring;allreduce:tree;"],
                None,
            ),
            (
                "NCCL_ALGO",
                ["Ring;AllReduce:Tree", "Tree;AllReduce:Ring"],
                Some(ERROR),
            ),
            ("NCCL_BUFFSIZE", ["", "0x400000"], None),
            ("NCCL_BUFFSIZE", ["", "1048576"], Some(ERROR)),
            ("NCCL_MAX_CTAS", ["8", "16"], Some(WARNING)),
            ("NCCL_NET", ["socket", "Socket"], None),
            ("NCCL_SOCKET_IFNAME", ["eth0", "eth1"], None),
        ] {
            assert_eq!(kind(name, values), expected, "{name}: {values:?}");
        }
    }

    #[test]
    fn a_large_job_is_described_briefly() {
        let ranks = Vec::from_iter((0..1000).map(|rank| format!("NCCL_MAX_CTAS={}", rank % 5)));
        let text = Comparison::of(ranks.iter().map(|text| Some(&**text))).0;
        let start =
            "W    NCCL_MAX_CTAS is 0 on ranks 0, 5, 10, 15, 20, 25, 30, 35 and 192 more; 1 on";
        assert!(
            text.starts_with(start) && text.ends_with("on the others"),
            "{text}"
        );
    }
}
