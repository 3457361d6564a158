//! Ranks that differ in NCCL version, checking mode or variables.

use nccl_harness::{Result, Suite, why};

use crate::endpoint::Endpoint;
use crate::job::{Job, command};
use crate::rank_program::FLAG;

const CTAS: &str = "NCCL_MAX_CTAS is not set on rank 0; 8 on rank 1";

pub fn register(suite: &mut Suite) {
    let mut add = |kind: &'static str, name: &str, test: fn(&Endpoint) -> Result| {
        let name = format!("{kind}::differences::{name}");
        suite
            .test(name, move || test(&Endpoint::new(kind)))
            .emulator_only(why::OTHER_RELEASE);
    };
    for kind in Endpoint::KINDS {
        add(kind, "every_rank_gets_the_error", every_rank_gets_the_error);
        add(
            kind,
            "old_versions_give_a_warning",
            old_versions_give_a_warning,
        );
        add(
            kind,
            "a_rank_may_compare_nothing",
            a_rank_may_compare_nothing,
        );
    }
    add("file", "nccls_own_file_counts", nccls_own_file_counts);
    add(
        "file",
        "failures_quote_the_warning",
        failures_quote_the_warning,
    );
    add("file", "workarounds_are_logged", workarounds_are_logged);
}

/// Starts a rank for each program and its variables.
fn start<const N: usize>(endpoint: &Endpoint, ranks: [(&str, &str); N]) -> Result<Vec<Job>> {
    let start = |(rank, (program, variables)): (usize, (&str, &str))| {
        let variables = format!(
            "RANK={rank} LOCAL_RANK={rank} WORLD_SIZE={N} {variables} {}",
            endpoint.variables()
        );
        let variables = variables.split(' ').filter_map(|pair| pair.split_once('='));
        Job::start(
            command(std::env::current_exe()?)
                .args([FLAG, program])
                .envs(variables),
        )
    };
    ranks.into_iter().enumerate().map(start).collect()
}

fn all_say(jobs: Vec<Job>, parts: &[&str]) -> Result {
    for job in jobs {
        let output = job.success()?;
        assert!(parts.iter().all(|part| output.contains(part)), "{output}");
    }
    Ok(())
}

fn every_rank_gets_the_error(endpoint: &Endpoint) -> Result {
    let ranks = [
        ("sum", "NCCL_EMULATOR_VERSION=2.30.7 NCCL_RS_LOW_LATENCY=1"),
        ("sum", "NCCL_EMULATOR_VERSION=2.30.7 NCCL_PROTO=LL"),
        ("sum", "NCCL_EMULATOR_VERSION=2.15.5 NCCL_RS_CHECK=yes"),
    ];
    let expected = "the NCCL version is 2.30.7 on ranks 0-1; 2.15.5 on rank 2
    checking mode (NCCL_RS_CHECK) is 0 on ranks 0-1; 1 on rank 2
    the choice of this crate's own kernels (NCCL_RS_LOW_LATENCY, NCCL_RS_REPRODUCIBLE) is low_latency(true), reproducible(false) on rank 0; not set on ranks 1-2
    NCCL_PROTO is not set on ranks 0, 2; LL on rank 1\n";
    (start(endpoint, ranks)?.into_iter()).try_for_each(|job| job.failure(expected))
}

fn old_versions_give_a_warning(endpoint: &Endpoint) -> Result {
    let ranks = [
        ("sum", "NCCL_EMULATOR_VERSION=2.18.3"),
        ("sum", "NCCL_EMULATOR_VERSION=2.18.5"),
    ];
    let parts = ["log: WARN", "2.18.3 on rank 0; 2.18.5 on rank 1"];
    all_say(start(endpoint, ranks)?, &parts)
}

fn a_rank_may_compare_nothing(endpoint: &Endpoint) -> Result {
    for silent in [0, 1] {
        let mut ranks = [("sum", "NCCL_PROTO=LL"); 2];
        ranks[silent].0 = "sum_without_comparing";
        let mut jobs = start(endpoint, ranks)?;
        jobs.remove(silent).success()?;
        all_say(jobs, &["no differences"])?;
    }
    Ok(())
}

fn nccls_own_file_counts(endpoint: &Endpoint) -> Result {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, "# tuning\r\nNCCL_PROTO=^LL128\r\n")?;
    let from_file = format!("NCCL_CONF_FILE={}", file.path().display());
    let ranks = [("sum", "NCCL_PROTO=simple,ll"), ("sum", &from_file)];
    all_say(start(endpoint, ranks)?, &["no differences"])
}

fn failures_quote_the_warning(endpoint: &Endpoint) -> Result {
    let quoted = "\n  the ranks differed when they met, which can make NCCL fail or hang:\n    ";
    for (program, variables, cause) in [
        (
            "sum",
            "NCCL_EMULATOR_FAIL=ncclCommInitRankConfig=2",
            "ncclCommInitRankConfig failed",
        ),
        (
            "sum",
            "NCCL_EMULATOR_FAIL=ncclAllReduce=2",
            "ncclAllReduce failed",
        ),
        ("descendant_times_out", "", "timed out"),
    ] {
        let mut jobs = start(
            endpoint,
            [(program, variables), (program, "NCCL_MAX_CTAS=8")],
        )?;
        let (_, output) = jobs.remove(0).end()?;
        let error = output.rsplit("error: ").next().unwrap_or_default();
        assert!(error.contains(cause), "{output}");
        assert_eq!(
            error.matches(&format!("{quoted}{CTAS}")).count(),
            1,
            "{output}"
        );
    }
    Ok(())
}

fn workarounds_are_logged(endpoint: &Endpoint) -> Result {
    for (version, communicators) in [("2.18.1", 0), ("2.28.9", 3), ("2.29.7", 0)] {
        let variables = format!("NCCL_EMULATOR_VERSION={version}");
        let output = start(endpoint, [("three_communicators", &variables)])?
            .remove(0)
            .success()?;
        let lines = output.matches(" ScalingOnOneRank").count();
        assert_eq!(lines, communicators, "{output}");
    }
    Ok(())
}
