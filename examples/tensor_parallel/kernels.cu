// `scripts/compile-kernels` makes kernels.ptx of this.

// A bf16 is the upper half of a float.
typedef unsigned short bf16;

__device__ float widen(bf16 value) { return __uint_as_float((unsigned)value << 16); }

__device__ bf16 round_to_even(float value) {
    const unsigned bits = __float_as_uint(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// y = x w, or its ReLU. Row-major: x is rows × inputs, and w is inputs × outputs.
extern "C" __global__ void linear(const bf16* x, const bf16* w, bf16* y,
                                  unsigned rows, unsigned inputs, unsigned outputs, unsigned relu) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= rows * outputs) return;
    float sum = 0;
#pragma unroll 1
    for (unsigned k = 0; k < inputs; ++k) sum += widen(x[i / outputs * inputs + k]) * widen(w[k * outputs + i % outputs]);
    y[i] = round_to_even(relu ? fmaxf(sum, 0) : sum);
}
