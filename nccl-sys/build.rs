//! Finds, fetches or builds NCCL.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(nccl_header, nccl_vendored)");
    println!("cargo::rustc-check-cfg=cfg(nccl_link, values(\"dynamic\", \"static\"))");
    nccl_build::script::main();
}
