//! Prints the bindings of the `nccl.h` that is its argument.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let header = std::env::args().nth(1).ok_or("give the path of nccl.h")?;
    let version = nccl_build::Version::new(2, 32, 7);
    let scratch = std::env::current_exe()?.with_extension("include");
    print!(
        "{}",
        nccl_build::bindings::generate(header.as_ref(), version, &scratch)?
    );
    Ok(())
}
