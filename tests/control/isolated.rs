//! Hosts in network namespaces of their own, which can be cut off, and a host with no `/dev/shm`.
//!
//! Each test runs again inside new namespaces, and there starts this program once for each rank.

use std::io::{BufRead, BufReader, Lines, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};
use std::time::Duration;

use nccl::ReduceOp::{Max, Sum};
use nccl::cudarc::driver::CudaContext;
use nccl::launch::FileRendezvous;
use nccl_harness::fixture::assert_says;
use nccl_harness::{Result, SIGCONT, SIGSTOP, Suite};

use crate::worlds::{DEADLINE, builder, pause};

/// The test to run inside the namespaces, or a rank's number.
const ROLE: &str = "NCCL_TEST_ISOLATED";
const FOLDER: &str = "NCCL_TEST_ISOLATED_FOLDER";
/// Each rank's.
const HOSTS: [usize; 4] = [0, 0, 1, 2];

const NETWORK: &str = "
    mount -t tmpfs none /run
    ip link add name switch up type bridge
    for host in 0 1 2; do
        ip netns add host$host
        ip link add name port$host master switch up type veth peer name eth0 netns host$host
        ip -n host$host address add 10.0.0.1$host/24 dev eth0
        ip -n host$host link set dev eth0 up
        ip -n host$host link set dev lo up
    done";

type Test = (&'static str, fn() -> Result);

const TESTS: [Test; 5] = [
    ("a_partition_that_heals_is_no_failure", a_partition_heals),
    (
        "both_sides_of_a_partition_fail_and_one_regroups",
        a_partition_lasts,
    ),
    ("a_stopped_host_resumes", a_stopped_host_resumes),
    (
        "a_stopped_host_is_left_behind",
        a_stopped_host_is_left_behind,
    ),
    ("a_host_needs_no_shared_memory", no_shared_memory),
];

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "--net"]);
    command
}

pub fn register(suite: &mut Suite) {
    let lacks_namespaces = || {
        let tried = unshare()
            .args(["sh", "-ec", NETWORK])
            .stderr(Stdio::null())
            .status();
        !tried.is_ok_and(|status| status.success())
    };
    for (name, _) in TESTS {
        let run = move |_| {
            let folder = tempfile::tempdir()?;
            let mut command = unshare();
            command
                .arg(std::env::current_exe()?)
                .env(ROLE, name)
                .env(FOLDER, folder.path());
            let output = command.output()?;
            match output.status.success() {
                true => Ok(()),
                false => Err(String::from_utf8_lossy(&output.stderr).into()),
            }
        };
        (suite.fault(format!("isolated::{name}"), run))
            .on("p2")
            .emulator_only("it gives each rank an emulated GPU")
            .not_if(
                "this machine allows no network namespaces, or lacks `ip`",
                lacks_namespaces,
            );
    }
}

pub fn run_if_asked() -> Option<ExitCode> {
    let role = std::env::var(ROLE).ok()?;
    match TESTS.iter().find(|(name, _)| *name == role) {
        Some((_, test)) => shell(NETWORK).and_then(|()| test()),
        None => serve(role.parse().ok()?),
    }
    .expect("the test passes");
    Some(ExitCode::SUCCESS)
}

fn shell(script: &str) -> Result {
    assert!(
        Command::new("sh").args(["-ec", script]).status()?.success(),
        "{script}"
    );
    Ok(())
}

/// Answers each line of its input with one of output.
fn serve(rank: usize) -> Result {
    nccl_emulator::install(HOSTS.len() as u8).map_err(|error| error.to_string())?;
    let place = FileRendezvous::new(Path::new(&std::env::var(FOLDER)?));
    let stream = CudaContext::new(rank)?.new_stream()?;
    let mut comm = builder().meet(stream.clone(), &place, rank, HOSTS.len())?;
    let mut x = stream.alloc_zeros::<u32>(1)?;
    for line in std::io::stdin().lines() {
        let outcome = match &*line? {
            "sum" => comm.all_reduce_scalar(1, Sum).map(|sum| sum.to_string()),
            "max" => comm.all_reduce_scalar(1, Max).map(|max| max.to_string()),
            // It finishes whatever the others do.
            "empty" => (comm.all_reduce_in_place(&mut x.slice_mut(..0), Sum))
                .and_then(|()| comm.synchronize())
                .map(|()| "done".into()),
            "hurry" => {
                comm.set_timeout(Duration::from_secs(2));
                Ok("done".into())
            }
            members => {
                let members = members
                    .split(' ')
                    .map(str::parse)
                    .collect::<std::result::Result<Vec<_>, _>>()?;
                comm.regroup(&members, &place)
                    .map(|new| std::mem::replace(&mut comm, new))
                    .map(|_| "done".into())
            }
        };
        println!(
            "{}",
            outcome
                .unwrap_or_else(|error| format!("error: {error}"))
                .replace('\n', " ")
        );
    }
    Ok(())
}

