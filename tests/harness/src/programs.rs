//! Finds the programs that were built along with the test.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::Result;

/// The built example, bench or binary called `name`, under `cargo test` or in a bundle.
///
/// # Errors
/// If it has not been built. A plain `cargo test` builds every example, but a bench only if its
/// manifest entry has `test = true`.
pub fn example_path(name: &str) -> Result<PathBuf> {
    let test = std::env::current_exe()?;
    let beside = test.parent().ok_or("the test has no folder")?;
    let root = beside.parent().unwrap_or(beside);
    let plain = ["examples", "benches", "bin", ""].map(|folder| root.join(folder).join(name));
    if let Some(path) = plain.into_iter().find(|path| path.is_file()) {
        return Ok(path);
    }
    // Cargo puts a bench beside the tests, with a hash after its name.
    let stem = name.replace('-', "_");
    let builds = std::fs::read_dir(beside)?.filter_map(|entry| {
        let (path, file) = entry.ok().map(|entry| (entry.path(), entry.file_name()))?;
        let metadata = path.metadata().ok()?;
        let matches = file.to_str()?.rsplit_once('-')?.0 == stem
            && metadata.permissions().mode() & 0o100 != 0;
        matches.then_some((metadata.modified().ok()?, path))
    });
    let missing = || {
        format!(
            "`{name}` is not under {}: run `cargo build --examples --benches` first",
            root.display()
        )
    };
    Ok(builds.max().ok_or_else(missing)?.1)
}
