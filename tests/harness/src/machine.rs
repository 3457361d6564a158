//! Fits layouts to this machine's GPUs.

use cudarc::driver::CudaContext;
use nccl_emulator::has_gpu;
use nccl_sys::Version;

use crate::{Layout, Mode, Result, variable};

const THREADS_SHARE_SINCE: Version = Version::new(2, 30, 3);

/// How many real GPUs are visible.
pub fn gpu_count() -> usize {
    if has_gpu() {
        CudaContext::device_count().unwrap_or(0) as usize
    } else {
        0
    }
}

/// The layouts that cases run on.
///
/// # Errors
/// If `NCCL_TEST_LAYOUTS` is malformed.
pub fn layouts() -> Result<Vec<Layout>> {
    Ok(layouts_asked_for()?.unwrap_or_else(|| {
        let mut layouts = default_layouts();
        layouts.retain(|layout| why_unsupported(layout).is_none());
        layouts
    }))
}

pub(crate) fn default_layouts() -> Vec<Layout> {
    let processes = [1, 2, 3].map(Layout::processes);
    [processes, [2, 4, 8].map(Layout::threads)].concat()
}

pub(crate) fn layouts_asked_for() -> Result<Option<Vec<Layout>>> {
    let Some(text) = variable("NCCL_TEST_LAYOUTS") else {
        return Ok(None);
    };
    let mut layouts =
        Layout::parse_list(&text).map_err(|why| format!("NCCL_TEST_LAYOUTS: {why}"))?;
    layouts.sort();
    layouts.dedup();
    if layouts.is_empty() {
        Err("NCCL_TEST_LAYOUTS names no layout".into())
    } else {
        Ok(Some(layouts))
    }
}

/// Whether so many ranks can run as one host's, which may take an NCCL that lets them share a GPU.
pub fn fits_one_host(ranks: usize) -> bool {
    why_unsupported(&Layout::threads(ranks)).is_none()
}

/// Why this machine cannot run `layout`.
pub(crate) fn why_unsupported(layout: &Layout) -> Option<String> {
    if !has_gpu() || layout.mode == Mode::Processes || layout.ranks <= gpu_count() {
        return None;
    }
    let loaded = nccl_sys::load().ok()?.version();
    (loaded < THREADS_SHARE_SINCE).then(|| {
        format!("threads that share a GPU need NCCL {THREADS_SHARE_SINCE}, but {loaded} is loaded")
    })
}

/// How many devices the ranks of `layout` see. The emulator has one to spare, unless told otherwise.
pub(crate) fn devices(layout: &Layout) -> usize {
    if has_gpu() {
        return gpu_count();
    }
    let given = layout
        .env
        .iter()
        .rfind(|(name, _)| name == "NCCL_EMULATOR_DEVICES");
    given
        .and_then(|(_, count)| count.parse().ok())
        .unwrap_or(layout.ranks + 1)
}

/// The variables of the process whose first rank is `rank`.
pub(crate) fn environment(layout: &Layout, rank: usize) -> Vec<(String, String)> {
    let devices = devices(layout);
    let own = Layout::processes(0)
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_IB_DISABLE", 1)
        .env("NCCL_EMULATOR_DEVICES", devices);
    let own = match layout.mode {
        _ if layout.ranks <= devices => own,
        // NCCL takes each process for a host of its own.
        Mode::Processes => own.env("NCCL_HOSTID", "rank-{rank}"),
        // Every rank's kernel must fit on the GPU at once, and none may wait for another to load.
        Mode::Threads => own
            .env("NCCL_MULTI_RANK_GPU_ENABLE", 1)
            .env("NCCL_MAX_CTAS", (64 / layout.ranks).max(1))
            .env("CUDA_DEVICE_MAX_CONNECTIONS", 32)
            .env("CUDA_MODULE_LOADING", "EAGER"),
    };
    let divide = |value: String, by: usize| {
        value.replace(&format!("{{rank/{by}}}"), &(rank / by).to_string())
    };
    let fill = |(name, value): (String, String)| {
        let value = value.replace("{rank}", &rank.to_string());
        (name, (1..=layout.ranks).fold(value, divide))
    };
    [own.env, layout.env.clone()]
        .concat()
        .into_iter()
        .map(fill)
        .collect()
}

/// What all of this process's threads have used so far.
pub fn processor_time() -> std::time::Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: it only writes to `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    std::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
