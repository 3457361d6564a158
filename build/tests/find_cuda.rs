//! Which CUDA toolkit the build takes.

mod machine;

use machine::{AARCH64, Machine, X86_64, archive, assert_mentions};
use nccl_build::Version;
use nccl_build::cuda::{self, Purpose, Toolkit};

fn find(m: &Machine) -> nccl_build::Result<Toolkit> {
    cuda::find(&m.env(), Purpose::Compile)
}

#[test]
fn each_source_outranks_those_before_it() {
    let mut m = Machine::new();
    assert_mentions(
        &find(&m).unwrap_err(),
        &["CUDAToolkit_ROOT", "nvcc on PATH"],
    );
    m.set("CONDA_PREFIX", "@/conda")
        .link("bin/nvcc", "@/linked/bin/nvcc");
    for root in [
        "usr",
        "conda",
        "usr/local/cuda-9.2",
        "usr/local/cuda-12.4",
        "opt/cuda",
        "usr/local/cuda",
        "linked",
    ] {
        assert_eq!(find(m.cuda(root, "12.4")).unwrap().root, m.path(root));
    }
    for name in [
        "CUDA_TOOLKIT_ROOT_DIR",
        "CUDA_PATH",
        "CUDA_HOME",
        "CUDAToolkit_ROOT",
    ] {
        m.set(name, &format!("@/{name}")).cuda(name, "13.0");
        let toolkit = find(&m).unwrap();
        assert_eq!(
            (toolkit.root, toolkit.version),
            (m.path(name), Version::new(13, 0, 0))
        );
    }
    m.set("CUDAToolkit_ROOT", "@/nowhere");
    assert_mentions(&find(&m).unwrap_err(), &["CUDAToolkit_ROOT", "nowhere"]);
}

#[test]
fn condas_layout_serves_each_target() {
    let mut m = Machine::new();
    m.nvcc("p", "12.4", "90");
    for (folder, cpu) in [("x86_64", X86_64), ("sbsa", AARCH64)] {
        m.file(
            &format!("p/targets/{folder}-linux/include/cuda_runtime.h"),
            "",
        );
        m.file(
            &format!("p/targets/{folder}-linux/lib/libcudart_static.a"),
            archive(cpu, &[]),
        );
    }
    for named in ["@/p", "@/p/targets/x86_64-linux"] {
        let toolkit = find(m.set("CUDA_HOME", named)).unwrap();
        assert_eq!(toolkit.root, m.path("p"));
        assert_eq!(
            toolkit.include.unwrap(),
            m.path("p/targets/x86_64-linux/include")
        );
    }
    let toolkit = find(m.cross("aarch64-unknown-linux-gnu")).unwrap();
    assert_eq!(
        toolkit.runtime,
        m.path("p/targets/sbsa-linux/lib/libcudart_static.a")
    );
}

#[test]
fn debians_decoy_leads_to_usr() {
    let mut m = Machine::new();
    m.nvcc("usr", "11.8", "90")
        .file("usr/include/cuda_runtime.h", "")
        .file("usr/lib/cuda/lib64/.keep", "");
    m.file(
        "usr/lib/x86_64-linux-gnu/libcudart_static.a",
        archive(X86_64, &[]),
    );
    let toolkit = find(m.set("CUDA_HOME", "@/usr/lib/cuda")).unwrap();
    assert_eq!(toolkit.root, m.path("usr"));
    assert_eq!(
        toolkit.runtime,
        m.path("usr/lib/x86_64-linux-gnu/libcudart_static.a")
    );
}

#[test]
fn an_unreadable_version_is_an_error() {
    let m = Machine::new();
    m.cuda("usr/local/cuda", "12.4").cuda("opt/cuda", "12.4");
    for nvcc in ["echo hello", "exit 1"] {
        assert_mentions(
            &find(m.program("usr/local/cuda/bin/nvcc", nvcc)).unwrap_err(),
            &["cannot read the version", "usr/local/cuda"],
        );
    }
    std::fs::remove_file(m.path("usr/local/cuda/bin/nvcc")).unwrap();
    assert_mentions(
        &cuda::find(&m.env(), Purpose::Link).unwrap_err(),
        &["CUDART_VERSION"],
    );
    m.file(
        "usr/local/cuda/include/cuda_runtime_api.h",
        "#define CUDART_VERSION  11080\n",
    );
    assert_eq!(
        cuda::find(&m.env(), Purpose::Link).unwrap().version,
        Version::new(11, 8, 0)
    );
}

#[test]
fn former_variables_name_their_successors() {
    let mut m = Machine::new();
    m.set("CUDA_TOOLKIT_ROOT_DIR", "@/cuda")
        .says(&["warning=CUDA_TOOLKIT_ROOT_DIR", "set CUDAToolkit_ROOT"]);
    m.set("CUDA_NVCC_GENCODES", "arch=compute_80,code=sm_80")
        .fails(&["CUDA_NVCC_GENCODES", "CMAKE_CUDA_ARCHITECTURES"]);
}
