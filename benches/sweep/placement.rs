//! Which ranks this process runs, on which threads and GPUs.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use nccl::Version;
use nccl::cudarc::driver::{CudaContext, CudaStream};
use nccl::launch::{Launch, Launcher};

use crate::options::Options;
use crate::variables::variable;
use crate::{Result, refuse};

const SHARING_SINCE: Version = Version::new(2, 30, 3);
const SHARING_SWITCH: &str = "NCCL_MULTI_RANK_GPU_ENABLE";
const MOST_RANKS_ON_A_GPU: usize = 8;
/// The thread blocks that ranks on one GPU divide, since all their kernels must run at once.
const SHARED_BLOCKS: usize = 64;

pub struct Placement {
    pub launch: Launch,
    /// This process's group, if the job is split.
    pub group: Option<usize>,
    pub threads: usize,
    pub gpus_per_thread: usize,
    /// The GPU of each of this process's ranks.
    devices: Vec<usize>,
    /// Why a lone GPU got a lone rank.
    pub note: Option<String>,
}

impl Placement {
    pub fn choose(options: &Options, launch: Launch, group: Option<usize>) -> Result<Self> {
        let gpus = nccl::device_count()?;
        let obstacle = obstacle_to_sharing()?;
        let is_free = launch.launcher() == Launcher::Alone && options.gpus_per_thread.is_none();
        let (threads, note) = match (options.threads, &obstacle) {
            (Some(threads), _) => (threads, None),
            _ if !is_free => (1, None),
            (None, Some(why)) if gpus == 1 => {
                let note = format!(
                    "One rank, whose collectives are only copies: there is one GPU, and {why}"
                );
                (1, Some(note))
            }
            _ => (gpus.max(2), None),
        };
        let gpus_per_thread = options.gpus_per_thread.unwrap_or(1);
        let own = threads * gpus_per_thread;
        let asked = format!(
            "-t {threads} -g {gpus_per_thread} makes {own} ranks, but this process sees {gpus} GPU(s)"
        );
        if own > gpus {
            if gpus_per_thread > 1 {
                return refuse(format!(
                    "{asked}. Ranks that share a GPU need a thread each: use -t alone"
                ));
            } else if let Some(why) = obstacle {
                return refuse(format!("{asked}, and {why}"));
            } else if own > gpus * MOST_RANKS_ON_A_GPU {
                return refuse(format!(
                    "{asked}. At most {MOST_RANKS_ON_A_GPU} ranks can share one"
                ));
            }
        }
        let first = first_gpu(&launch, own, gpus)?;
        Ok(Self {
            launch,
            group,
            threads,
            gpus_per_thread,
            devices: (first..first + own).map(|gpu| gpu % gpus).collect(),
            note,
        })
    }

    pub fn ranks(&self) -> usize {
        self.launch.size() * self.devices.len()
    }

    /// How many of this process's ranks are on its busiest GPU.
    pub fn sharers(&self) -> usize {
        self.devices
            .iter()
            .filter(|&&gpu| gpu == self.devices[0])
            .count()
    }

    /// Threads that share a GPU need settings that CUDA reads as it starts, and it had to start to
    /// count the GPUs. So this starts the program again, with those that the user has not set.
    pub fn restart_if_unprepared(&self) -> Result {
        if self.sharers() == 1 {
            return Ok(());
        }
        let blocks = (SHARED_BLOCKS / self.sharers()).to_string();
        let mut settings = vec![
            (SHARING_SWITCH, "1"),
            ("NCCL_MAX_CTAS", &blocks),
            // Streams that share a queue, and kernels that load late, wait for a peer's kernel.
            ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
            ("CUDA_MODULE_LOADING", "EAGER"),
        ];
        if self.launch.size() == 1 {
            settings.extend([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
        }
        settings.retain(|(name, _)| variable(name).is_none());
        if settings.is_empty() {
            return Ok(());
        }
        let mut again = Command::new(std::env::current_exe()?);
        let mut arguments = std::env::args_os();
        // The name of a link chooses the collective.
        let error = again
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments)
            .envs(settings)
            .exec();
        Err(format!("cannot restart with the settings for a shared GPU: {error}").into())
    }

    /// One for each of this process's ranks.
    pub fn new_streams(&self) -> Result<Vec<Arc<CudaStream>>> {
        let stream = |&device| {
            let context = CudaContext::new(device)?;
            // SAFETY: the context has no buffers yet, and each will be used on one stream only.
            unsafe { context.disable_event_tracking() };
            Ok(context.new_stream()?)
        };
        self.devices.iter().map(stream).collect()
    }
}

fn obstacle_to_sharing() -> Result<Option<String>> {
    let version = nccl::version()?;
    Ok(if version < SHARING_SINCE {
        Some(format!(
            "threads can share a GPU from NCCL {SHARING_SINCE}, while {version} is loaded"
        ))
    } else {
        let is_off = variable(SHARING_SWITCH).is_some_and(|value| value == "0");
        is_off.then(|| format!("{SHARING_SWITCH}=0 forbids sharing"))
    })
}

/// The processes of a host take its GPUs in turn, unless each sees only its own.
fn first_gpu(launch: &Launch, own: usize, gpus: usize) -> Result<usize> {
    if own == 1 {
        return Ok(launch.device()?);
    }
    if gpus <= own {
        return Ok(0);
    }
    let Some(local_rank) = launch.local_rank() else {
        return refuse("set LOCAL_RANK, which tells the GPUs that this process takes");
    };
    match launch.local_size().unwrap_or(local_rank + 1) {
        processes if processes * own > gpus => refuse(format!(
            "{processes} processes of {own} ranks need {} GPUs on this host, which has {gpus}. Lower -t or -g",
            processes * own
        )),
        _ => Ok(local_rank * own),
    }
}
