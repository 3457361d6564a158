//! Jobs that `NCCL_TESTS_SPLIT` divides into groups.

use nccl_harness::{Result, Suite, why};
use serde_json::Value;

use crate::sweep::{Printed, Sweep};

const SPLIT: &str = "NCCL_TESTS_SPLIT";
const MASK: &str = "NCCL_TESTS_SPLIT_MASK";

pub fn register(suite: &mut Suite) {
    for (name, test) in [
        (
            "rules_make_the_groups",
            rules_make_the_groups as fn() -> Result,
        ),
        ("groups_run_every_collective", groups_run_every_collective),
        ("groups_may_differ_in_size", groups_may_differ_in_size),
        ("json_names_the_groups", json_names_the_groups),
    ] {
        suite.test(name, test).emulator_only(why::OTHER_MACHINE);
    }
}

/// What the first of four processes prints. All must end with `status`.
fn job(variables: &[(&str, &str)], flags: &str, status: i32) -> Result<Printed> {
    let folder = tempfile::tempdir()?;
    let meeting = format!("file://{}", folder.path().display());
    let process = |rank: usize| {
        let mut sweep = Sweep::new(&format!("-b 1k -e 1k -n 1 {flags}"))?.gpus(8);
        sweep.command.envs(variables.iter().copied());
        (sweep.env("NCCL_RS_RENDEZVOUS", &meeting))
            .env("WORLD_SIZE", 4)
            .env("RANK", rank)
            .env("LOCAL_RANK", rank)
            .ends_with(status)
    };
    std::thread::scope(|scope| {
        for rank in 1..4 {
            scope.spawn(move || process(rank).unwrap());
        }
        process(0)
    })
}

fn rules_make_the_groups() -> Result {
    for (variables, groups, count) in [
        (&[(MASK, "0x0")][..], "0 0 0 0", "64"),
        (&[(MASK, "0x7")], "0 1 2 3", "256"),
        // It is hexadecimal, and outranks the other.
        (&[(MASK, "10"), (SPLIT, "MOD 2")], "0 0 0 0", "64"),
        (&[(SPLIT, "AND 0b10")], "0 0 2 2", "128"),
        (&[(SPLIT, "or 0x1")], "1 1 3 3", "128"),
        (&[(SPLIT, "%2")], "0 1 0 1", "128"),
        (&[(SPLIT, "DIV 2")], "0 0 1 1", "128"),
    ] {
        let printed = job(variables, "all_gather", 0)?;
        let lines = printed.out.lines().filter(|line| line.contains(" Pid "));
        let found = Vec::from_iter(lines.filter_map(|line| line.split_whitespace().nth(4)));
        assert_eq!(found.join(" "), groups, "{variables:?}");
        assert_eq!(printed.has_right_rows(1).columns(&[1]), count);
    }
    Ok(())
}

fn groups_run_every_collective() -> Result {
    for (flags, label, rows) in [
        ("-z 1 --low-latency", "4 ranks on 4 GPUs, in 2 groups", 12),
        ("-t 2 -G 1", "8 ranks on 8 GPUs, in 2 groups", 9),
        ("-g 2 -R 2", "8 ranks on 8 GPUs, in 2 groups", 9),
    ] {
        let printed = job(&[(MASK, "1")], flags, 0)?;
        printed.expect_stdout(label).has_right_rows(rows);
    }
    // Each group's root counts.
    let printed = job(&[(MASK, "1")], "reduce --corrupt", 1)?;
    assert_eq!(printed.columns(&[8, 12]), "2 2");
    Ok(())
}

fn groups_may_differ_in_size() -> Result {
    let three_and_one = [(SPLIT, "DIV 3")];
    job(&three_and_one, "-r all", 0)?.has_right_rows(9);
    job(&three_and_one, "-r 1", 2)?.expect_stderr("the last rank is 0");
    Ok(())
}

fn json_names_the_groups() -> Result {
    let file = tempfile::NamedTempFile::new()?;
    let flags = format!("all_reduce -J {}", file.path().display());
    job(&[(SPLIT, "MOD 2")], &flags, 0)?;
    let document: Value = serde_json::from_reader(file)?;
    let numbers =
        ["/ranks", "/groups", "/devices/3/group"].map(|path| document.pointer(path)?.as_u64());
    assert_eq!(numbers, [4, 2, 1].map(Some));
    // Only for two ranks is the factor 1.
    let figures = &document["results"][0]["out_of_place"];
    assert_eq!(figures["bus_bw"], figures["alg_bw"]);
    Ok(())
}
