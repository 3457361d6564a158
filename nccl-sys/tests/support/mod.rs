//! Compiles C for the tests.

use std::path::Path;

/// Compiles and links `source` into `output`.
pub fn compile(source: &str, output: &Path, flags: &[&str]) {
    let file = output.with_file_name("source.c");
    std::fs::create_dir_all(output.parent().unwrap()).unwrap();
    std::fs::write(&file, source).unwrap();
    let target = env!("NCCL_SYS_TARGET");
    let compiler = cc::Build::new()
        .target(target)
        .host(target)
        .opt_level(0)
        .debug(false)
        .cargo_metadata(false)
        .get_compiler();
    let result = compiler
        .to_command()
        .arg(&file)
        .arg("-o")
        .arg(output)
        .args(flags)
        .output()
        .unwrap();
    assert!(
        result.status.success(),
        "{}",
        String::from_utf8_lossy(&result.stderr)
    );
}
