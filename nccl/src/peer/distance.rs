//! Whether NCCL would let two GPUs write to each other's memory. Its windows ignore how far apart they
//! are, and it does not tell, so this applies its rule to what NVML says.

use crate::ffi::nvml::{Connection, Nvml};
use crate::workarounds::variables::Variables;

/// NCCL's names, from near to far.
const LEVELS: [&str; 10] = [
    "LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS",
];

/// What the numbers from 0 stand for in `NCCL_P2P_LEVEL`.
const NUMBERED_LEVELS: [&str; 5] = ["LOC", "PIX", "PXB", "PHB", "SYS"];

fn name(link: Connection) -> &'static str {
    match link {
        Connection::NvLink => "NVL",
        Connection::OneSwitch => "PIX",
        Connection::Switches => "PXB",
        Connection::OneNumaNode => "PHB",
        Connection::NumaNodes => "SYS",
    }
}

/// NCCL makes an exception for two GPUs under AMD's CPUs.
fn limit(setting: &str, is_amd_pair: bool) -> &'static str {
    let numbered = || {
        setting
            .parse()
            .ok()
            .map(|number: usize| NUMBERED_LEVELS[number.min(4)])
    };
    let named = LEVELS.into_iter().find(|name| *name == setting);
    (named.or_else(numbered)).unwrap_or(if is_amd_pair { "SYS" } else { "PXB" })
}

fn is_amd() -> bool {
    std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|text| text.contains("AuthenticAMD"))
}

/// Says why the GPU at PCI address `own` must not write to one of `all`, if so.
pub(super) fn check(variables: &Variables, own: [i32; 3], all: &[[i32; 3]]) -> Result<(), String> {
    if variables.differs_from("NCCL_P2P_DISABLE", "0") {
        return Err(format!(
            "NCCL_P2P_DISABLE is {}",
            variables.get("NCCL_P2P_DISABLE")
        ));
    }
    let limit = limit(variables.get("NCCL_P2P_LEVEL"), all.len() == 2 && is_amd());
    if limit == "SYS" || all.iter().all(|other| *other == own) {
        return Ok(());
    }
    let unknown = |why| format!("NVML does not say how the GPUs are linked: {why}");
    let (nvml, position) = (Nvml::load().map_err(unknown)?, |name| {
        LEVELS.iter().position(|it| *it == name)
    });
    for &other in all.iter().filter(|other| **other != own) {
        let level = name(nvml.link(own, other).map_err(unknown)?);
        if position(level) > position(limit) {
            return Err(format!(
                "two GPUs are linked by {level}, and NCCL_P2P_LEVEL allows only {limit}"
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::limit;

    #[test]
    fn the_limit_is_nccls() {
        assert_eq!(
            ["", "NVL", "1", "9", "far"].map(|text| limit(text, false)),
            ["PXB", "NVL", "PIX", "SYS", "PXB"]
        );
        assert_eq!(["", "PXB"].map(|text| limit(text, true)), ["SYS", "PXB"]);
    }
}
