//! The tables, in nccl-tests' columns. Every line that is not a row starts with `#`.

use nccl::AllReducePath;

use super::{Row, Setting, mean_bus_bandwidth};
use crate::buffers::Memory;
use crate::collective::Collective;
use crate::options::name;
use crate::sizes::Step;
use crate::timing::Measurement;

const WIDTHS: [usize; 13] = [10, 12, 8, 6, 6, 7, 6, 6, 6, 7, 6, 6, 6];

/// A cell that outgrows its column pushes the others along, and stays apart from them.
fn line(start: char, cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let cells = cells.into_iter().zip(WIDTHS);
    let cells: Vec<_> = cells
        .map(|(cell, width)| format!("{:>width$}", cell.as_ref()))
        .collect();
    format!("{start} {}\n", cells.join("  ").trim_end())
}

/// With as many of two decimals as fit.
fn fitted(value: f64, width: usize) -> String {
    let mut forms = [2, 1]
        .into_iter()
        .map(|decimals| format!("{value:.decimals$}"));
    forms
        .find(|form| form.len() <= width)
        .unwrap_or_else(|| format!("{value:.0}"))
}

/// nccl-tests names its program here, and scripts cut its output at these lines.
pub fn starting(collective: Collective) -> String {
    format!("# Collective test starting: {}_perf\n", name(collective))
}

pub fn preamble(
    Setting {
        options,
        placement,
        machine,
        plan,
    }: Setting<'_>,
) -> String {
    let step = match plan.sizes.step {
        Step::Bytes(bytes) => format!("{bytes}(bytes)"),
        Step::Factor(factor) => format!("{factor}(factor)"),
    };
    let mut text = format!(
        "# {}\n# nThread {} nGpus {} minBytes {} maxBytes {} step: {step} warmup iters: {} \
         iters: {} agg iters: {} validation: {} graph: {} blocking: {}\n#\n# Using devices\n",
        machine.label(),
        placement.threads,
        placement.gpus_per_thread,
        plan.sizes.first,
        plan.sizes.last,
        options.warmup_iters,
        options.iters,
        options.agg_iters,
        options.checks,
        options.replays,
        name(options.blocking),
    );
    for (rank, device) in machine.devices.iter().enumerate() {
        text += &format!(
            "#  Rank {rank:2} Group {:2} Pid {:6} on {:>10} device {:2} [{}] {}\n",
            machine.groups.of(rank),
            device.pid,
            device.host,
            device.ordinal,
            device.pci_address,
            device.name
        );
    }
    text
}

pub fn heading(
    collective: Collective,
    memory: Memory,
    is_low_latency: bool,
    Setting {
        options, machine, ..
    }: Setting<'_>,
) -> String {
    let time = if options.reports_cpu_time {
        "cputime"
    } else {
        "time"
    };
    let twice = |case: &[&'static str], run: &[&'static str]| line('#', [case, run, run].concat());
    format!(
        "#\n# {} in {} memory{}: {}\n#\n#{:>74}{:>31}\n{}{}",
        name(collective),
        name(memory),
        if is_low_latency {
            ", with low_latency"
        } else {
            ""
        },
        machine.label(),
        "out-of-place",
        "in-place",
        twice(
            &["size", "count", "type", "redop", "root"],
            &[time, "algbw", "busbw", "#wrong"]
        ),
        twice(
            &["(B)", "(elements)", "", "", ""],
            &["(us)", "(GB/s)", "(GB/s)", ""]
        ),
    )
}

fn case_cells(row: &Row) -> [String; 5] {
    let (case, (redop, root)) = (row.case, row.redop_and_root());
    [
        case.bytes().to_string(),
        case.count.to_string(),
        name(case.variant.number),
        redop,
        root.to_string(),
    ]
}

