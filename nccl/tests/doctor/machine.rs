//! Examining a machine.

use std::fs::File;
use std::io::Read;
use std::process::{Child, Command, Stdio};

use nccl_harness::{Result, Suite, skip};

use crate::{ROLE, Report, binary, embedded, needs_the_checkout, on_loopback};

pub fn register(suite: &mut Suite) {
    suite.test("a_healthy_machine_passes", a_healthy_machine_passes);
    suite.test("the_loaded_nccl_is_judged", the_loaded_nccl_is_judged);
    suite.test(
        "a_job_is_tested_across_its_ranks",
        a_job_is_tested_across_its_ranks,
    );
    suite.test(
        "a_rank_that_never_comes_is_named",
        a_rank_that_never_comes_is_named,
    );
    needs_the_checkout(suite.test("bad_settings_are_named", bad_settings_are_named));
    needs_the_checkout(suite.test("a_bad_timeout_is_refused", a_bad_timeout_is_refused));
    for (name, test) in [
        (
            "the_binary_never_emulates",
            the_binary_never_emulates as fn() -> Result,
        ),
        (
            "a_healthy_job_passes_under_mpirun",
            a_healthy_job_passes_under_mpirun,
        ),
        ("workarounds_are_listed", workarounds_are_listed),
        ("ranks_that_differ_are_named", ranks_that_differ_are_named),
        ("our_kernels_sizes_are_shown", our_kernels_sizes_are_shown),
        ("a_truncated_nccl_is_named", a_truncated_nccl_is_named),
        ("an_old_nccl_is_described", an_old_nccl_is_described),
        (
            "a_driver_with_no_gpu_is_a_problem",
            a_driver_with_no_gpu_is_a_problem,
        ),
        (
            "a_failed_all_reduce_is_a_problem",
            a_failed_all_reduce_is_a_problem,
        ),
        (
            "a_blocked_launch_still_gives_a_report",
            a_blocked_launch_still_gives_a_report,
        ),
    ] {
        suite
            .test(name, test)
            .emulator_only("it examines a machine that the emulator makes up");
    }
}

fn a_healthy_machine_passes() -> Result {
    let report = Report::of(&mut embedded()?)?;
    assert_eq!(report.0["ok"], true, "{:#}", report.0);
    report.expect("driver", "ok", &["supports CUDA 1"]);
    report.expect("launcher", "ok", &["no launcher, rank 0 of 1"]);
    let gpus = report.expect("gpus", "ok", &["sm_"])["gpus"]
        .as_array()
        .unwrap()
        .len();
    assert_eq!(report.expect("all_reduce", "ok", &[])["ranks"], gpus);

    let text = String::from_utf8(embedded()?.output()?.stdout)?;
    for line in [
        "[ok]      all reduce: right on",
        "peer access: ",
        "free in /dev/shm",
        "0 problems found",
    ] {
        assert!(text.contains(line), "{text}");
    }
    Ok(())
}

