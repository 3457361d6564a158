// Dispatch and combine among 2 to 8 ranks that map each other's memory. `scripts/compile-kernels` makes
// peer.ptx of this. A layer's kernels and their grid follow from its shape, so they are the same on all ranks.

#include "routed.cuh"
#include "small.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) nccl_rs_dispatch(const Transfer call) {
    await_last_kernel();
    dispatch(call);
}

KERNEL_BY_RANKS(combine, Transfer)
KERNEL_BY_RANKS(dispatch_in_packets, Transfer)
KERNEL_BY_RANKS(combine_in_packets, Transfer)
