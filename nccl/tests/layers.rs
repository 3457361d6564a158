//! Each folder of `src` uses only those above it in the table of docs/architecture.md.
//!
//! It follows paths, so it cannot see a method that a higher folder adds to a lower one's type.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[test]
fn folders_depend_one_way() -> Result {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("../docs/architecture.md"))?;
    let (_, section) = page.split_once("## The layers").ok_or("no table")?;
    let rows = section.lines().take_while(|line| !line.starts_with("## "));
    let mut levels = BTreeMap::new();
    for (level, row) in rows.filter(|line| line.starts_with("| `")).enumerate() {
        let folders = words(row.split('|').nth(1).ok_or("an empty row")?);
        levels.extend(folders.map(|folder| (folder, level)));
    }

    let exports = code(&root.join("src/lib.rs"))?;
    let mut homes: BTreeMap<_, _> = levels.keys().map(|&folder| (folder, folder)).collect();
    for export in exports.split("pub use ").skip(1) {
        let (folder, names) = export.split_once("::").unwrap_or_default();
        let names = names.split(';').next().unwrap_or_default();
        if levels.contains_key(folder) {
            homes.extend(words(names.rsplit("::").next().unwrap_or(names)).map(|n| (n, folder)));
        }
    }

    let mut upward = Vec::new();
    for entry in fs::read_dir(root.join("src"))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !entry.path().is_dir() || name == "bin" {
            continue;
        }
        let level = levels.get(&*name).ok_or(format!("{name} has no row"))?;
        for file in files(&entry.path())? {
            for path in code(&file)?.split("crate::").skip(1) {
                let named: Vec<_> = match path.strip_prefix('{') {
                    Some(list) => words(list.split(';').next().unwrap_or(list)).collect(),
                    None => words(path).take(1).collect(),
                };
                let used = named.into_iter().filter_map(|word| homes.get(word));
                for used in used.filter(|&&used| used != name && levels[used] >= *level) {
                    upward.push(format!("{} uses {used}", file.display()));
                }
            }
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
    Ok(())
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
}

/// Without comments, whose links may point anywhere.
fn code(file: &Path) -> Result<String> {
    let text = fs::read_to_string(file)?;
    let lines = text.lines().filter(|line| !line.trim().starts_with("//"));
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut all = Vec::new();
    for entry in fs::read_dir(path)? {
        all.extend(files(&entry?.path())?);
    }
    Ok(all)
}
