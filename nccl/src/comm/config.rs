//! NCCL's configuration struct, and the values of its fields.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::sync::Arc;

use nccl_sys::{NCCL_CONFIG_INITIALIZER, Version, ncclConfig_t};
use nccl_sys::{ncclHostCftMode_t as Cft, ncclNvlsHostMode_t as Nvls};

use crate::ffi::nccl::Caller;
use crate::types::error::Result;
use crate::workarounds::variables::Variables;

/// How NCCL trades speed against the share of the GPU that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CtaPolicy {
    /// The fastest collectives.
    #[doc(alias = "NCCL_CTA_POLICY_DEFAULT")]
    Default = nccl_sys::NCCL_CTA_POLICY_DEFAULT as isize,
    /// Fewer thread blocks where that costs little.
    #[doc(alias = "NCCL_CTA_POLICY_EFFICIENCY")]
    Efficiency = nccl_sys::NCCL_CTA_POLICY_EFFICIENCY as isize,
    /// Copy engines in place of thread blocks where possible (NCCL 2.28).
    #[doc(alias = "NCCL_CTA_POLICY_ZERO")]
    Zero = nccl_sys::NCCL_CTA_POLICY_ZERO as isize,
}

/// How the program will use CUDA graphs with a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GraphUsage {
    /// Not at all.
    None = 0,
    /// One graph.
    One = 1,
    /// Several graphs, or graphs beside direct calls.
    Mixed = 2,
}

/// Whether NCCL sets up its host-side CFT support.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ncclHostCftMode_t")]
#[non_exhaustive]
pub enum HostCftMode {
    /// `ncclHostCftEnable`.
    Enable = Cft::ncclHostCftEnable.0 as isize,
    /// `ncclHostCftDisable`.
    Disable = Cft::ncclHostCftDisable.0 as isize,
    /// `ncclHostCftFallback`.
    Fallback = Cft::ncclHostCftFallback.0 as isize,
}

