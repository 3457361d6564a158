// Dense layers, one thread for each result. `scripts/compile-kernels` makes kernels.ptx of this.
// Matrices are row-major: x is rows × inputs, w is inputs × outputs, and y is rows × outputs.

#define ONE_THREAD_EACH(i, count) \
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x; \
    if (i >= (count)) return

extern "C" __global__ void forward(const float* x, const float* w, const float* b, float* y,
                                   unsigned rows, unsigned inputs, unsigned outputs) {
    ONE_THREAD_EACH(i, rows * outputs);
    float sum = b[i % outputs];
#pragma unroll 1
    for (unsigned k = 0; k < inputs; ++k) sum += x[i / outputs * inputs + k] * w[k * outputs + i % outputs];
    y[i] = tanhf(sum);
}

// The gradient of half the mean squared error of a row, before the last tanh.
extern "C" __global__ void loss_gradient(const float* y, const float* target, float* dy,
                                         unsigned rows, unsigned outputs) {
    ONE_THREAD_EACH(i, rows * outputs);
    dy[i] = (y[i] - target[i]) * (1 - y[i] * y[i]) / rows;
}

// The bias is the weight of one more input, which is always 1.
extern "C" __global__ void parameter_gradients(const float* x, const float* dy, float* dw, float* db,
                                               unsigned rows, unsigned inputs, unsigned outputs) {
    ONE_THREAD_EACH(i, (inputs + 1) * outputs);
    const unsigned input = i / outputs, output = i % outputs;
    float sum = 0;
#pragma unroll 1
    for (unsigned r = 0; r < rows; ++r) sum += (input < inputs ? x[r * inputs + input] : 1) * dy[r * outputs + output];
    (input < inputs ? dw[i] : db[output]) = sum;
}

// The gradient before the tanh that made x.
extern "C" __global__ void input_gradient(const float* x, const float* w, const float* dy, float* dx,
                                          unsigned rows, unsigned inputs, unsigned outputs) {
    ONE_THREAD_EACH(i, rows * inputs);
    float sum = 0;
#pragma unroll 1
    for (unsigned k = 0; k < outputs; ++k) sum += dy[i / inputs * outputs + k] * w[i % inputs * outputs + k];
    dx[i] = sum * (1 - x[i] * x[i]);
}

extern "C" __global__ void descend(float* parameters, const float* gradients, float rate, unsigned count) {
    ONE_THREAD_EACH(i, count);
    parameters[i] -= rate * gradients[i];
}
