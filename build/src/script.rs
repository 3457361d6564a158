//! `nccl-sys`'s build script: turns features and the machine into directives for cargo.

use std::path::{Path, PathBuf};

use crate::installation::{self, Installation, Search, Wanted};
use crate::places::{self, Kind};
use crate::{Env, Result, cuda, link};
use nccl_search::report;

/// Runs the build script.
pub fn main() {
    let directives = run(&Env::for_build_script());
    let directives = directives.unwrap_or_else(|message| {
        message
            .lines()
            .map(|line| format!("error={line}"))
            .collect()
    });
    directives
        .iter()
        .for_each(|directive| println!("cargo::{directive}"));
}

/// The directives, without their `cargo::`, for the features and `OUT_DIR` that `env` holds.
pub fn run(env: &Env) -> Result<Vec<String>> {
    let mut directives = if env.var("DOCS_RS").is_some() {
        Vec::new()
    } else {
        configure(env)?
    };
    directives.push(format!("rustc-env=NCCL_SYS_TARGET={}", env.target.triple));
    directives.extend(env.directives());
    match directives
        .iter()
        .find(|directive| directive.contains(['\n', '\r', char::REPLACEMENT_CHARACTER]))
    {
        Some(directive) => Err(format!(
            "cargo takes only paths that are one line of UTF-8, unlike {directive:?}"
        )),
        None => Ok(directives),
    }
}

fn feature(env: &Env, name: &str) -> bool {
    env.unwatched(&format!("CARGO_FEATURE_{}", name.to_uppercase()))
        .is_some()
}

/// The NCCL that the build settled on.
struct Choice {
    nccl: Installation,
    kind: Kind,
    /// The CUDA runtime that it was compiled against, if it was compiled here.
    compiled_with: Option<PathBuf>,
}

fn configure(env: &Env) -> Result<Vec<String>> {
    cuda::check_variables(env)?;
    let Some(Choice {
        nccl,
        kind,
        compiled_with,
    }) = choose(env)?
    else {
        return Ok(Vec::new());
    };
    let out = Path::new(env.unwatched("OUT_DIR").ok_or("OUT_DIR is not set")?);

    let mut directives = describe(env, &nccl);
    if compiled_with.is_some() {
        directives.push("rustc-cfg=nccl_vendored".to_owned());
    }
    if kind == Kind::Static {
        directives.extend(link::archive(env, &nccl, compiled_with.as_deref(), out)?);
        directives.push("rustc-cfg=nccl_link=\"static\"".to_owned());
    } else if feature(env, "dynamic") {
        directives.extend(link::dynamic(env, &nccl, out)?);
        directives.push("rustc-cfg=nccl_link=\"dynamic\"".to_owned());
    }
    #[cfg(feature = "bindgen")]
    if let Some(header) = nccl.header.as_ref().filter(|_| feature(env, "bindgen")) {
        let code = crate::bindings::generate(header, &out.join("include"))?;
        std::fs::write(out.join("header.rs"), code).map_err(crate::at(out))?;
        directives.push("rustc-cfg=nccl_header".to_owned());
    }
    Ok(directives)
}

fn choose(env: &Env) -> Result<Option<Choice>> {
    let kind = if feature(env, "static") {
        Kind::Static
    } else {
        Kind::Shared
    };
    #[cfg(feature = "vendored")]
    if feature(env, "vendored") && !env.flag("USE_SYSTEM_NCCL")? {
        if let Some(place) = places::named(env) {
            env.warn(&format!(
                "the `vendored` feature ignores {}; set USE_SYSTEM_NCCL=1 to use that NCCL",
                place.origin
            ));
        }
        let toolkit = cuda::find(env, cuda::Purpose::Compile)?;
        let kind = if toolkit.version.major() < 11 {
            Kind::Static
        } else {
            kind
        };
        let nccl = crate::vendored::build(env, &toolkit, kind)?;
        return Ok(Some(Choice {
            nccl,
            kind,
            compiled_with: Some(toolkit.runtime),
        }));
    }

    let installed = |nccl| {
        Ok(Some(Choice {
            nccl,
            kind,
            compiled_with: None,
        }))
    };
    let mut tried = match installation::find(
        env,
        Wanted {
            kind,
            header: feature(env, "bindgen"),
        },
    )? {
        Search::Found(nccl) => return installed(nccl),
        Search::Missing(tried) => tried,
    };
    if feature(env, "prebuilt") {
        match prebuilt(env, kind)? {
            Ok(nccl) => return installed(nccl),
            Err(reason) => {
                env.warn(&format!(
                    "the `prebuilt` feature has nothing to offer: {reason}"
                ));
                tried.push(("`prebuilt`".to_owned(), reason));
            }
        }
    }

    let library = &kind.file_names(places::stems(env)?[0], &env.target)[0];
    let (feature, needs, source) = match ["static", "dynamic", "bindgen"]
        .into_iter()
        .find(|name| feature(env, name))
    {
        None => return Ok(None),
        Some("static") => ("static", library.clone(), "vendored"),
        Some(name) if feature(env, "bindgen") => {
            (name, format!("{library} and nccl.h"), "prebuilt")
        }
        Some(name) => (name, library.clone(), "prebuilt"),
    };
    Err(format!(
        "the `{feature}` feature needs {needs}, which was not found\n{}Install NCCL's development package, set NCCL_ROOT_DIR, add the `{source}` feature, or drop `{feature}` to load NCCL at run time.",
        report(&tried),
    ))
}

/// The wheel's NCCL or, in the inner result, why no wheel could serve this build.
#[cfg(feature = "prebuilt")]
fn prebuilt(env: &Env, kind: Kind) -> Result<Result<Installation>> {
    if kind == Kind::Static || places::stems(env)? == ["nccld"] {
        return Ok(Err("NVIDIA's wheels hold only libnccl.so.2".to_owned()));
    }
    let wheel = crate::prebuilt::Wheel::choose(env)?;
    match wheel.sum(env) {
        Ok(_) => crate::prebuilt::fetch(env, &wheel).map(Ok),
        Err(reason) => Ok(Err(reason)),
    }
}

#[cfg(not(feature = "prebuilt"))]
fn prebuilt(_: &Env, _: Kind) -> Result<Result<Installation>> {
    Err("nccl-build was compiled without its `prebuilt` feature".to_owned())
}

/// What the loader and the dependents' build scripts are told.
fn describe(env: &Env, nccl: &Installation) -> Vec<String> {
    let folder = |file: &Path| file.parent().unwrap_or(file).display().to_string();
    env.watch(&nccl.library);
    let mut directives = vec![
        format!("rustc-env=NCCL_SYS_LIBRARY={}", nccl.library.display()),
        format!("metadata=root={}", nccl.root.display()),
        format!("metadata=lib={}", folder(&nccl.library)),
    ];
    if let Some(header) = &nccl.header {
        env.watch(&header.path);
        directives.push(format!(
            "rustc-env=NCCL_SYS_INCLUDE={}",
            folder(&header.path)
        ));
        directives.push(format!("metadata=include={}", folder(&header.path)));
    }
    directives.extend(
        nccl.version
            .map(|version| format!("metadata=version={version}")),
    );
    directives
}
