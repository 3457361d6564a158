//! Rewrites `nccl-sys`'s bindings from the header in NVIDIA's pinned wheel.

use nccl_build::prebuilt::{self, Wheel};
use nccl_build::{Env, bindings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let nccl = prebuilt::fetch(&Env::current(), &Wheel::CU12)?;
    let header = nccl.header.ok_or("the wheel has no nccl.h")?;
    let code = bindings::generate(&header, &std::env::current_exe()?.with_extension("include"))?;
    std::fs::write(
        concat!(env!("CARGO_MANIFEST_DIR"), "/../nccl-sys/src/bindings.rs"),
        code,
    )?;
    println!("{}", header.path.display());
    Ok(())
}
