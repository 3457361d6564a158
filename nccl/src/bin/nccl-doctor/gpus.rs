//! The driver, and the GPUs that it shows. None of this makes a context.

use nccl::Error;
use nccl::cudarc::driver::result::device;
use nccl::cudarc::driver::sys::{self, CUcomputemode, CUdevice, CUdevice_attribute};
use serde_json::json;

use super::report::{Check, counted};

const COMPARE_WITH_SMI: &str = "see what `nvidia-smi` says. After a driver update, reboot. On an \
    NVSwitch machine, start nvidia-fabricmanager";

pub fn driver(count: &nccl::Result<usize>) -> Check {
    if let Err(error @ Error::NoDriver { .. }) = count {
        let fix =
            "make libcuda.so.1 loadable, and keep CUDA's `stubs` folder out of LD_LIBRARY_PATH";
        return Check::new("driver", "not found").problem(error, fix);
    }
    let mut code = 0;
    // SAFETY: the driver is loaded, and `code` is a valid place for an int.
    let _ = unsafe { sys::cuDriverGetVersion(&mut code) };
    let cuda = format!("{}.{}", code / 1000, code % 1000 / 10);
    let module = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
    let check = Check::new("driver", format!("supports CUDA {cuda}"))
        .details(module.lines().take(1))
        .data("cuda", cuda);
    match count {
        Ok(_) | Err(Error::NoGpu) => check,
        Err(error) => check.problem(error, COMPARE_WITH_SMI),
    }
}

pub struct Gpu {
    pub ordinal: usize,
    pub capability: (i32, i32),
    handle: CUdevice,
    name: String,
    mebibytes: usize,
    mode: i32,
}

impl Gpu {
    pub fn all(count: usize) -> nccl::Result<Vec<Self>> {
        (0..count).map(Self::describe).collect()
    }

    fn describe(ordinal: usize) -> nccl::Result<Self> {
        use CUdevice_attribute::*;
        let handle = device::get(ordinal as i32)?;
        // SAFETY: the driver has just given this handle.
        let attribute = |attribute| unsafe { device::get_attribute(handle, attribute) };
        Ok(Self {
            ordinal,
            capability: (
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            handle,
            name: device::get_name(handle)?,
            // SAFETY: as above.
            mebibytes: unsafe { device::total_mem(handle) }? >> 20,
            mode: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)?,
        })
    }

    fn architecture(&self) -> String {
        format!("sm_{}{}", self.capability.0, self.capability.1)
    }

    fn reaches(&self, peer: &Self) -> bool {
        let mut can = 0;
        // SAFETY: both handles are the driver's, and `can` is a valid place for an int.
        let _ = unsafe { sys::cuDeviceCanAccessPeer(&mut can, self.handle, peer.handle) };
        can != 0
    }
}

pub fn list(gpus: &nccl::Result<Vec<Gpu>>) -> Check {
    let gpus = match gpus {
        Ok(gpus) => gpus,
        Err(error) => return Check::new("gpus", "unreadable").problem(error, COMPARE_WITH_SMI),
    };
    let line = |gpu: &Gpu| {
        let Gpu {
            ordinal,
            name,
            mebibytes,
            ..
        } = gpu;
        format!(
            "GPU {ordinal}: {name}, {}, {mebibytes} MiB",
            gpu.architecture()
        )
    };
    let entry = |gpu: &Gpu| json!({ "name": gpu.name, "architecture": gpu.architecture(), "mebibytes": gpu.mebibytes });
    let mask = std::env::var_os("CUDA_VISIBLE_DEVICES");
    let mut check = Check::new("gpus", format!("{} visible", gpus.len()))
        .details(gpus.iter().map(line))
        .details(
            mask.iter()
                .map(|mask| format!("CUDA_VISIBLE_DEVICES is {mask:?}")),
        )
        .data("gpus", Vec::from_iter(gpus.iter().map(entry)));
    if gpus.is_empty() {
        let fix = match mask {
            Some(_) => "unset CUDA_VISIBLE_DEVICES, or name GPUs that exist",
            None => "get the driver working, and give the container or the job a GPU",
        };
        check = check.problem("NCCL needs a GPU", fix);
    }
    let prohibited = CUcomputemode::CU_COMPUTEMODE_PROHIBITED as i32;
    gpus.iter()
        .filter(|gpu| gpu.mode == prohibited)
        .fold(check, |check, gpu| {
            let message = format!("GPU {} prohibits compute work", gpu.ordinal);
            check.problem(message, "run `nvidia-smi -c DEFAULT` as root")
        })
}

pub fn peer_access(gpus: &[Gpu]) -> Check {
    if gpus.len() < 2 {
        return Check::skipped("peer_access", "it takes two GPUs");
    }
    let pairs = gpus
        .iter()
        .flat_map(|gpu| gpus[gpu.ordinal + 1..].iter().map(move |peer| (gpu, peer)));
    let (total, apart) = (
        pairs.clone().count(),
        Vec::from_iter(
            pairs
                .filter(|(gpu, peer)| !gpu.reaches(peer) || !peer.reaches(gpu))
                .map(|(gpu, peer)| vec![gpu.ordinal, peer.ordinal]),
        ),
    );
    let summary = format!("{} of {}", total - apart.len(), counted(total, "pair"));
    let check = Check::new("peer_access", summary).data("pairs_without", apart.clone());
    if apart.is_empty() {
        return check;
    }
    check.warning(
        format!("these pairs of GPUs talk through host memory, which is slower: {apart:?}"),
        "see `nvidia-smi topo -m`, and choose GPUs that share NVLink or a PCIe switch",
    )
}
