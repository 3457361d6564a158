//! A process's environment, read as people write it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::ops::Deref;

use crate::net::os::ancestors;
use crate::types::launch_error::LaunchError;

/// NCCL counts ranks in a C `int`.
pub(super) const MAX_RANKS: usize = i32::MAX as usize;

/// Variables without the spaces around their values. A blank one counts as not set.
#[derive(Clone, Default)]
#[cfg_attr(test, derive(Debug))]
pub(super) struct Variables(HashMap<String, String>);

/// The variables of the parent, the grandparent and so on, which are read when first used.
pub(super) type Ancestors<'a> = &'a dyn Deref<Target = Vec<Variables>>;

impl Variables {
    pub fn of_this_process() -> Self {
        let text = |raw: OsString| raw.to_string_lossy().into_owned();
        let pairs = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Self(pairs.collect())
    }

    /// What the parent, the grandparent and so on started with. What cannot be read is empty.
    pub fn of_ancestors() -> Vec<Self> {
        let read = |process| std::fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        let parse = |block: Vec<u8>| Self::parse(String::from_utf8_lossy(&block).split('\0'));
        ancestors().map(read).map(parse).collect()
    }

    pub fn parse<'a>(assignments: impl Iterator<Item = &'a str>) -> Self {
        let pairs = assignments.filter_map(|assignment| assignment.split_once('='));
        let owned = pairs.map(|(name, value)| (name.to_owned(), value.to_owned()));
        Self(owned.collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(|value| value.trim())
            .filter(|value| !value.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn is(&self, name: &str, value: &str) -> bool {
        self.get(name) == Some(value)
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn number(&self, name: &str) -> Result<Option<usize>, LaunchError> {
        let parse = |text: &str| {
            let number = text.parse().ok().filter(|&number| number <= MAX_RANKS);
            number
                .ok_or_else(|| self.invalid(name, format!("a whole number from 0 to {MAX_RANKS}")))
        };
        self.get(name).map(parse).transpose()
    }

    pub fn invalid(&self, name: &str, expected: impl Display) -> LaunchError {
        let value = self.get(name).unwrap_or_default();
        LaunchError::environment(format!("{name} is {value:?}, but must be {expected}"))
    }
}

pub(super) fn half_set(set: &str, unset: &str) -> LaunchError {
    LaunchError::environment(format!(
        "{set} is set, but {unset} is not. Set both, or neither"
    ))
}
