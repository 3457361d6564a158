// Dispatch and combine among 2 to 8 ranks that map each other's memory. `scripts/compile-kernels` makes
// peer.ptx of this. A layer's kernels and their grid follow from its shape, so they are the same on all ranks.

#include "routed.cuh"
#include "small.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) nccl_rs_dispatch(const Transfer call) {
    await_last_kernel();
    dispatch(call);
}

#define TRANSFER_KERNEL(name)                                                                      \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) nccl_rs_##name(const Transfer call) { \
        await_last_kernel();                                                                       \
        with_most_ranks(call.peers, [&](auto most) { name<decltype(most)::RANKS>(call); });        \
    }

TRANSFER_KERNEL(combine)
TRANSFER_KERNEL(dispatch_in_packets)
TRANSFER_KERNEL(combine_in_packets)