/// Which host-side parts of NVLink SHARP NCCL may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ncclNvlsHostMode_t")]
#[non_exhaustive]
pub enum NvlsHostMode {
    /// All.
    Enable = Nvls::ncclNvlsHostModeEnable.0 as isize,
    /// All but the transport and its use of registered buffers.
    DisableTransport = Nvls::ncclNvlsHostModeDisableTransport.0 as isize,
    /// All but multimem in symmetric kernels and copy engines.
    DisableSymmetricMultimem = Nvls::ncclNvlsHostModeDisableSymmetricMultimem.0 as isize,
    /// None.
    Disable = Nvls::ncclNvlsHostModeDisable.0 as isize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Setting {
    /// How an error names the option.
    pub title: &'static str,
    pub since: Version,
    pub value: i64,
    pub field: fn(&mut ncclConfig_t) -> &mut c_int,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Config {
    pub(super) settings: BTreeMap<&'static str, Setting>,
    pub(super) net_name: Option<String>,
    pub(super) name: Option<String>,
}

/// A filled-in struct with the strings that it points to.
pub(crate) struct RawConfig {
    raw: ncclConfig_t,
    _net_name: Option<Arc<CString>>,
    pub name: Option<Arc<CString>>,
}

// SAFETY: the struct's only pointers are to the strings that this value owns.
unsafe impl Send for RawConfig {}

impl RawConfig {
    pub(crate) fn as_mut_ptr(&mut self) -> *mut ncclConfig_t {
        &mut self.raw
    }

    /// For a communicator that only sends messages, and so should take none of the switches' resources.
    /// An NCCL that lacks these options does not read them.
    pub(crate) fn for_messages(mut self) -> Self {
        (self.raw.collnetEnable, self.raw.nvlsHostMode) = (0, NvlsHostMode::Disable as c_int);
        // NCCL would keep the pointer.
        self.raw.commName = std::ptr::null();
        self
    }
}

/// NCCL's own ceiling on thread blocks, to which older versions lower it.
const MOST_CTAS: c_int = 64;

impl Config {
    /// Whether NCCL may let a split or shrunk child share resources. Its variable outranks the
    /// option, and to assume sharing where there is none is harmless.
    pub(crate) fn may_share(&self, option: &str, variables: &Variables) -> bool {
        let variable = format!("NCCL_COMM_{}_RESOURCES", option.to_uppercase());
        self.value(option).is_some_and(|value| value != 0) || variables.differs_from(&variable, "0")
    }

    /// Whether the option or NCCL's variable may ask for copy engines.
    pub(crate) fn may_ask_for_copy_engines(&self, variables: &Variables) -> bool {
        self.value("cta_policy") == Some(CtaPolicy::Zero as i64)
            || !matches!(
                variables.get("NCCL_CTA_POLICY"),
                "" | "0" | "1" | "DEFAULT" | "EFFICIENCY"
            )
    }

    /// Whether an option or variable may stop NCCL from ordering replays with other launches.
    pub(crate) fn may_leave_replays_unordered(&self, variables: &Variables) -> bool {
        self.value("graph_usage_mode")
            .is_some_and(|mode| mode != GraphUsage::Mixed as i64)
            || self.value("graph_stream_ordering") == Some(0)
            || variables.differs_from("NCCL_GRAPH_MIXING_SUPPORT", "1")
            || variables.differs_from("NCCL_GRAPH_STREAM_ORDERING", "1")
    }

    /// The most thread blocks that NCCL's kernels may have. Its variables outrank the option.
    pub(crate) fn most_blocks(&self, variables: &Variables) -> usize {
        let variable = |name| variables.get(name).parse::<usize>().ok();
        let option = || usize::try_from(self.value("max_ctas")?).ok();
        let limits = [
            variable("NCCL_MAX_CTAS").or_else(option),
            variable("NCCL_MAX_NCHANNELS"),
        ];
        limits
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(MOST_CTAS as usize)
    }

    fn value(&self, option: &str) -> Option<i64> {
        self.settings.get(option).map(|setting| setting.value)
    }

    pub(crate) fn to_raw(&self, caller: Caller, nonblocking: bool) -> Result<RawConfig> {
        let mut raw = NCCL_CONFIG_INITIALIZER;
        // NCCL 2.14 to 2.16 refuse an unset value.
        raw.blocking = c_int::from(!nonblocking);
        if nonblocking {
            caller.require_version("the option `blocking`", Version::new(2, 14, 3))?;
        }
        for setting in self.settings.values() {
            let (title, value) = (setting.title, setting.value);
            caller.require_version(title, setting.since)?;
            let too_large = |_| {
                caller.origin.invalid(format!(
                    "{title} is {value} but can be at most {}",
                    c_int::MAX
                ))
            };
            *(setting.field)(&mut raw) = value.try_into().map_err(too_large)?;
        }
        if self.settings.contains_key("min_ctas") && !self.settings.contains_key("max_ctas") {
            // NCCL compares the two before it applies defaults.
            raw.maxCTAs = raw.minCTAs.max(MOST_CTAS);
        }
        if self.value("cta_policy") == Some(CtaPolicy::Zero as i64) {
            caller.require_version("`CtaPolicy::Zero`", Version::new(2, 28, 3))?;
        }
        let text = |title, value: &Option<String>, since| {
            let Some(value) = value else { return Ok(None) };
            caller.require_version(title, since)?;
            let has_nul = |_| {
                caller
                    .origin
                    .invalid(format!("{title} holds a NUL character. Remove it"))
            };
            CString::new(value.as_str())
                .map(|text| Some(Arc::new(text)))
                .map_err(has_nul)
        };
        let net_name = text(
            "the option `net_name`",
            &self.net_name,
            Version::new(2, 17, 1),
        )?;
        let name = text("the option `name`", &self.name, Version::new(2, 27, 3))?;
        let pointer = |text: &Option<Arc<CString>>| {
            text.as_ref().map_or(std::ptr::null(), |text| text.as_ptr())
        };
        (raw.netName, raw.commName) = (pointer(&net_name), pointer(&name));
        Ok(RawConfig {
            raw,
            _net_name: net_name,
            name,
        })
    }
}
