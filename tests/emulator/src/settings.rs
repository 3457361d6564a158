//! The emulator's environment variables.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::boundary::violation;

pub struct Settings {
    pub devices: i32,
    /// As `ncclGetVersion` gives it.
    pub version: i32,
    /// How many unfinished launches a stream holds.
    pub queue_depth: usize,
    /// How long an abort goes on after it has cancelled the kernels.
    pub abort_time: Duration,
    /// What a rank's connections for messages take of its device's memory.
    pub connections_bytes: usize,
    /// A small send finishes without its receive, as NCCL's does if the connection has room.
    pub buffers_sends: bool,
    pub has_pools: bool,
    pub has_nvlink: bool,
    /// Loading a module waits for the device's work, and `cuMemAlloc` may wait for a peer's.
    pub driver_waits: bool,
    pub peer_stores: PeerStores,
    faults: Vec<Fault>,
}

/// What becomes of a kernel's stores to another device.
#[derive(Clone, Copy, PartialEq)]
pub enum PeerStores {
    Delivered,
    Lost,
    Garbled,
    Slow,
    /// NCCL gives no address for them.
    Unsupported,
}

/// Measured on an H100.
const QUEUE_DEPTH: usize = 1021;

struct Fault {
    function: String,
    status: u32,
    spared: u64,
    calls: AtomicU64,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    devices: setting("NCCL_EMULATOR_DEVICES", "4", |text| text.parse::<u8>().ok())
        .map_or(2, i32::from),
    version: setting("NCCL_EMULATOR_VERSION", "2.15.5", |text| {
        text.parse().ok().map(nccl_sys::Version::code)
    })
    .unwrap_or(nccl_sys::NCCL_VERSION_CODE as i32),
    queue_depth: setting("NCCL_EMULATOR_QUEUE", "8", |text| {
        text.parse().ok().filter(|&depth| depth > 0)
    })
    .unwrap_or(QUEUE_DEPTH),
    abort_time: setting("NCCL_EMULATOR_ABORT_MS", "500", |text| text.parse().ok())
        .map_or(Duration::ZERO, Duration::from_millis),
    connections_bytes: setting("NCCL_EMULATOR_CONNECTIONS_MIB", "600", |text| {
        text.parse::<u16>().ok()
    })
    .map_or(0, |mib| usize::from(mib) << 20),
    buffers_sends: is_on("NCCL_EMULATOR_BUFFERS_SENDS"),
    has_pools: !is_on("NCCL_EMULATOR_NO_POOLS"),
    has_nvlink: !is_on("NCCL_EMULATOR_NO_NVLINK"),
    driver_waits: is_on("NCCL_EMULATOR_DRIVER_WAITS"),
    peer_stores: setting("NCCL_EMULATOR_PEER_STORES", "lost", |text| match text {
        "lost" => Some(PeerStores::Lost),
        "garbled" => Some(PeerStores::Garbled),
        "slow" => Some(PeerStores::Slow),
        "unsupported" => Some(PeerStores::Unsupported),
        _ => None,
    })
    .unwrap_or(PeerStores::Delivered),
    faults: setting("NCCL_EMULATOR_FAIL", "ncclAllReduce=3", |text| {
        text.split(',').map(fault).collect()
    })
    .unwrap_or_default(),
});

impl Settings {
    /// Counts a call of `function`, and gives the status that it must fail with.
    pub fn injected_status(&self, function: &str) -> Option<u32> {
        let fault = self
            .faults
            .iter()
            .find(|fault| fault.function == function)?;
        (fault.calls.fetch_add(1, Ordering::Relaxed) >= fault.spared).then_some(fault.status)
    }
}

/// A variable's value, unless it is unset or blank.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

pub fn is_on(name: &str) -> bool {
    variable(name).as_deref() == Some("1")
}

fn setting<T>(name: &str, example: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let text = variable(name)?;
    parse(&text).or_else(|| violation!("{name} is {text:?}, but should look like {example}"))
}

fn fault(text: &str) -> Option<Fault> {
    let (function, rest) = text.trim().split_once('=')?;
    let (status, spared) = rest.split_once('@').unwrap_or((rest, "0"));
    nccl_sys::since(function)?;
    Some(Fault {
        function: function.to_owned(),
        status: status.parse().ok()?,
        spared: spared.parse().ok()?,
        calls: AtomicU64::new(0),
    })
}
