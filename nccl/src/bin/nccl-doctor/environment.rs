//! The launcher, the settings and shared memory.

use std::collections::BTreeMap;
use std::fs;

use nccl::Comm;
use nccl::launch::Launch;
use serde_json::json;

use super::report::{Check, counted};

#[path = "../../os/folder.rs"]
mod folder;
#[path = "../../os/variable.rs"]
mod variable;

/// Settings that are often left behind: the name, the value that matters (or any), and its cost.
const COSTLY: [(&str, Option<&str>, &str); 7] = [
    (
        "NCCL_P2P_DISABLE",
        Some("1"),
        "keeps GPUs from writing to each other directly",
    ),
    (
        "NCCL_SHM_DISABLE",
        Some("1"),
        "sends traffic within a host over the network",
    ),
    (
        "NCCL_IB_DISABLE",
        Some("1"),
        "keeps NCCL off InfiniBand and RoCE",
    ),
    (
        "NCCL_COMM_BLOCKING",
        Some("0"),
        "makes every call several times as costly",
    ),
    ("NCCL_ALGO", None, "overrides NCCL's tuning"),
    ("NCCL_PROTO", None, "overrides NCCL's tuning"),
    (
        "NCCL_COMM_ID",
        None,
        "gives all communicators one id, which rules out `regroup`",
    ),
];

/// Docker gives 64 MiB, which a few ranks use up.
const ENOUGH_SHARED_MEBIBYTES: u64 = 512;

pub fn launcher(launch: &nccl::Result<Launch>) -> Check {
    let launch = match launch {
        Ok(launch) => launch,
        Err(error) => {
            let fix =
                "correct or unset those variables, or choose a launcher with NCCL_RS_LAUNCHER";
            return Check::new("launcher", "unclear").problem(error, fix);
        }
    };
    let (name, rank, size) = (launch.launcher(), launch.rank(), launch.size());
    Check::new("launcher", format!("{name}, rank {rank} of {size}"))
        .data("launcher", name.to_string())
        .data("rank", rank)
        .data("size", size)
        .data("local_rank", launch.local_rank())
}

fn read_settings() -> BTreeMap<String, (String, String)> {
    let mut settings = nccl_search::settings::read();
    // Reports get pasted into public places.
    let is_secret = |name: &str| {
        ["SECRET", "TOKEN", "PASSWORD", "PSK", "_KEY"]
            .iter()
            .any(|word| name.contains(word))
    };
    for (name, (value, _)) in &mut settings {
        let has_login = value.contains("://") && value.contains('@');
        if is_secret(name) || has_login {
            *value = "(hidden)".into();
        }
    }
    settings
}

pub fn settings() -> Check {
    let settings = read_settings();
    let value = |name: &str| {
        settings
            .get(name)
            .map(|(value, _)| value.as_str())
            .filter(|value| !value.is_empty())
    };
    let values = BTreeMap::from_iter(settings.iter().map(|(name, (value, _))| (name, value)));
    let mut check = Check::new(
        "settings",
        format!("{} set", counted(settings.len(), "NCCL_* variable")),
    )
    .details(
        settings
            .iter()
            .map(|(name, (value, origin))| format!("{name}={value} (from {origin})")),
    )
    .data("variables", json!(values));
    check = match Comm::builder().effective_timeout() {
        Ok(Some(timeout)) => check
            .details([format!(
                "the deadline is {}",
                humantime::format_duration(timeout)
            )])
            .data("timeout_seconds", timeout.as_secs_f64()),
        Ok(None) => check.warning(
            "with no deadline, a job can hang in silence",
            "unset NCCL_RS_TIMEOUT",
        ),
        Err(error) => check.problem(error, "correct it, or unset it"),
    };
    for name in ["NCCL_RS_HISTORY_DIR", "NCCL_RS_PROFILE"] {
        if let Ok(Some(dir)) = variable::folder(name)
            && let Err(error) = folder::check_writable(&dir)
        {
            let message = format!(
                "{name} is {}, which cannot be written: {error}",
                dir.display()
            );
            check = check.problem(message, "name a folder that this user can write to");
        }
    }
    for (name, matters, cost) in COSTLY {
        if value(name).is_some_and(|value| matters.is_none_or(|matters| value == matters)) {
            check = check.warning(format!("{name} {cost}"), "unset it, unless you need it");
        }
    }
    let interfaces = interfaces();
    match value("NCCL_SOCKET_IFNAME") {
        Some(choice)
            if !interfaces.is_empty() && !interfaces.iter().any(|name| selects(choice, name)) =>
        {
            let fix = format!("unset it, or name one of {}", interfaces.join(", "));
            check.problem(
                format!("NCCL_SOCKET_IFNAME={choice} matches no network interface"),
                fix,
            )
        }
        _ => check,
    }
}

fn interfaces() -> Vec<String> {
    let table = fs::read_to_string("/proc/net/dev").unwrap_or_default();
    let name = |line: &str| Some(line.split_once(':')?.0.trim().to_owned());
    table.lines().filter_map(name).collect()
}

/// NCCL takes a list of prefixes. A leading `^` inverts it, and then `=` asks for whole names.
fn selects(choice: &str, interface: &str) -> bool {
    let list = choice.strip_prefix('^').unwrap_or(choice);
    let exact = list.strip_prefix('=');
    let mut names = exact
        .unwrap_or(list)
        .split(',')
        .filter_map(|entry| entry.split(':').next());
    let matches = |name: &str| {
        !name.is_empty() && interface.starts_with(name) && (exact.is_none() || interface == name)
    };
    names.any(matches) != choice.starts_with('^')
}

pub fn shared_memory() -> Check {
    const NAME: &str = "shared_memory";
    let fix =
        "start the container with `--shm-size=1g`, or mount a larger writable tmpfs at /dev/shm";
    let free = match free_shared_mebibytes() {
        Ok(free) => free,
        Err(error) => {
            return Check::new(NAME, "unusable")
                .problem(format!("writing to /dev/shm failed: {error}"), fix);
        }
    };
    let check =
        Check::new(NAME, format!("{free} MiB free in /dev/shm")).data("free_mebibytes", free);
    match free < ENOUGH_SHARED_MEBIBYTES {
        true => check.warning("several ranks on this host may run out of it", fix),
        false => check,
    }
}

fn free_shared_mebibytes() -> std::io::Result<u64> {
    // Ranks in containers can have one process id and one /dev/shm.
    let unique =
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
    let probe = format!("/dev/shm/nccl-doctor-{unique:x}");
    let mut file = fs::File::create_new(&probe)?;
    fs::remove_file(probe)?;
    std::io::Write::write_all(&mut file, b"?")?;
    let facts = rustix::fs::statvfs("/dev/shm")?;
    Ok(facts.f_bavail.saturating_mul(facts.f_frsize) >> 20)
}
