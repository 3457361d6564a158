//! `ncclResult_t`, the last error and the version.

use std::sync::atomic::{AtomicU8, Ordering};

use super::{Result, call, require};
use crate::boundary::{Handle, Ptr};
use crate::settings::SETTINGS;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const CUDA_ERROR: Self = Self(1);
    pub const SYSTEM_ERROR: Self = Self(2);
    pub const INTERNAL_ERROR: Self = Self(3);
    pub const INVALID_ARGUMENT: Self = Self(4);
    pub const INVALID_USAGE: Self = Self(5);
    pub const IN_PROGRESS: Self = Self(7);

    pub fn remote_error() -> Self {
        if SETTINGS.version >= 21304 {
            Self(6)
        } else {
            Self::SYSTEM_ERROR
        }
    }
}

impl From<crate::cuda::status::Status> for Status {
    fn from(status: crate::cuda::status::Status) -> Self {
        warn(&format!("a CUDA call failed with {status:?}"));
        Self::CUDA_ERROR
    }
}

static LAST_ERROR: [AtomicU8; 1024] = [const { AtomicU8::new(0) }; 1024];

pub fn warn(message: &str) {
    for (slot, byte) in LAST_ERROR.iter().zip(message.bytes().take(1023).chain([0])) {
        slot.store(byte, Ordering::Relaxed);
    }
}

pub fn refuse<T>(status: Status, message: &str) -> Result<T> {
    warn(message);
    Err(status)
}

pub extern "C" fn ncclGetLastError(_comm: Handle) -> *const AtomicU8 {
    LAST_ERROR.as_ptr()
}

pub extern "C" fn ncclGetErrorString(status: Status) -> *const std::ffi::c_char {
    let text = match status.0 {
        0 => c"no error",
        1 => c"unhandled cuda error",
        2 => c"unhandled system error",
        3 => c"internal error",
        4 => c"invalid argument",
        5 => c"invalid usage",
        6 => c"remote process exited",
        7 => c"operation in progress",
        8 => c"timeout",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

pub extern "C" fn ncclGetVersion(out: Ptr<i32>) -> Status {
    call("ncclGetVersion", || {
        require(!out.is_null(), "version is null").map(|()| out.set(SETTINGS.version))
    })
}
