//! Tests that declare where they do not run are listed, reported and counted.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use nccl_harness::{Rank, Result, Suite};
use tempfile::TempDir;

use crate::{expect, expect_of};

pub fn register(suite: &mut Suite) {
    suite.test("a_declaration_is_reported_and_fails_nothing", reported);
    suite.test("with_a_gpu_more_is_declared", with_a_gpu);
    suite.test("gpu_suite_counts_by_reason", counted);
}

pub fn register_inner(suite: &mut Suite) {
    let fails = || Err("it ran".into());
    let on_ranks = move |_: &mut Rank| fails();
    (suite.test("declared::plain", fails)).not_if("no tool", || true);
    (suite.case("declared::alone", on_ranks).on("p1")).needs_peers();
    (suite.case("declared::elsewhere", on_ranks)).on("p7");
    (suite.fault("declared::fault", move |_| fails()))
        .not_on("never", |_| false)
        .not_on("first: reason", |_| true)
        .not_on("second reason", |_| true);
    for name in ["emulated::one", "emulated::two"] {
        suite.test(name, || Ok(())).emulator_only("it injects");
    }
    (suite.fault("emulated::mostly", |_| Ok(()))).gpu_layouts("p1", "slow");
    suite.test("undeclared", || nccl_harness::skip("no tool"));
}

const LAYOUTS: (&str, &str) = ("NCCL_TEST_LAYOUTS", "p1,p2");

fn reported() -> Result {
    let lines = [
        "NOT RUN declared::plain: no tool",
        "NOT RUN p1::declared::alone: it needs a second rank",
        "NOT RUN declared::elsewhere: none of its layouts was chosen",
        "NOT RUN p2::declared::fault: first: reason",
        "0 passed; 0 failed; 5 ignored",
    ];
    let arguments = ["declared::", "--include-ignored"];
    expect(&arguments, &[LAYOUTS, ("CI", "true")], true, &lines)?;
    let listed = ["[not run: no tool] declared::plain: test"];
    expect(&["--list"], &[], true, &listed)?;
    if !nccl_emulator::has_gpu() {
        expect(
            &["emulated::"],
            &[LAYOUTS],
            true,
            &["4 passed; 0 failed; 0"],
        )?;
    }
    Ok(())
}

/// A folder with a driver that has just enough to be taken for one with a GPU.
fn stub_driver() -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    let source = "int cuInit(unsigned flags) { return 0; }
                  int cuDeviceGetCount(int *count) { *count = 1; return 0; }";
    std::fs::write(folder.path().join("driver.c"), source)?;
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"]);
    assert!(compiler.current_dir(&folder).status()?.success());
    Ok(folder)
}

fn with_a_gpu() -> Result {
    let driver = stub_driver()?;
    let path = ("LD_LIBRARY_PATH", &*driver.path().to_string_lossy());
    let env = [LAYOUTS, path, ("NCCL_TEST_REQUIRE_GPU", "1")];
    let lines = [
        "NOT RUN emulated::one: it injects",
        "NOT RUN p2::emulated::mostly: slow",
        "1 passed; 0 failed; 3 ignored",
    ];
    expect(&["emulated::"], &env, true, &lines)?;
    expect(&["undeclared"], &env, false, &["allows no skip: no tool"])
}

fn counted() -> Result {
    let bundle = stub_driver()?;
    let folder = &*bundle.path().to_string_lossy();
    let inner = std::env::current_exe()?;
    for (name, program) in [
        ("bin/describe-machine", Path::new("/bin/true")),
        ("tests/echo", Path::new("/bin/echo")),
        ("tests/inner", &inner),
    ] {
        let link = bundle.path().join(name);
        std::fs::create_dir_all(link.parent().ok_or("no folder")?)?;
        symlink(program, link)?;
    }
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/gpu-suite");
    let env = [LAYOUTS, ("LD_LIBRARY_PATH", folder)];
    let run = |step, argument, passes, lines: &[&str]| {
        expect_of(
            &script,
            &[folder, step, "--", argument],
            &env,
            passes,
            lines,
        )
    };
    let counts = "3 tests did not run, as they declare:\n      2 it injects\n      1 slow\n0 of 2";
    run("inner", "emulated::", true, &[counts])?;
    run("inner", "declared::", true, &["      2 first: reason\n"])?;
    run("inner", "undeclared", false, &["1 of 2 steps failed"])?;
    let unexplained = "0 failed; 1 ignored";
    run("echo", unexplained, false, &["FAILED: it skipped a test"])
}
