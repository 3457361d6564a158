//! Passes on what `nccl-sys` tells its dependents' build scripts.

fn main() {
    for key in ["ROOT", "INCLUDE", "LIB", "VERSION"] {
        let value = std::env::var(format!("DEP_NCCL_{key}")).unwrap_or_default();
        println!("cargo::rustc-env=BUILT_{key}={value}");
    }
}
