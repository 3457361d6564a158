// The sum and the norm of data that NCCL has moved. `scripts/compile-kernels` makes local.ptx of this.

#include "arithmetic.cuh"

// `parts` holds each rank's `vectors`, in rank order. A thread takes one.
template <typename T>
__device__ void sum(const Vector* parts, Vector* out, unsigned vectors, unsigned ranks, unsigned divisor) {
    const unsigned i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= vectors) return;
    Floats<T> total(parts[i]);
#pragma unroll 2
    for (unsigned rank = 1; rank < ranks; ++rank) total.add(parts[size_t(rank) * vectors + i]);
    out[i] = total.rounded(divisor);
}

#define LOCAL_KERNELS(T, name)                                                                                \
    extern "C" __global__ void __launch_bounds__(THREADS)                                                     \
        nccl_rs_sum_##name(const Vector* parts, Vector* out, unsigned vectors, unsigned ranks, unsigned divisor) { \
        sum<T>(parts, out, vectors, ranks, divisor);                                                          \
    }                                                                                                         \
    extern "C" __global__ void __launch_bounds__(THREADS) nccl_rs_norm_##name(const Rows out) {               \
        auto sums = read_vectors<T>(out, out.x);                                                              \
        add_rms_norm<T>(out, [&] { return sums.take(); });                                                    \
    }

LOCAL_KERNELS(F32, f32)
LOCAL_KERNELS(F16, f16)
LOCAL_KERNELS(Bf16, bf16)
