// The sum and the norm. Every kernel takes them from here, and every step is one that IEEE 754
// defines, so a result has the same bits on each path and on each GPU.
#pragma once

#include "primitives.cuh"

constexpr unsigned WARP = 32;

// The order of the norm's additions depends on this, so a block that takes a norm has this many.
constexpr unsigned THREADS = 512;

// What one thread moves at a time.
struct alignas(16) Vector {
    unsigned word[4];
};

#ifndef NCCL_RS_HAS_BF16
// To the nearest, with ties to even and NaN as 0x7fff, like Ampere's instruction.
__device__ inline unsigned narrow_bf16(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ inline unsigned narrow_bf16_pair(float low, float high) { return narrow_bf16(low) | narrow_bf16(high) << 16; }
#endif

// Each type widens one element of a word, and narrows as many as a word holds.
struct F32 {
    using Bits = unsigned;
    static __device__ float widen(unsigned word, unsigned) { return __uint_as_float(word); }
    static __device__ unsigned narrow(const float* values) { return __float_as_uint(values[0]); }
};

struct F16 {
    using Bits = unsigned short;
    static __device__ float widen(unsigned word, unsigned half) { return widen_f16(word >> 16 * half); }
    static __device__ unsigned narrow(const float* values) { return narrow_f16(values[0]) | narrow_f16(values[1]) << 16; }
};

struct Bf16 {
    using Bits = unsigned short;
    static __device__ float widen(unsigned word, unsigned half) { return __uint_as_float(half ? word & 0xffff0000 : word << 16); }
    static __device__ unsigned narrow(const float* values) { return narrow_bf16_pair(values[0], values[1]); }
};

template <typename T>
constexpr unsigned PER_WORD = sizeof(unsigned) / sizeof(typename T::Bits);

template <typename T>
constexpr unsigned PER_VECTOR = 4 * PER_WORD<T>;

// A vector's elements in f32. A sum starts from its first term, since 0.0 + -0.0 would lose the sign.
template <typename T>
struct Floats {
    float at[PER_VECTOR<T>];

    __device__ explicit Floats(Vector vector) {
#pragma unroll
        for (unsigned i = 0; i < PER_VECTOR<T>; ++i) at[i] = T::widen(vector.word[i / PER_WORD<T>], i % PER_WORD<T>);
    }

    __device__ void add(Vector vector) {
        const Floats term(vector);
#pragma unroll
        for (unsigned i = 0; i < PER_VECTOR<T>; ++i) at[i] = __fadd_rn(at[i], term.at[i]);
    }

    // A division is many instructions, which would stand in the way of every plain sum.
    static __device__ __noinline__ Vector divided(Floats sum, float divisor) {
#pragma unroll
        for (float& value : sum.at) value = __fdiv_rn(value, divisor);
        return sum.rounded();
    }

    __device__ Vector rounded(unsigned divisor) const { return divisor == 1 ? rounded() : divided(*this, divisor); }

    __device__ Vector rounded() const {
        Vector vector;
#pragma unroll
        for (unsigned i = 0; i < 4; ++i) vector.word[i] = T::narrow(at + i * PER_WORD<T>);
        return vector;
    }
};

// One vector's elements in a user's buffer, which may have any alignment and end in the middle of it.
template <typename T>
struct Place {
    static constexpr unsigned BITS = 8 * sizeof(typename T::Bits);

    size_t first;
    unsigned count;

    __device__ Vector load(const char* buffer) const {
        const auto* from = (const typename T::Bits*)buffer + first;
        if (count == PER_VECTOR<T> && (size_t)from % sizeof(Vector) == 0) return *(const Vector*)from;
        unsigned long long low = 0, high = 0;
#pragma unroll 1
        for (unsigned i = count; i-- > 0;) high = high << BITS | low >> (64 - BITS), low = low << BITS | from[i];
        return {{unsigned(low), unsigned(low >> 32), unsigned(high), unsigned(high >> 32)}};
    }

    __device__ void store(char* buffer, Vector vector) const {
        auto* to = (typename T::Bits*)buffer + first;
        if (count == PER_VECTOR<T> && (size_t)to % sizeof(Vector) == 0) return store_16_bytes_if(true, (char*)to, vector.word);
        const auto pair = [&](unsigned i) { return (unsigned long long)vector.word[i + 1] << 32 | vector.word[i]; };
        unsigned long long low = pair(0), high = pair(2);
#pragma unroll 1
        for (unsigned i = 0; i < count; ++i) to[i] = low, low = low >> BITS | high << (64 - BITS), high >>= BITS;
    }
};

// A call's output. Without a norm it is one row, and `weight` is null.
struct Rows {
    char* x;
    char* residual;
    const char* weight;
    size_t rows;
    unsigned row_len;
    float eps;

    // Each row starts a new vector.
    template <typename T>
    __device__ unsigned row_vectors() const {
        return (row_len + PER_VECTOR<T> - 1) / PER_VECTOR<T>;
    }

    template <typename T>
    __device__ Place<T> place(size_t row, unsigned column) const {
        const unsigned first = column * PER_VECTOR<T>;
        return {row * row_len + first, min(row_len - first, PER_VECTOR<T>)};
    }
};

// Goes through one thread's vectors. With a norm a block takes whole rows, and otherwise the grid
// shares the one row.
template <typename T>
class Cursor {
    const Rows* out;
    unsigned first_column, step;

public:
    size_t row;
    unsigned column;

    __device__ explicit Cursor(const Rows& rows) : out(&rows) {
        column = first_column = threadIdx.x + (rows.weight ? 0 : blockIdx.x * blockDim.x);
        step = blockDim.x * (rows.weight ? 1 : gridDim.x);
        row = column >= rows.row_vectors<T>() ? rows.rows : rows.weight ? blockIdx.x : 0;
    }

    __device__ bool is_done() const { return row >= out->rows; }
    __device__ unsigned index() const { return unsigned(row) * out->row_vectors<T>() + column; }
    __device__ Place<T> place() const { return out->place<T>(row, column); }

    __device__ void advance() {
        column += step;
        if (column >= out->row_vectors<T>()) column = first_column, row += gridDim.x;
    }
};

// Loads a value for each of a thread's vectors, one ahead of its use. A kernel has too few threads
// to hide the memory's latency otherwise.
template <typename T, typename Value, typename Load>
struct Reader {
    Cursor<T> cursor;
    Load load;
    Value next = {};

    __device__ Reader(const Rows& rows, Load load) : cursor(rows), load(load) {
        if (!cursor.is_done()) next = load(cursor);
    }

    __device__ Value take() {
        const Value value = next;
        cursor.advance();
        if (!cursor.is_done()) next = load(cursor);
        return value;
    }
};

template <typename T>
__device__ auto read_vectors(const Rows& rows, const char* buffer) {
    const auto load = [=](const Cursor<T>& at) { return at.place().load(buffer); };
    return Reader<T, Vector, decltype(load)>(rows, load);
}

// Gives every thread the block's sum. Calls alternate `turn`, which spares each a second barrier.
__device__ inline float block_sum(float value, unsigned turn) {
    float* of_warp = block_floats() + turn * (THREADS / WARP);
#pragma unroll
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) value = __fadd_rn(value, __shfl_xor_sync(~0u, value, distance));
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll
    for (unsigned warp = 1; warp < THREADS / WARP; ++warp) value = __fadd_rn(value, of_warp[warp]);
    return value;
}

