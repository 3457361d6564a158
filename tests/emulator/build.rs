//! Builds the stand-in shared libraries, which export every `pub extern "C" fn` of
//! `src/cuda`, `src/nccl` and `src/nvml`, and the table that maps those names back to Rust.

use std::{env, error::Error, fmt::Write, fs, path::PathBuf};

/// Each module, with the sonames that it answers to. `models` has no entry points, so its library
/// is the empty one that stands in for InfiniBand's.
const LIBRARIES: [(&str, &[&str]); 4] = [
    ("cuda", &["libcuda.so", "libcuda.so.1"]),
    ("nccl", &["libnccl.so.2"]),
    ("nvml", &["libnvidia-ml.so.1"]),
    ("models", &["libibverbs.so.1"]),
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=shim.c");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut table = String::new();
    for (module, sonames) in LIBRARIES {
        println!("cargo::rerun-if-changed=src/{module}");
        let mut exports = String::new();
        for (file, name) in entry_points(module)? {
            writeln!(exports, "ENTRY_POINT({name})")?;
            writeln!(table, "{name:?} => crate::{module}::{file}::{name} as _,")?;
        }
        fs::write(out.join(format!("{module}.h")), exports)?;
        for soname in sonames {
            let status = cc::Build::new()
                .debug(false)
                .include(&out)
                .define("ENTRY_POINTS", format!("<{module}.h>").as_str())
                .try_get_compiler()?
                .to_command()
                .args(["-shared", "-nostdlib", "-fno-stack-protector", "shim.c"])
                .arg(format!("-Wl,-soname,{soname}"))
                .arg("-o")
                .arg(out.join(soname))
                .status()?;
            if !status.success() {
                return Err(format!("the C compiler could not build {soname}").into());
            }
        }
    }
    let lookup = format!("match name {{\n{table}_ => std::ptr::null(),\n}}");
    Ok(fs::write(out.join("lookup.rs"), lookup)?)
}

/// The module's entry points, as (submodule, function).
fn entry_points(module: &str) -> Result<Vec<(String, String)>, Box<dyn Error>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(format!("src/{module}"))? {
        let path = entry?.path();
        let file = path.file_stem().unwrap_or_default().to_string_lossy();
        for line in fs::read_to_string(&path)?.lines() {
            let signature = line.strip_prefix("pub extern \"C\" fn ");
            if let Some((name, _)) = signature.and_then(|rest| rest.split_once('(')) {
                found.push((file.to_string(), name.to_owned()));
            }
        }
    }
    found.sort();
    Ok(found)
}
