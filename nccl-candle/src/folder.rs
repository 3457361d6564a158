//! Which files of a folder hold its model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};

const INDEX: &str = "model.safetensors.index.json";

#[derive(Debug, Default)]
pub(crate) struct Files {
    pub paths: Vec<PathBuf>,
    /// The file of each tensor, if the folder says so. It may be missing.
    pub index: BTreeMap<String, PathBuf>,
}

impl Files {
    /// Of a folder, or just the file.
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let mut files = Self::default();
        if !path.is_dir() {
            files.paths.push(path.to_owned());
            return Ok(files);
        }
        for entry in path.read_dir()? {
            let entry = entry?;
            // A Mac keeps a file's attributes in `._NAME`.
            if !entry.file_name().as_encoded_bytes().starts_with(b"._") {
                files.paths.push(entry.path());
            }
        }
        (files.paths).retain(|file| file.extension().is_some_and(|end| end == "safetensors"));

        let index = read_index(path).map_err(|error| error.with_path(path.join(INDEX)))?;
        let (listed, others): (Vec<_>, Vec<_>) =
            (files.paths.iter().cloned()).partition(|file| index.values().any(|at| at == file));
        // Saving a model as one file removes its old shards, but can leave their index.
        if listed.is_empty() {
            return Ok(files);
        }
        if others.contains(&path.join("model.safetensors")) {
            bail!(
                "{path:?} has both model.safetensors and the shards of {INDEX}. Remove the older \
                 of the two"
            )
        }
        Ok(Self {
            paths: listed,
            index,
        })
    }
}

fn read_index(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let path = folder.join(INDEX);
    if !path.exists() {
        return Ok(BTreeMap::new());
    }
    let index: BTreeMap<String, PathBuf> = serde_json::from_slice(&std::fs::read(path)?)
        .and_then(|mut all: serde_json::Map<_, _>| {
            serde_json::from_value(all.remove("weight_map").unwrap_or_default())
        })
        .map_err(|error| {
            Error::Msg(format!(
                "it has no valid `weight_map` ({error}). Download it again"
            ))
        })?;
    Ok((index
        .into_iter()
        .map(|(name, file)| (name, folder.join(file))))
    .collect())
}