struct Ranks(Vec<(Child, Lines<BufReader<ChildStdout>>)>);

impl Ranks {
    fn start(hosts: [usize; 4]) -> Result<Self> {
        let mut ranks = Self(Vec::new());
        for (rank, host) in hosts.into_iter().enumerate() {
            let mut child = Command::new("nsenter")
                .args([
                    &format!("--net=/run/netns/host{host}"),
                    "timeout",
                    "--foreground",
                    "--signal=KILL",
                ])
                .arg((3 * DEADLINE).as_secs().to_string())
                .arg(std::env::current_exe()?)
                .envs([(ROLE, rank.to_string()), ("NCCL_HOSTID", host.to_string())])
                .env("NCCL_SOCKET_IFNAME", "eth0")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .process_group(0)
                .spawn()?;
            let lines = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
            ranks.0.push((child, lines));
        }
        ranks.ask(&[0, 1, 2, 3], "sum", &["4"]).map(|()| ranks)
    }

    fn tell(&mut self, ranks: &[usize], line: &str) -> Result {
        for &rank in ranks {
            writeln!(self.0[rank].0.stdin.as_ref().ok_or("no pipe")?, "{line}")?;
        }
        Ok(())
    }

    #[track_caller]
    fn expect(&mut self, ranks: &[usize], parts: &[&str]) -> Result {
        for &rank in ranks {
            let answer = self.0[rank].1.next().ok_or("a rank has ended")??;
            assert_eq!(
                answer.starts_with("error"),
                parts[0] == "error",
                "rank {rank}: {answer}"
            );
            assert_says(answer, parts);
        }
        Ok(())
    }

    #[track_caller]
    fn ask(&mut self, ranks: &[usize], line: &str, parts: &[&str]) -> Result {
        self.tell(ranks, line)?;
        self.expect(ranks, parts)
    }

    fn signal(&self, ranks: &[usize], signal: i32) {
        for &rank in ranks {
            // SAFETY: `killpg` has no preconditions. The child is not reaped, so the group is still its own.
            unsafe { libc::killpg(self.0[rank].0.id() as i32, signal) };
        }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.signal(&Vec::from_iter(0..self.0.len()), libc::SIGKILL);
        self.0.iter_mut().for_each(|(child, _)| drop(child.wait()));
    }
}

const ALL: &[usize] = &[0, 1, 2, 3];

fn a_partition_heals() -> Result {
    let mut ranks = Ranks::start(HOSTS)?;
    shell("ip link set dev port2 nomaster")?;
    ranks.tell(ALL, "empty")?;
    pause(2500);
    shell("ip link set dev port2 master switch")?;
    ranks.expect(ALL, &["done"])?;
    ranks.ask(ALL, "sum", &["4"])
}

fn a_partition_lasts() -> Result {
    let mut ranks = Ranks::start(HOSTS)?;
    ranks.ask(ALL, "hurry", &["done"])?;
    shell("ip link set dev port2 nomaster")?;
    ranks.tell(&[3], "empty")?;
    ranks.ask(&[0, 1, 2], "sum", &["error", "timed out"])?;
    ranks.expect(&[3], &["error", "no answer from rank 0"])?;
    ranks.ask(&[0, 1, 2], "0 1 2", &["done"])?;
    ranks.ask(&[0, 1, 2], "sum", &["3"])
}

fn a_stopped_host_resumes() -> Result {
    let mut ranks = Ranks::start(HOSTS)?;
    ranks.signal(&[0, 1], SIGSTOP);
    ranks.tell(ALL, "sum")?;
    pause(2500);
    ranks.signal(&[0, 1], SIGCONT);
    ranks.expect(ALL, &["4"])
}

/// It is the host through which the others talk.
fn a_stopped_host_is_left_behind() -> Result {
    let mut ranks = Ranks::start(HOSTS)?;
    ranks.ask(&[2, 3], "hurry", &["done"])?;
    ranks.signal(&[0, 1], SIGSTOP);
    ranks.ask(&[2, 3], "sum", &["error", "no answer from rank 0"])?;
    ranks.ask(&[2, 3], "2 3", &["done"])?;
    ranks.ask(&[2, 3], "sum", &["2"])?;
    ranks.signal(&[0, 1], SIGCONT);
    // The data of the others' cancelled call is still on its way to them.
    ranks.ask(&[0, 1], "sum", &["error", "timed out"])
}

fn no_shared_memory() -> Result {
    shell("mount -t tmpfs -o ro none /dev/shm")?;
    let mut ranks = Ranks::start([0; 4])?;
    ranks.tell(&[3], "max")?;
    ranks.tell(&[0, 1, 2], "sum")?;
    ranks.expect(
        ALL,
        &[
            "error",
            "the ranks made different calls",
            "rank 3: all_reduce_scalar(1 x i32, max)",
        ],
    )
}
