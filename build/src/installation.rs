//! Picks an installed NCCL for the build: a library, and the header that belongs to it.

use std::path::{Path, PathBuf};

use crate::places::{self, Kind, Location, Place, prefix_above};
use crate::{Env, Result, Version, at};
use nccl_search::defined;

/// One NCCL.
#[derive(Clone, Debug)]
pub struct Installation {
    /// The folder that holds all of it.
    pub root: PathBuf,
    /// The library file.
    pub library: PathBuf,
    /// Absent where only the library is installed.
    pub header: Option<Header>,
    /// From the header, or else from the library's file name.
    pub version: Option<Version>,
}

/// An `nccl.h`.
#[derive(Clone, Debug)]
pub struct Header {
    /// The file.
    pub path: PathBuf,
    /// The release that it declares.
    pub version: Version,
}

impl Header {
    fn read(path: PathBuf) -> Result<Self> {
        let text = std::fs::read(&path).map_err(at(&path))?;
        match declared_version(&String::from_utf8_lossy(&text)) {
            Some(version) => Ok(Self { path, version }),
            None => Err(format!(
                "{} does not define NCCL_MAJOR, NCCL_MINOR and NCCL_PATCH",
                path.display()
            )),
        }
    }
}

/// The release in an `nccl.h` or a `version.mk`.
pub(crate) fn declared_version(text: &str) -> Option<Version> {
    let [major, minor, patch] =
        ["NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"].map(|name| defined(text, name));
    Some(Version::new(major?, minor?, patch?))
}

/// What the build is looking for.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    /// The kind of library.
    pub kind: Kind,
    /// Whether a library without its header is of no use.
    pub header: bool,
}

/// How a search ended.
#[derive(Debug)]
pub enum Search {
    /// The first usable installation.
    Found(Installation),
    /// Each place, and why it would not do.
    Missing(Vec<(String, String)>),
}

/// Searches the machine. A place that the user named is the only one tried, and must hold NCCL.
pub fn find(env: &Env, wanted: Wanted) -> Result<Search> {
    places::stems(env)?;
    if let Some(place) = places::named(env) {
        return inspect(env, &place, wanted).map(Search::Found).map_err(|reason| {
            format!("{0} does not name a usable NCCL: {reason}\nCorrect {0}, or unset it to search the usual places.", place.origin)
        });
    }
    let mut tried = vec![("NCCL_ROOT_DIR".to_owned(), "not set".to_owned())];
    for place in places::usual(env) {
        match inspect(env, &place, wanted) {
            Ok(installation) => return Ok(Search::Found(installation)),
            Err(reason) => tried.push((place.origin.to_owned(), reason)),
        }
    }
    Ok(Search::Missing(tried))
}

/// The installation at one place, or why there is none.
pub(crate) fn inspect(env: &Env, place: &Place, wanted: Wanted) -> Result<Installation> {
    let library = place.library(env, wanted.kind)?;
    let folder = library.parent().unwrap_or(&library);
    let own_prefix = prefix_above(folder, &["lib", "lib64"]).unwrap_or_else(|| folder.to_owned());
    let (root, stated_include) = match &place.location {
        Location::Prefix(prefix) => (prefix.clone(), None),
        Location::Folders { include, .. } => (own_prefix.clone(), include.clone()),
        _ => (own_prefix.clone(), None),
    };

    let multiarch = format!("include/{}", env.target.multiarch());
    let near = [&own_prefix, &root]
        .map(|base| [&multiarch, "include", "cuda/include"].map(|name| base.join(name)));
    let includes = stated_include
        .into_iter()
        .chain(near.into_iter().flatten())
        .chain([folder.to_owned()]);
    let beside = includes
        .map(|include| include.join("nccl.h"))
        .find(|header| header.is_file());
    let beside = beside.map(Header::read).transpose()?;

    let own_version = version_in_name(&library).or(beside.as_ref().map(|header| header.version));
    let header = match place
        .is_named()
        .then(|| env.path("NCCL_INCLUDE_DIR"))
        .flatten()
    {
        Some(include) => Some(
            Header::read(include.join("nccl.h"))
                .map_err(|why| format!("NCCL_INCLUDE_DIR: {why}"))?,
        ),
        None => beside,
    };
    match (&header, own_version) {
        (Some(header), Some(own)) if header.version != own => {
            return Err(format!(
                "{} is NCCL {own}, but {} is {}; both must come from one installation",
                library.display(),
                header.path.display(),
                header.version,
            ));
        }
        (None, _) if wanted.header => {
            return Err(format!("{} has no nccl.h with it", library.display()));
        }
        _ => {}
    }
    let version = header.as_ref().map(|header| header.version).or(own_version);
    if let Some(old) = version.filter(|version| *version < Version::OLDEST_SUPPORTED) {
        return Err(format!(
            "{} is NCCL {old}, older than {}",
            library.display(),
            Version::OLDEST_SUPPORTED
        ));
    }
    Ok(Installation {
        root,
        library,
        header,
        version,
    })
}

/// The version in `libnccl.so.2.21.5`, when the library is that or a link to it.
fn version_in_name(library: &Path) -> Option<Version> {
    let file = library.canonicalize().ok()?;
    let (_, number) = file.file_name()?.to_str()?.split_once(".so.")?;
    number
        .parse()
        .ok()
        .filter(|_| number.split('.').count() == 3)
}
