//! `nccl-doctor`, run as a user would.
//!
//! The binary never uses the emulator. To reach its all-reduce without a GPU, this test holds the
//! same source, and runs it in a child that installs the emulator first.

mod files;
mod histories;
mod machine;
mod profiling;
#[path = "../../src/bin/nccl-doctor/main.rs"]
mod program;
mod saving;
mod timeline;

use std::path::Path;
use std::process::{Command, ExitCode, Output, Stdio};

use nccl_harness::{Options, Result, Suite};
use serde_json::Value;

/// Makes a child the `doctor`, or an `idler` that joins the job and waits for its stdin to close.
/// [`saving::play`] has the other roles.
const ROLE: &str = "DOCTOR_TEST_ROLE";

fn main() -> ExitCode {
    if let Ok(role) = std::env::var(ROLE) {
        nccl_emulator::install_if_no_gpu();
        if role == "doctor" {
            program::main();
        } else if role != "idler" {
            saving::play(&role).unwrap();
        }
        let _comm = nccl::Comm::from_env().unwrap();
        std::io::stdin().lines().next();
        return ExitCode::SUCCESS;
    }
    let mut suite = Suite::new();
    machine::register(&mut suite);
    files::register(&mut suite);
    histories::register(&mut suite);
    profiling::register(&mut suite);
    saving::register(&mut suite);
    timeline::register(&mut suite);
    suite.run()
}

/// For tests that run the binary or read the samples, by their paths when this was built.
fn needs_the_checkout(test: &mut Options) {
    test.not_if("it needs the checkout in which it was built", || {
        let paths = [
            env!("CARGO_MANIFEST_DIR"),
            env!("CARGO_BIN_EXE_nccl-doctor"),
        ];
        !paths.iter().all(|path| Path::new(path).exists())
    });
}

fn on_loopback(mut command: Command) -> Command {
    command
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_IB_DISABLE", "1");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn binary() -> Command {
    on_loopback(Command::new(env!("CARGO_BIN_EXE_nccl-doctor")))
}

/// The doctor on this machine's GPUs, or on the emulator.
fn embedded() -> Result<Command> {
    let mut command = on_loopback(Command::new(std::env::current_exe()?));
    command.env(ROLE, "doctor");
    Ok(command)
}

/// A JSON report that agrees with its exit status, and gives a fix for each finding.
struct Report(Value);

impl Report {
    fn of(command: &mut Command) -> Result<Self> {
        Self::from_output(command.arg("--json").output()?)
    }

    fn from_output(output: Output) -> Result<Self> {
        let report: Value =
            serde_json::from_slice(&output.stdout).map_err(|_| format!("{output:?}"))?;
        assert_eq!(
            (&report["format"], &report["version"]),
            (&"nccl-doctor-report".into(), &1.into())
        );
        assert_eq!(output.status.code(), Some(i32::from(report["ok"] != true)));
        let report = Self(report);
        for finding in report
            .checks()
            .flat_map(|check| check["findings"].as_array().unwrap())
        {
            assert!(
                finding["fix"].as_str().is_some_and(|fix| !fix.is_empty()),
                "{finding}"
            );
        }
        Ok(report)
    }

    fn checks(&self) -> impl Iterator<Item = &Value> {
        self.0["checks"].as_array().unwrap().iter()
    }

    /// The check called `name`, which must have this status and mention all of `parts`.
    #[track_caller]
    fn expect(&self, name: &str, status: &str, parts: &[&str]) -> &Value {
        let check = self
            .checks()
            .find(|check| check["name"] == name)
            .unwrap_or(&Value::Null);
        assert_eq!(check["status"], status, "{name} in {:#}", self.0);
        assert!(status != "problem" || self.0["ok"] == false);
        for part in parts {
            assert!(
                check.to_string().contains(part),
                "{part:?} is not in {check:#}"
            );
        }
        &check["data"]
    }
}
