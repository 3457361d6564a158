//! The manual's table of variables has those that the code reads, and no others.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

/// The names that follow `mark` in `text`.
fn names<'t>(text: &'t str, mark: &'t str) -> impl Iterator<Item = String> {
    let is_part = |c: &char| c.is_ascii_uppercase() || c.is_ascii_digit() || *c == '_';
    let names = text
        .split(mark)
        .skip(1)
        .map(move |rest| String::from_iter(rest.chars().take_while(is_part)));
    names.filter(|name| !name.is_empty())
}

fn read_in(folder: &Path, all: &mut BTreeSet<String>) {
    for path in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            read_in(&path, all);
        } else if path.extension().is_some_and(|it| it == "rs") {
            all.extend(names(&fs::read_to_string(path).unwrap(), "\"NCCL_RS_"));
        }
    }
}

#[test]
fn the_table_has_every_variable() {
    let (root, mut read) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join(".."),
        BTreeSet::new(),
    );
    for package in ["nccl", "nccl-sys", "build", "search"] {
        read_in(&root.join(package).join("src"), &mut read);
    }
    let page = fs::read_to_string(root.join("docs/variables.md")).unwrap();
    assert!(read.contains("TIMEOUT"));
    assert_eq!(BTreeSet::from_iter(names(&page, "\n| `NCCL_RS_")), read);
}