fn the_loaded_nccl_is_judged() -> Result {
    let report = Report::of(&mut embedded()?)?;
    let library = report.checks().find(|check| check["name"] == "library");
    let version = library.and_then(|check| check["data"]["version"].as_str());
    let version: nccl::Version = version.ok_or("no version")?.parse()?;
    let gives_up_windows = matches!(version.minor(), 27 | 28);
    let status = if gives_up_windows { "warning" } else { "ok" };
    report.expect("library", status, &["(chosen)", r#""chosen":true"#]);
    Ok(())
}

fn rank_of_two(rank: usize, folder: &tempfile::TempDir) -> Result<Command> {
    let mut command = embedded()?;
    command
        .envs([
            ("RANK", &*rank.to_string()),
            ("WORLD_SIZE", "2"),
            ("LOCAL_RANK", "0"),
        ])
        .env("NCCL_HOSTID", format!("host-{rank}"))
        .env(
            "NCCL_RS_RENDEZVOUS",
            format!("file://{}", folder.path().display()),
        )
        .env("NCCL_RS_JOB", "doctor");
    Ok(command)
}

fn a_job_is_tested_across_its_ranks() -> Result {
    let folder = tempfile::tempdir()?;
    let start = |rank| Ok(rank_of_two(rank, &folder)?.arg("--json").spawn()?);
    let ranks: Vec<Child> = (0..2).map(start).collect::<Result<_>>()?;
    for (rank, child) in ranks.into_iter().enumerate() {
        let report = Report::from_output(child.wait_with_output()?)?;
        assert_eq!(report.expect("launcher", "ok", &[])["rank"], rank);
        assert_eq!(report.expect("all_reduce", "ok", &[])["ranks"], 2);
        report.expect(
            "low_latency",
            "ok",
            &["because the ranks are on several hosts"],
        );
    }
    Ok(())
}

fn our_kernels_sizes_are_shown() -> Result {
    let report = Report::of(embedded()?.env("NCCL_RS_FORCE_PATH", "one-shot"))?;
    let data = report.expect(
        "low_latency",
        "ok",
        &[
            "bf16: one-shot to 2048 KiB, NCCL above",
            "all-gathers: one-shot to 4096 KiB",
        ],
    );
    assert_eq!(data["one_shot_bytes"], 2 << 20);
    assert_eq!(data["reduce_scatter_one_shot_bytes"], 4 << 20);
    let report = Report::of(embedded()?.env("NCCL_EMULATOR_FAIL", "ncclCommWindowRegister=2"))?;
    report.expect("low_latency", "warning", &["ncclCommWindowRegister"]);
    Ok(())
}

fn a_healthy_job_passes_under_mpirun() -> Result {
    let is_open_mpi = |name: &&str| {
        let banner = Command::new(name).arg("--version").output();
        banner.is_ok_and(|banner| banner.stdout.windows(5).any(|word| word == b"(Open"))
    };
    let Some(mpirun) = ["mpirun.openmpi", "mpirun"].into_iter().find(is_open_mpi) else {
        return skip("Open MPI is not installed");
    };
    let output = on_loopback(Command::new(mpirun))
        .args(["--allow-run-as-root", "--oversubscribe", "-n", "2"])
        .args(["--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"])
        .arg(std::env::current_exe()?)
        .env(ROLE, "doctor")
        .output()?;
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout)?;
    assert_eq!(text.matches("right on 2 ranks").count(), 2, "{text}");
    Ok(())
}

fn a_rank_that_never_comes_is_named() -> Result {
    let folder = tempfile::tempdir()?;
    let report = Report::of(rank_of_two(0, &folder)?.args(["--timeout", "1.5 S"]))?;
    report.expect(
        "all_reduce",
        "problem",
        &["meeting the other ranks", "rank 1"],
    );
    Ok(())
}

fn bad_settings_are_named() -> Result {
    let file = tempfile::NamedTempFile::new()?;
    let text =
        b"# r\xe9glage\nNCCL_ALGO=Ring\nNCCL_ALGO=Tree\nNCCL_P2P_DISABLE=1\nNCCL_RS_CHECK=1\n";
    std::fs::write(&file, text)?;
    let report = Report::of(binary().env("NCCL_CONF_FILE", file.path()).envs([
        ("NCCL_P2P_DISABLE", "0"),
        ("NCCL_RS_TIMEOUT", "soon"),
        ("NCCL_SOCKET_IFNAME", "=l"),
        ("NCCL_RS_SECRET", "hunter2"),
        ("NCCL_RS_MIRROR", "https://me:hunter2@mirror.invalid"),
        ("NCCL_RS_LIBRARY", "/no/such/libnccl.so.2"),
        ("RANK", "0"),
    ]))?;
    let parts = [
        "NCCL_RS_TIMEOUT is",
        "matches no network interface",
        "NCCL_ALGO overrides",
    ];
    let data = report.expect("settings", "problem", &parts);
    assert_eq!(data["variables"]["NCCL_P2P_DISABLE"], "0");
    assert_eq!(data["variables"]["NCCL_ALGO"], "Ring");
    assert!(data["variables"]["NCCL_RS_CHECK"].is_null());
    report.expect("library", "problem", &["/no/such/libnccl.so.2"]);
    report.expect("launcher", "problem", &["WORLD_SIZE"]);
    report.expect("all_reduce", "skipped", &[]);
    assert!(!report.0.to_string().contains("hunter2"));
    Ok(())
}

fn a_bad_timeout_is_refused() -> Result {
    for timeout in ["0", "soon", "1e99", "nan"] {
        let output = binary().args(["--timeout", timeout]).output()?;
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8(output.stderr)?.contains("give seconds"));
    }
    Ok(())
}

