// Collectives among 2 to 8 ranks that map each other's memory. `scripts/compile-kernels` makes peer.ptx of
// this. Only `await_last_kernel` may need more than sm_80.
//
// A grid has at most MOST_BLOCKS blocks of whole warps, all of which must fit on the GPU at once.

#include "all_reduce.cuh"
#include "direct.cuh"
#include "one_shot.cuh"
#include "pipeline.cuh"

PEER_KERNEL(all_reduce_f32, all_reduce<F32>, Call, THREADS)
PEER_KERNEL(all_reduce_f16, all_reduce<F16>, Call, THREADS)
PEER_KERNEL(all_reduce_bf16, all_reduce<Bf16>, Call, THREADS)
PEER_KERNEL(one_shot, one_shot, Parts, THREADS)
PEER_KERNEL(pipeline, pipeline, Parts, THREADS + WARP)
PEER_KERNEL(direct, direct, Parts, 2 * THREADS)

// Holds a stream up while the host fills it, so that the calls behind can be timed without the host.
extern "C" __global__ void nccl_rs_delay(unsigned long long duration) {
    await_last_kernel();
    for (const unsigned long long start = nanoseconds(); nanoseconds() - start < duration;) {}
}
