// Collectives among 2 to 8 ranks that map each other's memory. `scripts/compile-kernels` makes peer.ptx of
// this. Only `await_last_kernel` may need more than sm_80.
//
// A grid has at most MOST_BLOCKS blocks of whole warps, all of which must fit on the GPU at once.

#include "all_reduce.cuh"
#include "direct.cuh"
#include "one_shot.cuh"
#include "pipeline.cuh"

#define ALL_REDUCE_KERNEL(T, name)                                                                    \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) nccl_rs_all_reduce_##name(const Call call) { \
        await_last_kernel();                                                                          \
        all_reduce<T>(call);                                                                          \
    }

ALL_REDUCE_KERNEL(F32, f32)
ALL_REDUCE_KERNEL(F16, f16)
ALL_REDUCE_KERNEL(Bf16, bf16)

PEER_KERNEL(one_shot, Parts, THREADS)
PEER_KERNEL(pipeline, Parts, THREADS + WARP)
PEER_KERNEL(direct, Parts, 2 * THREADS)

// Holds a stream up while the host fills it, so that the calls behind can be timed without the host.
extern "C" __global__ void nccl_rs_delay(unsigned long long duration) {
    await_last_kernel();
    for (const unsigned long long start = nanoseconds(); nanoseconds() - start < duration;) {}
}
