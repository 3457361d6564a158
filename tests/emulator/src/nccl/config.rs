//! The options of a communicator that the emulator acts on.

use nccl_sys::{NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_ZERO, ncclConfig_t};

use super::{Result, require};
use crate::boundary::Ptr;
use crate::settings::{SETTINGS, variable};

const UNSET: i32 = i32::MIN;
const NO_NVLS_TRANSPORT: i32 = 1;

#[derive(Clone, Copy)]
pub struct Config {
    pub blocking: bool,
    /// Whether it has `NCCL_CTA_POLICY_ZERO`.
    pub prefers_copy_engines: bool,
    /// By its `nvlsHostMode`, which came with 2.32.3.
    pub allows_nvls: bool,
}

impl Config {
    /// Validates `given`. Without it the parent's options apply, and variables override either.
    pub fn new(given: Option<Ptr<ncclConfig_t>>, parent: Option<Self>) -> Result<Self> {
        let mut config = match given.filter(|given| !given.is_null()) {
            Some(given) => Self::validate(given.get())?,
            None => parent.unwrap_or(Self {
                blocking: true,
                prefers_copy_engines: false,
                allows_nvls: true,
            }),
        };
        match variable("NCCL_COMM_BLOCKING").as_deref() {
            Some("0") if SETTINGS.version >= 21701 => config.blocking = false,
            Some("1") => config.blocking = true,
            _ => {}
        }
        if let Some(is_zero) = variable("NCCL_CTA_POLICY").and_then(|text| is_policy_zero(&text)) {
            config.prefers_copy_engines = is_zero;
        }
        Ok(config)
    }

    fn validate(given: ncclConfig_t) -> Result<Self> {
        require(
            given.magic == 0xcafe_beef,
            "ncclConfig_t was not initialized",
        )?;
        let unset = given.blocking == UNSET && SETTINGS.version >= 21701;
        require(
            unset || matches!(given.blocking, 0 | 1),
            "invalid config blocking value",
        )?;
        let positive = [given.minCTAs, given.maxCTAs]
            .iter()
            .all(|&count| count == UNSET || count > 0);
        require(
            positive && given.minCTAs <= given.maxCTAs,
            "invalid config min/max CTAs value",
        )?;
        Ok(Self {
            blocking: given.blocking != 0,
            prefers_copy_engines: given.CTAPolicy & NCCL_CTA_POLICY_ZERO != 0,
            allows_nvls: SETTINGS.version < 23203 || given.nvlsHostMode & NO_NVLS_TRANSPORT == 0,
        })
    }
}

/// `None` if NCCL would ignore the text. From 2.29 it also takes names, joined by `|`.
fn is_policy_zero(text: &str) -> Option<bool> {
    if let Ok(policy @ NCCL_CTA_POLICY_DEFAULT..=NCCL_CTA_POLICY_ZERO) = text.parse() {
        return Some(policy == NCCL_CTA_POLICY_ZERO);
    }
    let has = |name: &str| text.split('|').any(|part| part.eq_ignore_ascii_case(name));
    let is_known =
        SETTINGS.version >= 22900 && ["default", "efficiency", "zero"].into_iter().any(has);
    is_known.then(|| has("zero"))
}
