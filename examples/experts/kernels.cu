// `scripts/compile-kernels` makes kernels.ptx of this.

// Multiplies each expert's group of rows by its matrix, which is width × width, and takes the ReLU.
extern "C" __global__ void run_experts(const float* rows, const int* offsets, const float* matrices, float* y,
                                       unsigned experts, unsigned width) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x, row = i / width;
    if (row >= offsets[experts]) return;
    unsigned expert = 0;
    while (offsets[expert + 1] <= row) ++expert;
    float sum = 0;
#pragma unroll 1
    for (unsigned k = 0; k < width; ++k) sum += rows[row * width + k] * matrices[(expert * width + k) * width + i % width];
    y[i] = fmaxf(sum, 0);
}
