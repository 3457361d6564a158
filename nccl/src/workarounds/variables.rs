//! NCCL's variables. `nccl-doctor` compiles this file too.

use std::collections::BTreeMap;

/// As NCCL finds them in the environment and in its files, trimmed and in capitals.
#[derive(Clone, Debug, Default)]
pub(crate) struct Variables(BTreeMap<String, String>);

impl Variables {
    pub(crate) fn read() -> Self {
        let all = nccl_search::settings::read().into_iter();
        let tidy = |(name, (value, _)): (String, (String, _))| (name, value.trim().to_uppercase());
        Self(all.map(tidy).collect())
    }

    /// Empty if it is not set.
    pub(crate) fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// Whether it is set to something other than `value`.
    pub(crate) fn differs_from(&self, name: &str, value: &str) -> bool {
        !["", value].contains(&self.get(name))
    }
}