// Adds the sums to the residual, and writes the new residual's norm to `x`. `next_sum` gives this
// thread's, in the order of a Cursor.
template <typename T, typename NextSum>
__device__ void add_rms_norm(const Rows& out, NextSum next_sum) {
    auto residuals = read_vectors<T>(out, out.residual);
    const unsigned columns = out.row_vectors<T>(), own = threadIdx.x;
    const Vector first_weight = own < columns ? out.place<T>(0, own).load(out.weight) : Vector{};
    unsigned turn = 0;
#pragma unroll 1
    for (size_t row = blockIdx.x; row < out.rows; row += gridDim.x, turn ^= 1) {
        // Most rows have one vector for each thread, which then need not be read again.
        Vector first = {};
        float squares = 0;
#pragma unroll 1
        for (unsigned column = own; column < columns; column += THREADS) {
            const Place<T> place = out.place<T>(row, column);
            const Vector before = residuals.take();
            Floats<T> total(next_sum());
            total.add(before);
            const Vector after = total.rounded();
            place.store(out.residual, after);
            if (column == own) first = after;
            const Floats<T> values(after);
#pragma unroll
            for (float value : values.at) squares = __fmaf_rn(value, value, squares);
        }
        const float mean = __fdiv_rn(block_sum(squares, turn), out.row_len);
        const float scale = __frcp_rn(__fsqrt_rn(__fadd_rn(mean, out.eps)));
#pragma unroll 1
        for (unsigned column = own; column < columns; column += THREADS) {
            const Place<T> place = out.place<T>(row, column);
            Floats<T> values(column == own ? first : place.load(out.residual));
            const Floats<T> weight(column == own ? first_weight : out.place<T>(0, column).load(out.weight));
#pragma unroll
            for (unsigned i = 0; i < PER_VECTOR<T>; ++i) values.at[i] = __fmul_rn(__fmul_rn(values.at[i], scale), weight.at[i]);
            place.store(out.x, values.rounded());
        }
    }
}
