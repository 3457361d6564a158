use crate::ffi::early_launch::{assert_all_wait, without_wait};

const PTX: &str = include_str!("kernels/peer.ptx");

#[test]
fn no_kernel_touches_memory_before_its_wait() {
    assert_all_wait(PTX, 7);
}

#[test]
fn older_gpus_get_ptx_of_their_own_time() {
    let older = without_wait(PTX);
    assert!(older.contains(".version 7.0\n.target sm_80\n"));
    assert!(!older.contains("griddepcontrol"));
}
