use crate::ffi::early_launch::{AWAIT_LAST_KERNEL, without_wait};

const PTX: &str = include_str!("kernels/peer.ptx");

#[test]
fn no_kernel_touches_memory_before_its_wait() {
    let kernels = Vec::from_iter(PTX.split(".entry ").skip(1));
    assert_eq!(kernels.len(), 7);
    for kernel in kernels {
        let (before, after) = kernel.split_once(AWAIT_LAST_KERNEL).unwrap();
        for line in before.lines().map(str::trim) {
            let is_access = line.starts_with("ld.") || line.starts_with("st.");
            assert!(!is_access || line.starts_with("ld.param"), "{line}");
            assert!(!line.contains("bra"), "{line}");
        }
        // The assembler may move these ahead of the wait.
        assert!(!after.contains("ld.global.nc"));
    }
}

#[test]
fn older_gpus_get_ptx_of_their_own_time() {
    let older = without_wait(PTX);
    assert!(older.contains(".version 7.0\n.target sm_80\n"));
    assert!(!older.contains("griddepcontrol"));
}
