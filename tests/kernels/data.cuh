// Kernels that give a call fresh data, and check what it made of them.
#pragma once

// The elements on either side of a call's, which it must leave alone.
constexpr unsigned MARGIN = 8;

struct Shape {
    unsigned seed, ranks, divisor, rows, row_len;
    // How many elements the buffers lie past the margin.
    unsigned offset;
    bool has_norm, is_in_place;
    // Both norms share their code, so some calls are also held to its definition, which is slow.
    bool checks_definition;
    // Of a call on parts: each one's first element, and the end of the last.
    unsigned starts[MOST_RANKS + 1];
    bool skips_adding, skips_sharing;
};

// One rank's. `sum` and `added` are to hold what `x` and `residual` must.
struct Buffers {
    char *input, *x, *residual, *weight, *sum, *added;
    unsigned* errors;
};

__host__ __device__ inline unsigned mix(unsigned a, unsigned b) {
    unsigned bits = (a + 1) * 0x9e3779b9u ^ b;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

// An all-gather takes any bytes.
struct U8 {
    using Bits = unsigned char;
    static __device__ float widen(unsigned word, unsigned) { return word; }
    static __device__ unsigned narrow(const float* values) { return __float_as_uint(values[0]) >> 8; }
};

template <typename T>
__device__ typename T::Bits narrow_one(float value) {
    const float pair[2] = {value, 0};
    return T::narrow(pair);
}

// Every fifth is -0.0, whose sign a sum must keep. A norm's rows are spared infinities and NaN.
template <typename T>
__device__ typename T::Bits term(const Shape& shape, unsigned source, unsigned i) {
    const unsigned bits = mix(shape.seed * 16 + source, i);
    if (i % 5 == 0) return narrow_one<T>(-0.0f);
    if (i % 5 == 1 && !shape.has_norm) return bits;
    return narrow_one<T>(int(bits) / float(1u << (28 + bits % 4)));
}

template <typename T>
__device__ typename T::Bits ordered_sum(const Shape& shape, unsigned i) {
    float total = T::widen(term<T>(shape, 0, i), 0);
    for (unsigned rank = 1; rank < shape.ranks; ++rank) total = __fadd_rn(total, T::widen(term<T>(shape, rank, i), 0));
    return narrow_one<T>(__fdiv_rn(total, shape.divisor));
}

// What an element of `rank`'s output must become, if it was `before`.
template <typename T>
__device__ typename T::Bits result(const Shape& shape, unsigned rank, unsigned i, typename T::Bits before) {
    unsigned owner = 0;
    while (owner + 1 < shape.ranks && shape.starts[owner + 1] <= i) ++owner;
    if (shape.skips_sharing && owner != rank) return before;
    return shape.skips_adding ? term<T>(shape, owner, i) : ordered_sum<T>(shape, i);
}

#define FOR_EACH(i, count) \
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

template <typename T>
__global__ void fill(Shape shape, unsigned rank, Buffers buffers) {
    using Bits = typename T::Bits;
    const unsigned first = MARGIN + shape.offset, count = shape.rows * shape.row_len;
    FOR_EACH(at, first + count + MARGIN) {
        const unsigned i = at - first;
        const Bits junk = Bits(0x1234), own = i < count ? term<T>(shape, rank, i) : junk;
        ((Bits*)buffers.input)[at] = own;
        ((Bits*)buffers.x)[at] = shape.is_in_place ? own : junk;
        ((Bits*)buffers.sum)[at] = i < count ? result<T>(shape, rank, i, ((Bits*)buffers.x)[at]) : junk;
        ((Bits*)buffers.residual)[at] = ((Bits*)buffers.added)[at] = term<T>(shape, 8, i);
        ((Bits*)buffers.weight)[at] = term<T>(shape, 9, i);
    }
}

template <typename T>
__device__ bool differ(typename T::Bits a, typename T::Bits b) {
    const float left = T::widen(a, 0), right = T::widen(b, 0);
    return a != b && (left == left || right == right);
}

template <typename T>
__global__ void check(Shape shape, Buffers buffers, float eps) {
    using Bits = typename T::Bits;
    const Bits *x = (Bits*)buffers.x, *residual = (Bits*)buffers.residual;
    const unsigned first = MARGIN + shape.offset;
    FOR_EACH(at, first + shape.rows * shape.row_len + MARGIN) {
        if (differ<T>(x[at], ((Bits*)buffers.sum)[at]) || residual[at] != ((Bits*)buffers.added)[at]) *buffers.errors = 1;
    }
    FOR_EACH(row, shape.checks_definition ? shape.rows : 0) {
        const unsigned start = row * shape.row_len;
        double squares = 0;
        for (unsigned i = start; i < start + shape.row_len; ++i) {
            const float added = __fadd_rn(T::widen(ordered_sum<T>(shape, i), 0), T::widen(term<T>(shape, 8, i), 0));
            if (residual[first + i] != narrow_one<T>(added)) *buffers.errors = 1;
            squares += double(T::widen(residual[first + i], 0)) * T::widen(residual[first + i], 0);
        }
        for (unsigned i = 0; i < shape.row_len; ++i) {
            const double weighed = double(T::widen(residual[first + start + i], 0)) * T::widen(term<T>(shape, 9, i), 0);
            const double expected = weighed / sqrt(squares / shape.row_len + eps);
            const double limit = fabs(expected) * (sizeof(Bits) == 4 ? 2e-6 : 4e-3) + 4e-8;
            if (!(fabs(T::widen(x[first + start + i], 0) - expected) <= limit)) *buffers.errors = 1;
        }
    }
}

// Lays all ranks' terms out as the local sum takes them, each rank's in `vectors`.
template <typename T>
__global__ void fill_parts(Shape shape, unsigned vectors, char* parts) {
    const unsigned count = vectors * PER_VECTOR<T>;
    FOR_EACH(i, shape.ranks * count) ((typename T::Bits*)parts)[i] = term<T>(shape, i / count, i % count);
}

__global__ void set_epoch(Counters* counters, unsigned epoch) {
    for (unsigned& copy : counters->epoch) copy = epoch;
}

__global__ void add_to_flags(Counters* counters, unsigned long long count) {
    for (unsigned block = 0; block < MOST_BLOCKS; ++block) {
        counters->raised[block] += count;
        for (auto& flag : counters->flags[block]) flag += count;
    }
}
