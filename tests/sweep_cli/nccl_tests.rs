//! What scripts that were written for nccl-tests rely on.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use nccl_harness::{Result, Suite, example_path};

use crate::sweep::Sweep;

pub fn register(suite: &mut Suite) {
    suite.test("the_lines_around_a_table", the_lines_around_a_table);
    for (name, test) in [
        ("cycles_repeat_the_sizes", cycles as fn() -> Result),
        ("cpu_time_leaves_out_the_wait", cpu_time),
        ("a_timeout_ends_a_stuck_run", timeout),
        ("one_rank_explains_its_zero", one_rank),
        ("a_link_names_the_collective", link),
        ("variables_apply_or_are_refused", variables),
    ] {
        suite.test(name, test).emulator_only(crate::FEW_ON_A_GPU);
    }
}

fn the_lines_around_a_table() -> Result {
    let printed = Sweep::new("alltoall sendrecv -b 1k -e 1k -p 1 -T 60")?.succeeds()?;
    let lines = || printed.out.lines();
    let marks = lines().filter_map(|line| line.strip_prefix("# Collective test "));
    assert_eq!(
        Vec::from_iter(marks).join(", "),
        "starting: alltoall_perf, concluded: alltoall_perf, starting: sendrecv_perf, concluded: sendrecv_perf"
    );
    let device = lines().find(|line| line.starts_with("#  Rank  0 Group  0 Pid "));
    let words = Vec::from_iter(device.ok_or("no device line")?.split_whitespace());
    let shape = words[11].replace(|c: char| c.is_ascii_hexdigit(), "x");
    assert_eq!(
        [words[7], words[9], &shape],
        ["on", "device", "[xxxx:xx:xx]"]
    );
    for row in printed.has_right_rows(2).rows() {
        assert!(row[9].parse::<f64>()? > 0.0, "{row:?}");
    }
    Ok(())
}

fn cycles() -> Result {
    let printed = Sweep::new("all_reduce -b 8 -e 16 -f 2 -N 3")?.succeeds()?;
    assert_eq!(printed.columns(&[0]), "8, 16, 8, 16, 8, 16");

    let mut endless = Sweep::new("all_reduce -b 8 -e 8 -n 1 -N 0")?.command;
    let mut child = endless
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let lines = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
    let rows = lines
        .map_while(std::io::Result::ok)
        .filter(|line| line.starts_with(' '));
    assert_eq!(rows.take(50).count(), 50);
    // It ends because nobody reads any more.
    assert_eq!(child.wait()?.code(), Some(1));
    Ok(())
}

fn cpu_time() -> Result {
    let file = tempfile::NamedTempFile::new()?;
    let sweep = Sweep::new("all_reduce -b 64k -e 64k -C 1 -J")?.arg(file.path());
    let printed = sweep.succeeds()?;
    let document: serde_json::Value = serde_json::from_reader(file)?;
    let figure = |name| {
        document["results"][0]["out_of_place"][name]
            .as_f64()
            .ok_or(name)
    };
    let shown: f64 = printed.expect_stdout(" cputime ").rows()[0][5].parse()?;
    assert!((shown - figure("cpu_time")?).abs() <= 0.5, "{document}");
    assert!(figure("cpu_time")? < figure("time")?, "{document}");
    Ok(())
}

/// Rank 0 is stopped in the middle of a run that never ends.
fn timeout() -> Result {
    let folder = tempfile::tempdir()?;
    let rank = |rank: usize| -> Result<Sweep> {
        let sweep = Sweep::new("all_reduce -T 1.5 -b 8 -e 8 -N 0")?;
        let meeting = format!("file://{}", folder.path().display());
        Ok(sweep
            .env("NCCL_RS_RENDEZVOUS", meeting)
            .env("WORLD_SIZE", 2)
            .env("RANK", rank)
            .env("LOCAL_RANK", rank))
    };
    let mut other = rank(0)?.command.stdout(Stdio::piped()).spawn()?;
    let (id, out) = (other.id(), other.stdout.take().ok_or("no output")?);
    // SAFETY: the child leads a process group, whose id is its own until it is waited for.
    let signal = move |signal| unsafe { libc::kill(-(id as i32), signal) };
    // The first row shows that both ranks are running.
    std::thread::spawn(move || {
        let mut lines = BufReader::new(out).lines().map_while(std::io::Result::ok);
        lines.find(|line| line.contains("float"));
        signal(libc::SIGSTOP);
        lines.count()
    });
    let ended = rank(1)?.ends_with(1);
    signal(libc::SIGKILL);
    other.wait()?;
    ended?.expect_stderr("timed out after 1.5s");
    Ok(())
}

fn one_rank() -> Result {
    let printed = Sweep::new("all_reduce -b 8 -e 8 -t 1")?.succeeds()?;
    assert_eq!(
        printed
            .expect_stdout("no data crosses a link")
            .columns(&[7]),
        "0.00"
    );
    Ok(())
}

fn link() -> Result {
    let folder = tempfile::tempdir()?;
    let called = |name| -> Result<Sweep> {
        let link = folder.path().join(name);
        std::os::unix::fs::symlink(example_path("sweep")?, &link)?;
        let mut command = std::process::Command::new(link);
        command.args("--bench --emulate -b 1k -e 1k".split(' '));
        Ok(Sweep { command }.env("NCCL_SOCKET_IFNAME", "lo"))
    };
    // On one GPU the sweep starts itself again.
    for (name, gpus, table) in [
        ("reduce_scatter_perf", 2, "starting: reduce_scatter_perf"),
        ("all_reduce_perf_mpi", 2, "starting: all_reduce_perf"),
        ("gather_perf", 1, "starting: gather_perf"),
    ] {
        let printed = called(name)?.gpus(gpus).succeeds()?;
        printed.has_right_rows(1).expect_stdout(table);
    }
    called("alltoallv_perf")?.refuses("alltoallv_perf stands for no collective")
}

fn variables() -> Result {
    for (name, value, why) in [
        ("NCCL_TESTS_DEVICE", "1", "CUDA_VISIBLE_DEVICES"),
        (
            "NCCL_TESTS_MIN_BW",
            "100",
            "NCCL_TESTS_MIN_BW is not supported",
        ),
        ("NCCL_TESTS_SPLIT_MASK", "seven", "a hexadecimal mask"),
        ("NCCL_TESTS_SPLIT", "8", "NCCL_TESTS_SPLIT is \"8\""),
        ("NCCL_TESTS_SPLIT", "XOR 1", "such as \"MOD 8\""),
        ("NCCL_TESTS_SPLIT", "MOD 0", "above 0"),
        ("NCCL_TESTS_SPLIT", "DIV 2é", "above 0"),
    ] {
        Sweep::new("-e 8")?.env(name, value).refuses(why)?;
    }
    // Scripts keep their own settings under the same prefix.
    let sweep = Sweep::new("reduce -e 8")?.env("NCCL_TESTS_VERSION", "2.13");
    (sweep.env("NCCL_TESTS_SPLIT", "MOD 2").succeeds()?)
        .expect_stdout("leaves this one's ranks together")
        .has_right_rows(1);
    Ok(())
}
