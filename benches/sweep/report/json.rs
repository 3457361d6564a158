//! The JSON document. Within a version, fields are added but never changed or removed.

use serde_json::{Value, json};

use super::{Row, Setting, mean_bus_bandwidth, memory_rankings};
use crate::machine::Device;
use crate::options::name;
use crate::sizes::Step;
use crate::timing::Measurement;

const VERSION: u32 = 1;

pub fn document(setting: Setting<'_>, rows: &[Row], notes: &[String]) -> Value {
    let machine = setting.machine;
    let device = |(rank, device): (usize, &Device)| {
        let group = machine.groups.of(rank);
        json!({ "rank": rank, "group": group, "device": device.ordinal, "name": device.name })
    };
    let checked = setting.options.checks > 0;
    json!({
        "format": "nccl-rs-sweep",
        "version": VERSION,
        "label": machine.label(),
        "nccl_version": machine.nccl.to_string(),
        "emulated": machine.emulated,
        "ranks": machine.ranks(),
        "groups": machine.groups.count(),
        "gpus": machine.gpus(),
        "devices": machine.devices.iter().enumerate().map(device).collect::<Value>(),
        "config": config(setting),
        "notes": notes,
        "results": rows.iter().map(result).collect::<Value>(),
        "fastest_memory": memory_rankings(rows).iter().map(|ranking| case(ranking[0])).collect::<Value>(),
        "nwrong": checked.then(|| rows.iter().map(Row::wrong).sum::<u64>()),
        "average_bus_bandwidth": mean_bus_bandwidth(rows),
    })
}

fn config(
    Setting {
        options,
        placement,
        plan,
        ..
    }: Setting<'_>,
) -> Value {
    let (step_bytes, step_factor) = match plan.sizes.step {
        Step::Bytes(bytes) => (Some(bytes), None),
        Step::Factor(factor) => (None, Some(factor)),
    };
    json!({
        "processes": placement.launch.size(),
        "nthreads": placement.threads,
        "ngpus": placement.gpus_per_thread,
        "minimum_bytes": plan.sizes.first,
        "maximum_bytes": plan.sizes.last,
        "step_bytes": step_bytes,
        "step_factor": step_factor,
        "warmup_iters": options.warmup_iters,
        "iterations": options.iters,
        "aggregated_iterations": options.agg_iters,
        "validation": options.checks,
        "run_cycles": options.cycles,
        "graph": options.replays,
        "blocking": options.blocking as u8,
        "average": options.average as u8,
    })
}

fn case(row: &Row) -> Value {
    let (redop, root) = row.redop_and_root();
    json!({
        "collective": name(row.case.variant.collective),
        "memory": name(row.memory),
        "size": row.case.bytes(),
        "count": row.case.count,
        "type": name(row.case.variant.number),
        "redop": redop,
        "root": root,
    })
}

fn result(row: &Row) -> Value {
    let run = |run: Measurement| {
        let figures = row.figures(run);
        json!({
            "time": figures.time,
            "cpu_time": run.cpu_seconds * 1e6,
            "alg_bw": figures.algorithm_bandwidth,
            "bus_bw": figures.bus_bandwidth,
            "nwrong": run.wrong,
        })
    };
    let mut result = case(row);
    result["low_latency"] = row.is_low_latency.into();
    result["path"] = row.path.map(|path| path.to_string()).into();
    result["out_of_place"] = run(row.out_of_place);
    result["in_place"] = run(row.in_place);
    result
}