pub fn row(row: &Row, reports_cpu_time: bool) -> String {
    let absent = || "N/A".to_owned();
    let run_cells = |run: Measurement| {
        let figures = row.figures(run);
        [
            fitted(
                1e6 * if reports_cpu_time {
                    run.cpu_seconds
                } else {
                    run.seconds
                },
                7,
            ),
            fitted(figures.algorithm_bandwidth, 6),
            fitted(figures.bus_bandwidth, 6),
            run.wrong.map_or_else(absent, |wrong| wrong.to_string()),
        ]
    };
    line(
        ' ',
        case_cells(row)
            .into_iter()
            .chain(run_cells(row.out_of_place))
            .chain(run_cells(row.in_place)),
    )
}

pub fn footer(collective: Collective, rows: &[Row]) -> String {
    let wrong: u64 = rows.iter().map(Row::wrong).sum();
    let summary = match wrong {
        0 if rows.iter().all(|row| row.out_of_place.wrong.is_none()) => "OK (not checked)",
        0 => "OK",
        _ => "FAILED",
    };
    let mean = mean_bus_bandwidth(rows);
    format!(
        "# Out of bounds values : {wrong} {summary}\n# Avg bus bandwidth    : {mean:.4}\n#\n\
         # Collective test concluded: {}_perf\n",
        name(collective)
    )
}

pub fn fastest_memory(memory_rankings: &[Vec<&Row>]) -> String {
    let collective = |ranking: &Vec<&Row>| ranking[0].case.variant.collective;
    let mut text = String::new();
    for table in memory_rankings.chunk_by(|a, b| collective(a) == collective(b)) {
        text += &format!(
            "#\n# Fastest memory for {}, out of place\n",
            name(collective(&table[0]))
        );
        text += &line('#', ["size", "count", "type", "redop", "root", "fastest"]);
        for ranking in table {
            let time = |row: &Row| row.figures(row.out_of_place).time;
            let best = time(ranking[0]);
            let behind = |row: &&Row| format!("{} {:.2}x", name(row.memory), time(row) / best);
            let others: Vec<_> = ranking[1..].iter().map(behind).collect();
            let summary = format!(
                "{:10} {best:9.2} us  ({})",
                name(ranking[0].memory),
                others.join(", ")
            );
            text += &line('#', case_cells(ranking[0]).into_iter().chain([summary]));
        }
    }
    text
}

/// Each row that ran in this crate's kernels, beside the same in NCCL's.
pub fn beside_nccl(rows: &[Row]) -> String {
    let (plain, ours) = rows.split_at(rows.partition_point(|row| !row.is_low_latency));
    let mut text = String::new();
    for table in ours.chunk_by(|a, b| {
        (a.case.variant.collective, a.memory) == (b.case.variant.collective, b.memory)
    }) {
        let (collective, memory) = (
            name(table[0].case.variant.collective),
            name(table[0].memory),
        );
        let describe = |row: &Row| {
            let path = row.path.filter(|path| *path != AllReducePath::Nccl)?;
            let theirs = plain
                .iter()
                .find(|it| (it.case, it.memory) == (row.case, row.memory))?;
            let [time, theirs] = [row, theirs].map(|row| row.figures(row.out_of_place).time);
            let verdict = match row.out_of_place.wrong.map(|_| row.wrong()) {
                None => "not checked",
                Some(0) => "right",
                Some(_) => "WRONG",
            };
            let summary = format!(
                "{path:9} {time:9.2} us, NCCL {theirs:9.2} us: {:5.2}x the speed, {verdict}",
                theirs / time
            );
            Some(line('#', case_cells(row).into_iter().chain([summary])))
        };
        let lines = String::from_iter(table.iter().filter_map(describe));
        text += &format!(
            "#\n# low_latency beside NCCL for {collective} in {memory} memory, out of place\n"
        );
        text += &match lines.is_empty() {
            true => "# NCCL ran every size\n".into(),
            false => line('#', ["size", "count", "type", "redop", "root", "path"]) + &lines,
        };
    }
    text
}
