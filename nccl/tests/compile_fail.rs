//! Misuse that the types forbid.
//!
//! In `compile_fail/`, each line that must not compile ends with rustc's error code. Only those
//! codes are compared, because the messages change with the toolchain and with the features.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

/// A file's stem, a line number and an error code.
type Rejection = (String, usize, String);

#[test]
fn exactly_the_marked_lines_are_rejected() -> Result<(), Box<dyn std::error::Error>> {
    let crate_dir = Path::new(env!("CARGO_MANIFEST_DIR"));
    let package = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compile_fail");
    let mut manifest = format!(
        "workspace = {{}}\npackage = {{ name = 'misuse', edition = '2024' }}\n\
         dependencies.nccl.path = {crate_dir:?}\n"
    );
    let mut marked = BTreeSet::<Rejection>::new();
    for entry in fs::read_dir(crate_dir.join("tests/compile_fail"))? {
        let path = entry?.path();
        let name = stem(&path).ok_or("a file has no name")?;
        manifest += &format!("[[bin]]\nname = {name:?}\npath = {path:?}\n");
        for (line, text) in (1..).zip(fs::read_to_string(&path)?.lines()) {
            let code = text
                .rsplit_once(" // E")
                .map(|(_, code)| format!("E{code}"));
            marked.extend(code.map(|code| (name.clone(), line, code)));
        }
    }
    fs::create_dir_all(&package)?;
    fs::write(package.join("Cargo.toml"), manifest)?;
    fs::copy(crate_dir.join("../Cargo.lock"), package.join("Cargo.lock"))?;

    let output = Command::new(env!("CARGO"))
        .args(["check", "--offline", "--keep-going", "--color=never"])
        .args(["--message-format=short", "--target-dir=target"])
        .current_dir(package)
        .output()?;
    let messages = String::from_utf8(output.stderr)?;
    let rejected: BTreeSet<_> = messages.lines().filter_map(rejection).collect();
    let disputed: Vec<_> = marked.symmetric_difference(&rejected).collect();
    assert!(!marked.is_empty());
    assert!(disputed.is_empty(), "{disputed:?}\n{messages}");
    Ok(())
}

/// Reads `path:line:column: error[code]: message`.
fn rejection(message: &str) -> Option<Rejection> {
    let (place, rest) = message.split_once(": error[")?;
    let (path, line) = place.rsplit_once(':')?.0.rsplit_once(':')?;
    let code = rest.split_once(']')?.0;
    Some((stem(Path::new(path))?, line.parse().ok()?, code.to_owned()))
}

fn stem(path: &Path) -> Option<String> {
    Some(path.file_stem()?.to_str()?.to_owned())
}
