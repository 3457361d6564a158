//! The `prebuilt` feature, with the real pip and a made-up wheel in a local folder.

mod machine;

use std::io::Write;
use std::process::Command;

use machine::{Machine, assert_mentions};
use nccl_build::prebuilt::{Wheel, fetch};

/// A machine whose pip sees one wheel and notes each download; `None` if there is no pip here.
fn machine_with_wheel() -> Option<(Machine, Wheel)> {
    let python = Command::new("python3")
        .args(["-c", "import pip, sys; print(sys.executable)"])
        .output();
    let Some(python) = python.ok().filter(|output| output.status.success()) else {
        assert!(std::env::var_os("CI").is_none(), "CI needs pip");
        writeln!(std::io::stderr(), "SKIPPED a download: no python3 with pip").unwrap();
        return None;
    };
    let python = String::from_utf8(python.stdout).unwrap();
    let mut m = Machine::new();
    m.set("PIP_CONFIG_FILE", "/dev/null")
        .set("PIP_NO_INDEX", "1")
        .set("PIP_FIND_LINKS", "@/wheels");
    m.program(
        "bin/python3",
        &format!(
            "[ \"$3\" = download ] && echo download >> @/pip.log\nexec {} \"$@\"",
            python.trim()
        ),
    );
    m.nccl("tree/nvidia/nccl", "2.32.7")
        .file("wheels/.keep", "");
    m.file(
        "tree/nvidia_nccl_cu12-2.32.7.dist-info/METADATA",
        "Metadata-Version: 2.1\nName: nvidia-nccl-cu12\nVersion: 2.32.7\n",
    );
    m.file(
        "tree/nvidia_nccl_cu12-2.32.7.dist-info/WHEEL",
        "Wheel-Version: 1.0\n",
    );
    let file = m.path("wheels/nvidia_nccl_cu12-2.32.7-py3-none-manylinux_2_27_x86_64.whl");
    let mut zip = Command::new("sh");
    zip.args(["-c", "python3 -m zipfile -c \"$0\" * && sha256sum \"$0\""])
        .arg(file)
        .current_dir(m.path("tree"));
    let sum: &str = String::from_utf8(zip.output().unwrap().stdout)
        .unwrap()
        .leak();
    Some((
        m,
        Wheel {
            sums: vec![("x86_64", &sum[..64])].leak(),
            ..Wheel::CU12
        },
    ))
}

#[test]
fn parallel_builds_download_once_and_ignore_an_interrupted_one() {
    let Some((m, wheel)) = machine_with_wheel() else {
        return;
    };
    m.nccl(
        "home/.cache/nccl-rs/nvidia-nccl-cu12-2.32.7-x86_64.partial-1-1/unpacked/nvidia/nccl",
        "2.32.7",
    );
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!(fetch(&m.env(), &wheel).unwrap().library.is_file()));
        }
    });
    assert_eq!(m.read("pip.log"), "download\n");
    assert_eq!(m.cached(), ["nvidia-nccl-cu12-2.32.7-x86_64"]);

    std::fs::remove_file(fetch(&m.env(), &wheel).unwrap().library).unwrap();
    assert!(fetch(&m.env(), &wheel).unwrap().library.is_file());
}

#[test]
fn a_wheel_with_another_sum_is_refused() {
    let Some((mut m, _)) = machine_with_wheel() else {
        return;
    };
    m.features("prebuilt")
        .fails(&["nvidia-nccl-cu12==2.32.7", "HASHES", "NCCL_ROOT_DIR"]);
    assert!(m.cached().is_empty());
}

#[test]
fn the_wheel_suits_the_driver_and_the_gpus() {
    let mut m = Machine::new();
    assert_eq!(Wheel::choose(&m.env()), Ok(Wheel::CU12));
    let cases = [
        ("470.82.01", "8.0", Wheel::CU11),
        ("525.60.13", "8.0", Wheel::CU12),
        ("580.65.06", "7.0", Wheel::CU12),
        ("580.65.06", "9.0", Wheel::CU13),
    ];
    for (driver, gpu, wheel) in cases {
        m.program(
            "bin/nvidia-smi",
            &format!("case $1 in *driver*) echo {driver};; *) echo {gpu};; esac"),
        );
        assert_eq!(Wheel::choose(&m.env()), Ok(wheel));
    }
    assert_eq!(
        Wheel::choose(&m.file("sys/module/nvidia/version", "470.1\n").env()),
        Ok(Wheel::CU11)
    );
    assert_eq!(
        Wheel::choose(&m.cross("aarch64-unknown-linux-gnu").env()),
        Ok(Wheel::CU12)
    );
    assert_eq!(
        Wheel::choose(&m.set("NCCL_RS_WHEEL", "cu13").env()),
        Ok(Wheel::CU13)
    );
    assert_mentions(
        &Wheel::choose(&m.set("NCCL_RS_WHEEL", "new").env()).unwrap_err(),
        &["cu11, cu12 or cu13"],
    );
}

#[test]
fn pip_is_the_last_resort() {
    let mut m = Machine::new();
    m.features("prebuilt")
        .fails(&["no python3 on PATH has pip"]);
    m.features("prebuilt static")
        .fails(&["libnccl_static.a", "wheels hold only libnccl.so.2"]);
    m.features("prebuilt").nccl("usr", "2.21.5");
    assert_eq!(m.library().unwrap(), "@/usr/lib/libnccl.so.2");
    m.cross("aarch64-apple-darwin").says(&[
        "warning=",
        "no nvidia-nccl-cu12 wheel for aarch64-apple-darwin",
    ]);
}
