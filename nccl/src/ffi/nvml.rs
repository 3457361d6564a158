//! Asking the driver's management library how two GPUs are linked. Unlike CUDA, it also knows those that
//! are hidden from this process.

use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use libloading::Library;

type Device = *mut c_void;

const CAPABILITY_NVLINK: u32 = 2;

#[derive(Clone, Copy)]
pub(crate) enum Connection {
    NvLink,
    /// Of PCIe.
    OneSwitch,
    Switches,
    OneNumaNode,
    NumaNodes,
}

/// It is never unloaded or shut down, as with NCCL's own use of it.
pub(crate) struct Nvml(ManuallyDrop<Library>);

macro_rules! call {
    ($nvml:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let function = $nvml.0.get::<unsafe extern "C" fn($($type),*) -> u32>(stringify!($name));
        match function.map_err(|error| error.to_string())?($($argument),*) {
            0 => Ok(()),
            code => Err(format!("{} gave error {code}", stringify!($name))),
        }
    }};
}

impl Nvml {
    pub(crate) fn load() -> Result<Self, String> {
        // SAFETY: the library's initialisers have no preconditions, and that is the function's type.
        unsafe {
            let library = Library::new("libnvidia-ml.so.1").map_err(|error| error.to_string())?;
            let nvml = Self(ManuallyDrop::new(library));
            call!(nvml, nvmlInit_v2()).map(|()| nvml)
        }
    }

    fn device(&self, [domain, bus, device]: [i32; 3]) -> Result<Device, String> {
        let address =
            CString::new(format!("{domain:08x}:{bus:02x}:{device:02x}.0")).unwrap_or_default();
        let mut handle = null_mut();
        // SAFETY: that is the function's type, and `handle` is there to write to.
        unsafe {
            call!(self, nvmlDeviceGetHandleByPciBusId_v2(address.as_ptr() => *const c_char, &mut handle => *mut Device))
        }?;
        Ok(handle)
    }

    /// Between two different GPUs, by their PCI addresses.
    pub(crate) fn link(&self, one: [i32; 3], other: [i32; 3]) -> Result<Connection, String> {
        let (one, other, mut answer) = (self.device(one)?, self.device(other)?, 0);
        // SAFETY: those are the functions' types, the handles are NVML's, and `answer` is there to write to.
        unsafe {
            let asked = call!(self, nvmlDeviceGetP2PStatus(one => Device, other => Device, CAPABILITY_NVLINK => u32, &mut answer => *mut u32));
            if asked.is_ok() && answer == 0 {
                return Ok(Connection::NvLink);
            }
            call!(self, nvmlDeviceGetTopologyCommonAncestor(one => Device, other => Device, &mut answer => *mut u32))?;
        }
        Ok(match answer {
            ..=10 => Connection::OneSwitch,
            11..=20 => Connection::Switches,
            21..=40 => Connection::OneNumaNode,
            _ => Connection::NumaNodes,
        })
    }
}
