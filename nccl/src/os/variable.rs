//! Variables as people type them. `nccl-doctor` compiles this file too.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// `text` is in lower case.
pub fn parse_switch(text: &str) -> Option<bool> {
    match text {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" | "none" | "disabled" => Some(false),
        _ => None,
    }
}

/// The folder that a variable names, unless it is off. The error says what to set.
pub fn folder(name: &str) -> Result<Option<PathBuf>, String> {
    parse_folder(name, &std::env::var_os(name).unwrap_or_default())
}

pub fn parse_folder(name: &str, raw: &OsStr) -> Result<Option<PathBuf>, String> {
    let trimmed = OsStr::from_bytes(raw.as_bytes().trim_ascii());
    let text = trimmed.to_string_lossy();
    match parse_switch(&text.to_lowercase()) {
        Some(true) => Err(format!(
            "{name} is {raw:?}; set it to a folder, such as `./{text}`, or to `off`"
        )),
        None if !text.is_empty() => Ok(Some(expand_home(trimmed.as_ref()))),
        _ => Ok(None),
    }
}

/// A shell leaves `~` alone in quotes, and job files have no shell.
pub fn expand_home(path: &Path) -> PathBuf {
    let rest = path.strip_prefix("~").ok();
    (rest.and_then(|rest| Some(std::env::home_dir()?.join(rest)))).unwrap_or_else(|| path.into())
}
