//! Prints the GPUs, the NCCL that programs will load, and the layouts that tests will run on.

use cudarc::driver::{result, sys};

fn main() -> nccl_harness::Result {
    let gpus = nccl_harness::gpu_count();
    println!("GPUs: {gpus}");
    if gpus == 0 {
        return Err("no GPU found".into());
    }
    for ordinal in 0..gpus {
        let name = result::device::get_name(result::device::get(ordinal as i32)?)?;
        println!("card {ordinal}: {name}");
    }
    let mut cuda = 0;
    // SAFETY: `cuda` is a valid place for an int.
    unsafe { sys::cuDriverGetVersion(&mut cuda) }.result()?;
    println!("driver supports: CUDA {}.{}", cuda / 1000, cuda % 1000 / 10);
    let library = nccl_sys::load().map_err(|error| error.to_string())?;
    println!("NCCL: {} ({})", library.version(), library.path().display());
    let layouts: Vec<String> = nccl_harness::layouts()?
        .iter()
        .map(ToString::to_string)
        .collect();
    println!(
        "test ranks (p: processes, t: threads): {}",
        layouts.join(" ")
    );
    Ok(())
}
