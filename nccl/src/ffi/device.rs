//! What a GPU and its driver can do.

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute};

use super::cuda::{DriverResult, driver_function};

/// As 12050 for CUDA 12.5.
pub(crate) fn driver_version() -> DriverResult<i32> {
    let mut version = 0;
    // SAFETY: `version` is a number to write to.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version)
}

/// The GPU of the current context.
pub(crate) fn current() -> DriverResult<CUdevice> {
    let mut device = 0;
    // SAFETY: `device` is a number to write to.
    unsafe { sys::cuCtxGetDevice(&mut device) }.result()?;
    Ok(device)
}

pub(crate) fn major_capability(device: CUdevice) -> DriverResult<i32> {
    let name = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    attribute(device, name)
}

pub(crate) fn multiprocessors(device: CUdevice) -> DriverResult<usize> {
    let name = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    attribute(device, name).map(|count| count as usize)
}

/// Its domain, bus and device.
pub(crate) fn pci_address(device: CUdevice) -> DriverResult<[i32; 3]> {
    Ok([
        attribute(
            device,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
        )?,
        attribute(device, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
        attribute(
            device,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
        )?,
    ])
}

/// Whether it is on a switch that NVLS can use. Older drivers and cudarc's older bindings lack the
/// attribute.
pub(crate) fn has_multicast(device: CUdevice) -> bool {
    const MULTICAST_SUPPORTED: i32 = 132;
    type Get = unsafe extern "C" fn(*mut i32, i32, CUdevice) -> u32;
    let mut value = 0;
    // SAFETY: that is the function's type, and `value` is a number to write to.
    let status = unsafe {
        driver_function::<Get>("cuDeviceGetAttribute")
            .map(|get| get(&mut value, MULTICAST_SUPPORTED, device))
    };
    status == Some(0) && value != 0
}

pub(crate) fn total_memory(device: CUdevice) -> DriverResult<usize> {
    // SAFETY: a device is only a number, which the driver checks.
    unsafe { result::device::total_mem(device) }
}

pub(crate) fn uuid(device: CUdevice) -> DriverResult<[u8; 16]> {
    result::device::get_uuid(device).map(|uuid| bytemuck::cast(uuid.bytes))
}

/// `CUmemAccessDesc`, whose fields cudarc names differently for each CUDA version.
#[repr(C)]
pub(super) struct Access(sys::CUmemLocationType, CUdevice, pub sys::CUmemAccess_flags);

const _: () = assert!(size_of::<Access>() == size_of::<sys::CUmemAccessDesc>());

impl Access {
    pub(super) fn read_write(device: CUdevice) -> Self {
        Self(
            sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            device,
            sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        )
    }
}

pub(crate) fn has_pools(device: CUdevice) -> DriverResult<bool> {
    let name = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    Ok(attribute(device, name)? != 0)
}

fn attribute(device: CUdevice, name: CUdevice_attribute) -> DriverResult<i32> {
    // SAFETY: a device is only a number, which the driver checks.
    unsafe { result::device::get_attribute(device, name) }
}
