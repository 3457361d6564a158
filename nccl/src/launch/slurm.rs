//! Slurm's job steps and compressed lists.

use super::variables::{Variables, half_set};
use crate::types::launch_error::LaunchError;

/// Slurm numbers its batch, extern and interactive shells from here up.
const FIRST_SHELL_STEP: u32 = 0xffff_fff0;

/// Whether srun started this process. An sbatch or salloc shell has most of the variables too.
pub(super) fn in_step(variables: &Variables) -> bool {
    let step = variables
        .get("SLURM_STEP_ID")
        .and_then(|step| step.parse::<u32>().ok());
    variables.has("SLURM_STEP_NUM_TASKS") && step.is_none_or(|step| step < FIRST_SHELL_STEP)
}

pub(super) fn local_size(variables: &Variables, size: usize) -> Result<Option<usize>, LaunchError> {
    const COUNTS: &str = "SLURM_STEP_TASKS_PER_NODE";
    let Some(text) = variables.get(COUNTS) else {
        return Ok(None);
    };
    let runs = parse_counts(text)
        .ok_or_else(|| variables.invalid(COUNTS, "task counts such as `4(x2),3`"))?;
    let total: u128 = runs
        .iter()
        .map(|&(tasks, nodes)| u128::from(tasks) * u128::from(nodes))
        .sum();
    if total != size as u128 {
        return Err(variables.invalid(
            COUNTS,
            format!("counts that add up to SLURM_STEP_NUM_TASKS, {size}"),
        ));
    }
    let node = variables
        .number("SLURM_NODEID")?
        .ok_or_else(|| half_set(COUNTS, "SLURM_NODEID"))?;
    let tasks = tasks_on(&runs, node as u32);
    let tasks = tasks.ok_or_else(|| {
        variables.invalid("SLURM_NODEID", format!("a node of {COUNTS}, {text:?}"))
    })?;
    Ok(Some(tasks as usize))
}

/// From `--gpus-per-task`, as `2` or `a100:1,v100:1`, or `--tres-per-task`, as `cpu=4,gres/gpu=2`.
pub(super) fn gpus_per_task(variables: &Variables) -> Option<usize> {
    let (list, prefix) = match variables.get("SLURM_GPUS_PER_TASK") {
        Some(list) => (list, ""),
        None => (variables.get("SLURM_TRES_PER_TASK")?, "gres/gpu"),
    };
    let items = list.split(',').filter(|item| item.starts_with(prefix));
    let counts = items.map(|item| item.rsplit([':', '=']).next()?.trim().parse::<u16>().ok());
    let total: Option<usize> = counts.map(|count| count.map(usize::from)).sum();
    total.filter(|&total| total > 0)
}

/// Reads `4(x2),3` as runs of (tasks on a node, nodes).
fn parse_counts(text: &str) -> Option<Vec<(u32, u32)>> {
    let run = |run: &str| {
        let (tasks, nodes) = match run.split_once("(x") {
            Some((tasks, rest)) => (tasks, rest.trim_end().strip_suffix(')')?),
            None => (run, "1"),
        };
        Some((tasks.trim().parse().ok()?, nodes.trim().parse().ok()?))
    };
    text.split(',').map(run).collect()
}

fn tasks_on(runs: &[(u32, u32)], mut node: u32) -> Option<u32> {
    for &(tasks, nodes) in runs {
        if node < nodes {
            return Some(tasks);
        }
        node -= nodes;
    }
    None
}

/// Where the step's first node, which runs task 0, can listen.
pub(super) fn first_node_address(variables: &Variables) -> Option<String> {
    let host = first_host(variables.get("SLURM_STEP_NODELIST")?)?;
    let number = |name| variables.get(name)?.parse::<u32>().ok().map(u64::from);
    // Below the ports that Linux hands out by itself, and distinct for steps that start close in time.
    let port = 20_000 + (number("SLURM_JOB_ID")? * 31 + number("SLURM_STEP_ID")?) % 9_001;
    Some(format!("{host}:{port}"))
}

/// Reads `rack[2-3]n[07-09,11],login` as `rack2n07`.
fn first_host(list: &str) -> Option<String> {
    let mut host = String::new();
    let mut rest = list;
    loop {
        let (literal, tail) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host.push_str(literal.trim());
        let Some(tail) = tail.strip_prefix('[') else {
            break;
        };
        let (ranges, tail) = tail.split_once(']')?;
        let first = ranges.split([',', '-']).next()?.trim();
        first.parse::<u64>().ok()?;
        host.push_str(first);
        rest = tail;
    }
    (!host.is_empty()).then_some(host)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::net::tests::seeded;

    #[test]
    fn first_hosts() {
        for (list, host) in [
            ("a", "a"),
            ("a,b[1-2]", "a"),
            ("n[07-09,11],z", "n07"),
            ("r[2,4]n[1-3].lan", "r2n1.lan"),
        ] {
            assert_eq!(first_host(list).as_deref(), Some(host));
        }
        for list in ["", "n[1-", "n[]", "n[[1]"] {
            assert_eq!(first_host(list), None, "{list}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn compressed_counts_agree_with_plain_ones(counts in prop::collection::vec(1..4u32, 1..20)) {
            let runs = counts.chunk_by(|a, b| a == b).map(|run| match run.len() {
                1 => run[0].to_string(),
                nodes => format!("{}(x{nodes})", run[0]),
            });
            let runs = parse_counts(&runs.collect::<Vec<_>>().join(",")).unwrap();
            for node in 0..=counts.len() {
                prop_assert_eq!(tasks_on(&runs, node as u32), counts.get(node).copied());
            }
        }

        #[test]
        fn a_first_host_is_one_plain_name(list in r"[a-cé0-9,\[\]\- ]{0,20}") {
            prop_assert!(first_host(&list).is_none_or(|host| !host.is_empty() && !host.contains([',', '['])));
        }

        #[test]
        fn counts_have_one_run_for_each_item(text in r"[0-9x(), é]{0,12}") {
            prop_assert!(parse_counts(&text).is_none_or(|runs| runs.len() == text.split(',').count()));
        }
    }
}
