//! Right results pass the check, and wrong ones do not.

use nccl_harness::{Result, Suite};

use crate::sweep::Sweep;

/// The rows of `-d all -o all` at one size and root.
const ALL_VARIANTS: usize = 12 * (3 * 6 + 6);

pub fn register(suite: &mut Suite) {
    suite.test("every_type_and_operator", every_type_and_operator);
    suite.test("one_wrong_bit_fails", one_wrong_bit_fails);
    for (name, test) in [
        (
            "odd_rank_counts_and_narrow_types",
            odd_rank_counts_and_narrow_types as fn() -> Result,
        ),
        ("every_way_to_launch", every_way_to_launch),
        (
            "a_call_that_does_nothing_fails",
            a_call_that_does_nothing_fails,
        ),
        ("unchecked_rows_say_so", unchecked_rows_say_so),
        ("one_failing_rank_ends_all", one_failing_rank_ends_all),
        ("old_nccl", old_nccl),
    ] {
        suite.test(name, test).emulator_only(crate::FEW_ON_A_GPU);
    }
}

fn every_type_and_operator() -> Result {
    let printed = Sweep::new("-d all -o all -b 20k -e 20k -n 1 -w 0")?.succeeds()?;
    // Of two fp8 types in three reductions.
    let operators_left_out = match &printed.out {
        out if out.contains("reducing fp8 needs") => 6,
        out if out.contains("# 1 rank") => 1,
        _ => 0,
    };
    printed.has_right_rows(ALL_VARIANTS - 2 * 3 * operators_left_out);
    Ok(())
}

fn one_wrong_bit_fails() -> Result {
    // The last element lies beyond the first piece that is copied to the host.
    let printed = Sweep::new("--corrupt -b 9M -e 9M -n 1 -w 0")?.ends_with(1)?;
    let n = printed.out.matches("#  Rank").count();
    assert_eq!(
        printed.columns(&[8, 12]),
        format!("{n} {n}, {n} {n}, {n} {n}, {n} {n}, 1 1, {n} {n}, 1 1, {n} {n}, {n} {n}")
    );
    printed
        .expect_stdout("# Out of bounds values : 2 FAILED")
        .expect_stderr(&format!("wrong in {} elements", 14 * n + 4));
    Ok(())
}

fn odd_rank_counts_and_narrow_types() -> Result {
    for (ranks, flags, rows) in [
        (1, "-o all", 3 * 6 + 6),
        (1, "all_reduce -t 1 -o all -d f8e5m2,int8", 5 + 6),
        (3, "-r all", 4 * 3 + 5),
        (3, "all_reduce -o all -d all", 12 * 6),
        (11, "all_reduce -o all -d f8e5m2,f8e4m3,int8", 3 * 6),
    ] {
        let sweep = Sweep::new(&format!("{flags} -b 9k -e 9k -n 1 -w 0"))?;
        sweep.gpus(ranks).succeeds()?.has_right_rows(rows);
    }
    Ok(())
}

fn every_way_to_launch() -> Result {
    for (flags, kinds) in [
        ("-z 1 -a 0", 1),
        ("-z 2 -a 2", 1),
        ("-z 3 -a 3 -m 2", 1),
        ("-G 2 -m 3 -c 2 -o mulsum -R all", 3),
        ("-g 2 -G 1 -R all", 3),
        ("-t 2 -g 2 -m 2 -R 2", 1),
    ] {
        let sweep = Sweep::new(&format!("{flags} -e 8k -f 1024 -n 3"))?;
        sweep.gpus(4).succeeds()?.has_right_rows(9 * 2 * kinds);
    }
    Ok(())
}

fn a_call_that_does_nothing_fails() -> Result {
    let sweep = Sweep::new("all_reduce -d int8 -b 4k -e 4k")?;
    let printed = sweep
        .env("NCCL_EMULATOR_FAIL", "ncclAllReduce=0")
        .ends_with(1)?;
    assert_eq!(printed.columns(&[8, 12]), "8192 8192");
    Ok(())
}

fn unchecked_rows_say_so() -> Result {
    let printed = Sweep::new("all_reduce -e 8 -c 0")?.succeeds()?;
    assert_eq!(
        printed.expect_stdout("not checked").columns(&[8, 12]),
        "N/A N/A"
    );
    Ok(())
}

fn one_failing_rank_ends_all() -> Result {
    let sweep = Sweep::new("all_reduce -e 1k")?.gpus(3);
    let printed = sweep
        .env("NCCL_EMULATOR_FAIL", "ncclAllReduce=3@100")
        .ends_with(1)?;
    let errors = printed.expect_stderr("ncclAllReduce").err.lines();
    assert_eq!(errors.filter(|line| line.starts_with("error:")).count(), 1);
    Ok(())
}

fn old_nccl() -> Result {
    let old = |flags| Sweep::new(flags).map(|sweep| sweep.env("NCCL_EMULATOR_VERSION", "2.12.12"));
    (old("-b 1k -e 1k -n 1 -d all -R all")?.succeeds()?)
        .expect_stdout("reducing fp8 needs")
        .expect_stdout("Asked for window memory, but this NCCL gave plain memory")
        .has_right_rows(3 * 10 + 6 * 12);
    old("all_reduce -d f8e4m3")?.refuses("reducing fp8 needs")
}
