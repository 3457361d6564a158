//! Which ranks run where, alone and under a launcher.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use nccl_harness::{Result, Suite, skip, why};

use crate::sweep::Sweep;

const QUICK: &str = "all_reduce -e 8 -n 1";
const MPIRUN: &str =
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo -n 2";

pub fn register(suite: &mut Suite) {
    for (name, test) in [
        ("every_gpu_is_used", every_gpu_is_used as fn() -> Result),
        ("one_gpu_is_shared", one_gpu_is_shared),
        ("one_rank_where_sharing_fails", one_rank_where_sharing_fails),
        ("the_users_settings_stay", the_users_settings_stay),
        ("under_mpirun", under_mpirun),
    ] {
        suite.test(name, test).emulator_only(why::OTHER_MACHINE);
    }
}

fn every_gpu_is_used() -> Result {
    (Sweep::new(QUICK)?.gpus(3).succeeds()?)
        .expect_stdout("# EMULATED, not a measurement: 3 ranks on 3 GPUs")
        .expect_stdout("device  2");
    Ok(())
}

fn one_gpu_is_shared() -> Result {
    for (gpus, flags, label) in [
        (1, "", "2 ranks sharing one GPU"),
        (1, "-t 4", "4 ranks sharing one GPU"),
        (1, "-t 4 -G 2", "4 ranks sharing one GPU"),
        (2, "-t 3", "3 ranks sharing 2 GPUs"),
    ] {
        let sweep = Sweep::new(&format!("{QUICK} {flags}"))?;
        sweep
            .gpus(gpus)
            .succeeds()?
            .expect_stdout(label)
            .has_right_rows(1);
    }
    Sweep::new("-t 9")?.gpus(1).refuses("At most 8 ranks")
}

fn one_rank_where_sharing_fails() -> Result {
    for (name, value, why) in [
        (
            "NCCL_EMULATOR_VERSION",
            "2.28.9",
            "from NCCL 2.30.3, while 2.28.9 is loaded",
        ),
        (
            "NCCL_MULTI_RANK_GPU_ENABLE",
            "0",
            "NCCL_MULTI_RANK_GPU_ENABLE=0 forbids",
        ),
    ] {
        let printed = Sweep::new(QUICK)?.gpus(1).env(name, value).succeeds()?;
        printed
            .expect_stdout("1 rank on one GPU")
            .expect_stdout(why);
        Sweep::new("-t 2")?.gpus(1).env(name, value).refuses(why)?;
    }
    Ok(())
}

fn the_users_settings_stay() -> Result {
    // It prints more than a pipe holds, so it is still there when its environment is read.
    let mut sweep = Sweep::new("all_reduce -t 4 -b 4 -e 16k -i 4 -n 1 -c 0")?
        .gpus(1)
        .env("CUDA_DEVICE_MAX_CONNECTIONS", 16);
    let mut child = sweep
        .command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut lines = BufReader::new(child.stdout.take().ok_or("no pipe")?)
        .lines()
        .map_while(|line| line.ok());
    let rank = lines.find(|line| line.contains(" Pid ")).ok_or("no rank")?;
    let pid = rank.split_whitespace().nth(6).ok_or("no process id")?;
    let environment = std::fs::read(format!("/proc/{pid}/environ"));
    drop(lines);
    assert_eq!(child.wait()?.code(), Some(1), "a closed pipe ends it");
    let environment = environment?;
    for setting in [
        "NCCL_MULTI_RANK_GPU_ENABLE=1",
        "NCCL_MAX_CTAS=16",
        "CUDA_MODULE_LOADING=EAGER",
        "CUDA_DEVICE_MAX_CONNECTIONS=16",
    ] {
        let mut settings = environment.split(|&byte| byte == 0);
        assert!(
            settings.any(|found| found == setting.as_bytes()),
            "{setting}"
        );
    }
    Ok(())
}

fn under_mpirun() -> Result {
    let version = Command::new("mpirun").arg("--version").output();
    if !version.is_ok_and(|version| String::from_utf8_lossy(&version.stdout).contains("Open MPI")) {
        return skip("Open MPI's mpirun is not installed");
    }
    let launched = |flags| {
        Sweep::under(
            MPIRUN,
            &format!("--bench --emulate -b 4k -e 4k -n 2 {flags}"),
        )
    };
    for (flags, label) in [
        ("-z 1", "2 ranks on 2 GPUs"),
        ("-t 2 -G 1", "4 ranks on 4 GPUs"),
        ("-g 2 -R 2", "4 ranks on 4 GPUs"),
    ] {
        launched(flags)?
            .gpus(4)
            .succeeds()?
            .expect_stdout(label)
            .has_right_rows(9);
    }
    // Only the root receives, and it is not in the process that prints.
    let printed = launched("reduce -r 1 --corrupt")?.ends_with(1)?;
    assert_eq!(printed.columns(&[8, 12]), "1 1");
    launched("-g 2")?
        .gpus(3)
        .ends_with(2)?
        .expect_stderr("need 4 GPUs");
    Ok(())
}
