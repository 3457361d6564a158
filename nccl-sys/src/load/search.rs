//! NCCL is looked for when it is first needed.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use nccl_search::Env;
use nccl_search::places::{self, Kind, Place};

pub use super::os::Object;
use super::{Finding, LIBRARY, Library, LoadError, os};
use crate::Version;

const EXACT_FILE: &str = "NCCL_RS_LIBRARY";
const ALREADY_LOADED: &str = "already loaded";

/// Libraries that were opened here and refused. One that cannot be unloaded must not come back as
/// the process's own choice.
static REFUSED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// One step of the search.
struct Candidate {
    place: &'static str,
    /// A file or a name for the system's loader, or why there is none.
    file: Result<PathBuf, String>,
    /// Whether the search ends here even if the library is unusable.
    is_final: bool,
}

impl Candidate {
    fn at(env: &Env, place: &Place) -> Self {
        Self {
            place: place.origin,
            file: place.library(env, Kind::Shared),
            is_final: place.is_named(),
        }
    }

    fn maybe(place: &'static str, file: Option<PathBuf>, otherwise: &str) -> Self {
        Self {
            place,
            is_final: file.is_some(),
            file: file.ok_or(otherwise.to_owned()),
        }
    }
}

fn candidates(env: &Env) -> impl Iterator<Item = Candidate> {
    let names = |stems: &[&str]| -> Vec<PathBuf> {
        stems
            .iter()
            .flat_map(|stem| Kind::Shared.file_names(stem, &env.target))
            .map(PathBuf::from)
            .collect()
    };
    // A bare name that is not a file here is one for the loader to search by.
    let is_bare = |name: &PathBuf| name.components().count() == 1 && !name.exists();
    let exact = env
        .var(EXACT_FILE)
        .map(PathBuf::from)
        .filter(is_bare)
        .or_else(|| env.path(EXACT_FILE));
    let resident = names(&["nccl", "nccld"]).into_iter().find(|name| {
        let refused = REFUSED
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        Object::already_loaded(name).is_some_and(|object| !refused.contains(&object.path))
    });
    let mut first = vec![
        Candidate::maybe(EXACT_FILE, exact, "not set"),
        Candidate::maybe(ALREADY_LOADED, resident, "no"),
    ];

    let stems = places::stems(env).unwrap_or_else(|reason| {
        first.push(Candidate {
            place: "NCCL_RS_DEBUG_LIBRARY",
            file: Err(reason),
            is_final: true,
        });
        &[]
    });
    let built = match option_env!("NCCL_SYS_LIBRARY").map(Path::new) {
        Some(file)
            if stems == ["nccld"]
                && !file
                    .file_name()
                    .is_some_and(|name| name.to_string_lossy().contains("nccld")) =>
        {
            Err(format!("{} is not the debug library", file.display()))
        }
        Some(file) => Ok(file.to_owned()),
        None => Err("nothing".to_owned()),
    };
    let named = places::named(env).map(|place| Candidate::at(env, &place));
    let mut pair = [
        named.unwrap_or_else(|| Candidate::maybe("NCCL_ROOT_DIR", None, "not set")),
        Candidate {
            place: "found by the build",
            file: built,
            is_final: false,
        },
    ];
    if cfg!(nccl_vendored) {
        pair.reverse();
    }
    let by_name = |name| Candidate {
        place: "system loader",
        file: Ok(name),
        is_final: false,
    };
    let (best, last_resort) = stems.split_at(stems.len().min(1));
    (first.into_iter().chain(pair))
        .chain(names(best).into_iter().map(by_name))
        .chain(places::usual(env).map(|place| Candidate::at(env, &place)))
        .chain(names(last_resort).into_iter().take(1).map(by_name))
}

pub fn load() -> Result<Library, LoadError> {
    let mut tried = Vec::new();
    let mut fix = "Install NCCL (`pip install nvidia-nccl-cu12`, or your system's libnccl2), set NCCL_RS_LIBRARY to a libnccl.so.2, or build with the `prebuilt` feature.".to_owned();
    for Candidate {
        place,
        file,
        is_final,
    } in candidates(&Env::current())
    {
        let opened = file
            .and_then(|file| Object::open(&file))
            .and_then(|object| {
                let path = object.path.clone();
                Library::new(object).inspect_err(|_| {
                    if place != ALREADY_LOADED {
                        REFUSED
                            .lock()
                            .unwrap_or_else(PoisonError::into_inner)
                            .push(path);
                    }
                })
            });
        match opened {
            Ok(library) => return Ok(library),
            Err(reason) => tried.push((place.to_owned(), reason)),
        }
        if is_final {
            fix = match place {
                ALREADY_LOADED => format!(
                    "Upgrade the NCCL that the process loads first, or set {EXACT_FILE} to another."
                ),
                variable => format!("Correct {variable}, or unset it to search the usual places."),
            };
            break;
        }
    }
    Err(LoadError { tried, fix })
}

pub fn survey() -> Vec<Finding> {
    let in_use = LIBRARY.get().map(Library::summary);
    let mut findings = Vec::new();
    let mut is_open = true;
    for Candidate {
        place,
        file,
        is_final,
    } in candidates(&Env::current())
    {
        let held = file.and_then(|file| probe(&file));
        let chosen = is_open
            && held
                .as_ref()
                .is_ok_and(|held| in_use.as_ref().is_none_or(|used| used == held));
        is_open &= !chosen && (in_use.is_some() || !is_final);
        findings.push(Finding::new(place, held, chosen));
    }
    if let Some(used) = in_use.filter(|_| is_open) {
        findings.insert(0, Finding::new("loaded earlier", Ok(used), true));
    }
    findings
}

/// What loading `file` would give, without loading it into this process.
fn probe(file: &Path) -> Result<(PathBuf, Version), String> {
    let answer = os::isolated(|| match Object::open(file).and_then(Library::new) {
        Ok(library) => format!("{}\0{}", library.version(), library.path().display()),
        Err(reason) => reason,
    });
    let answer = answer.map_err(|why| format!("{}: {why}", file.display()))?;
    let usable = answer
        .split_once('\0')
        .and_then(|(version, path)| Some((path.into(), version.parse().ok()?)));
    usable.ok_or(answer)
}