fn the_binary_never_emulates() -> Result {
    let report = Report::of(&mut binary())?;
    report.expect("gpus", "problem", &["0 visible"]);
    report.expect("all_reduce", "skipped", &[]);
    Ok(())
}

fn an_old_nccl_is_described() -> Result {
    let report = Report::of(embedded()?.env("NCCL_EMULATOR_VERSION", "2.14.3"))?;
    report.expect(
        "library",
        "problem",
        &["NCCL 2.14.3 has no code for GPU 0", "2.15.1"],
    );
    let missing = &report.expect("functions", "ok", &["from 2.18.1: ncclCommSplit"])["missing"];
    assert!(!missing.to_string().contains("ncclCommFinalize"));
    Ok(())
}

fn workarounds_are_listed() -> Result {
    let of = |version| Report::of(embedded()?.env("NCCL_EMULATOR_VERSION", version));
    of("2.15.1")?.expect("library", "ok", &["MisalignedLl128"]);
    of("2.28.9")?.expect(
        "library",
        "warning",
        &["a window acts as registered memory", "2.29.2 or later"],
    );
    Ok(())
}

fn ranks_that_differ_are_named() -> Result {
    for (name, status) in [("NCCL_BUFFSIZE", "problem"), ("NCCL_NTHREADS", "warning")] {
        let folder = tempfile::tempdir()?;
        let mut other = rank_of_two(1, &folder)?.env(name, "256").spawn()?;
        let report = Report::of(&mut rank_of_two(0, &folder)?);
        other.wait()?;
        report?.expect("all_reduce", status, &[name, "256 on rank 1"]);
    }
    Ok(())
}

fn a_truncated_nccl_is_named() -> Result {
    // The start of any ELF file will do, since it is never loaded.
    let (mut start, file) = (
        File::open(std::env::current_exe()?)?.take(8192),
        tempfile::NamedTempFile::new()?,
    );
    std::io::copy(&mut start, &mut file.as_file())?;
    let report = Report::of(binary().env("NCCL_RS_LIBRARY", file.path()))?;
    report.expect(
        "library",
        "problem",
        &[&format!("{} is truncated", file.path().display())],
    );
    Ok(())
}

fn a_driver_with_no_gpu_is_a_problem() -> Result {
    let variables = [("NCCL_EMULATOR_DEVICES", "0"), ("CUDA_VISIBLE_DEVICES", "")];
    let report = Report::of(embedded()?.envs(variables))?;
    report.expect("driver", "ok", &[]);
    report.expect("gpus", "problem", &["unset CUDA_VISIBLE_DEVICES"]);
    Ok(())
}

fn a_failed_all_reduce_is_a_problem() -> Result {
    for (injected, parts) in [
        (
            "ncclCommInitRankConfig=1",
            ["while making the communicator", "built for a CUDA"],
        ),
        (
            "ncclAllReduce=2",
            ["while connecting and launching", "ncclAllReduce failed"],
        ),
        // It reports success and does nothing.
        (
            "ncclAllReduce=0",
            ["wrong data", "element 0 on rank 0 is 1 but should be 3"],
        ),
    ] {
        let report = Report::of(embedded()?.env("NCCL_EMULATOR_FAIL", injected))?;
        report.expect("all_reduce", "problem", &parts);
    }
    Ok(())
}

fn a_blocked_launch_still_gives_a_report() -> Result {
    let folder = tempfile::tempdir()?;
    let mut idler = rank_of_two(1, &folder)?;
    let mut idler = idler.env(ROLE, "idler").stdin(Stdio::piped()).spawn()?;
    let report = Report::of(rank_of_two(0, &folder)?.arg("--timeout=3"));
    idler.wait()?;
    let parts = ["while connecting and launching", "blocked after 3s"];
    report?.expect("all_reduce", "problem", &parts);
    Ok(())
}
