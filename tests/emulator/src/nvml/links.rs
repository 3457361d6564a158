//! NVLink joins all devices, unless they are set to have only a PCIe host bridge in common.

use crate::boundary::{Handle, Ptr};
use crate::settings::SETTINGS;

const SUCCESS: u32 = 0;
const P2P_NOT_SUPPORTED: u32 = 5;
const HOST_BRIDGE: u32 = 30;

pub extern "C" fn nvmlInit_v2() -> u32 {
    SUCCESS
}

pub extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(_address: Ptr<u8>, out: Ptr<Handle>) -> u32 {
    out.set(1);
    SUCCESS
}

pub extern "C" fn nvmlDeviceGetP2PStatus(
    _: Handle,
    _: Handle,
    _capability: u32,
    out: Ptr<u32>,
) -> u32 {
    out.set(if SETTINGS.has_nvlink {
        SUCCESS
    } else {
        P2P_NOT_SUPPORTED
    });
    SUCCESS
}

pub extern "C" fn nvmlDeviceGetTopologyCommonAncestor(_: Handle, _: Handle, out: Ptr<u32>) -> u32 {
    out.set(HOST_BRIDGE);
    SUCCESS
}
