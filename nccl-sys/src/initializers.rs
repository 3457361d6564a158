//! The macros of `nccl.h` that bindgen cannot translate.
//!
//! Each versioned struct carries the size and version of this crate's layout, whichever NCCL is
//! loaded: the library uses the fields it knows and drops the rest without a word.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use crate::{
    NCCL_API_MAGIC, NCCL_VERSION_CODE, ncclCollConfig_t, ncclComm_t, ncclConfig_t,
    ncclEncryptionConfig_t, ncclEncryptionMode_t, ncclSimInfo_t,
};

/// Later releases put new `int` fields in a struct's padding, so padding must read as "unset".
const UNSET_PADDING: [u8; 4] = UNSET.to_ne_bytes();

const UNSET: c_int = NCCL_CONFIG_UNDEF_INT;

/// An integer option that is not set.
pub const NCCL_CONFIG_UNDEF_INT: c_int = c_int::MIN;

/// No communicator.
pub const NCCL_COMM_NULL: ncclComm_t = null_mut();

/// A pointer option that is not set.
pub const NCCL_CONFIG_UNDEF_PTR: *mut c_void = null_mut();

/// A `float` that NCCL has not filled in.
pub const NCCL_UNDEF_FLOAT: f32 = -1.0;

/// A communicator's options, all unset.
///
/// NCCL 2.14 to 2.16 refuse an unset `blocking`, so always set that to 0 or 1.
pub const NCCL_CONFIG_INITIALIZER: ncclConfig_t = ncclConfig_t {
    size: size_of::<ncclConfig_t>(),
    magic: NCCL_API_MAGIC,
    version: NCCL_VERSION_CODE,
    blocking: UNSET,
    cgaClusterSize: UNSET,
    minCTAs: UNSET,
    maxCTAs: UNSET,
    netName: null(),
    splitShare: UNSET,
    trafficClass: UNSET,
    commName: null(),
    collnetEnable: UNSET,
    CTAPolicy: UNSET,
    shrinkShare: UNSET,
    nvlsCTAs: UNSET,
    nChannelsPerNetPeer: UNSET,
    nvlinkCentricSched: UNSET,
    graphUsageMode: UNSET,
    numRmaCtx: UNSET,
    maxP2pPeers: UNSET,
    graphStreamOrdering: UNSET,
    launchOrderImplicit: UNSET,
    numRmaSig: UNSET,
    rmaEagerInit: UNSET,
    hostCftMode: UNSET,
    nvlsHostMode: UNSET,
    __bindgen_padding_0: UNSET_PADDING,
};

/// The default options of one collective.
pub const NCCL_COLLCONFIG_INITIALIZER: ncclCollConfig_t = ncclCollConfig_t {
    size: size_of::<ncclCollConfig_t>(),
    magic: NCCL_API_MAGIC,
    version: NCCL_VERSION_CODE,
    ext: null_mut(),
    minCTAs: UNSET,
    maxCTAs: UNSET,
    nvlsCTAs: UNSET,
    cgaClusterSize: UNSET,
    algSelection: null(),
    forceAlgSelection: 1,
    CTAPolicy: UNSET,
    userProfilerTag: 0,
    launchCompletionEvent: null_mut(),
};

/// What `ncclGroupSimulateEnd` expects to be given.
pub const NCCL_SIM_INFO_INITIALIZER: ncclSimInfo_t = ncclSimInfo_t {
    size: size_of::<ncclSimInfo_t>(),
    magic: 0x7468_5283,
    version: NCCL_VERSION_CODE,
    estimatedTime: NCCL_UNDEF_FLOAT,
    __bindgen_padding_0: UNSET_PADDING,
};

/// No encryption.
pub const NCCL_ENCRYPTION_CONFIG_INITIALIZER: ncclEncryptionConfig_t = ncclEncryptionConfig_t {
    size: size_of::<ncclEncryptionConfig_t>(),
    magic: NCCL_API_MAGIC,
    version: NCCL_VERSION_CODE,
    mode: ncclEncryptionMode_t::NCCL_ENCRYPTION_MODE_NONE.0 as _,
    __bindgen_padding_0: UNSET_PADDING,
    psk: null(),
};
