// Moving and adding vectors at any address, in buffers of any length, of a type that is chosen at run time.
#pragma once

#include "arithmetic.cuh"

// Tests define these, to hold threads up and to show that each protection is needed.
#ifndef NCCL_RS_STALL
#define NCCL_RS_STALL()
#endif
#ifndef NCCL_RS_HAS
#define NCCL_RS_HAS(protection) true
#endif

constexpr unsigned VECTOR_BYTES = sizeof(Vector);

// So many loads are under way in a thread at once. A kernel has too few threads to hide the memory's
// latency otherwise.
constexpr unsigned LOADS = 8;

__device__ __noinline__ inline Vector load_narrowly(const char* from, unsigned bytes) {
    Vector vector = {};
    if (((size_t)from | bytes) % 2 == 0) {
#pragma unroll
        for (unsigned i = 0; i < 8; ++i)
            if (2 * i < bytes) vector.word[i / 2] |= unsigned(((const unsigned short*)from)[i]) << i % 2 * 16;
    } else {
#pragma unroll
        for (unsigned i = 0; i < 16; ++i)
            if (i < bytes) vector.word[i / 4] |= unsigned((unsigned char)from[i]) << i % 4 * 8;
    }
    return vector;
}

__device__ __noinline__ inline void store_narrowly(char* to, unsigned bytes, Vector vector) {
    if (((size_t)to | bytes) % 2 == 0) {
#pragma unroll
        for (unsigned i = 0; i < 8; ++i)
            if (2 * i < bytes) ((unsigned short*)to)[i] = vector.word[i / 2] >> i % 2 * 16;
    } else {
#pragma unroll
        for (unsigned i = 0; i < 16; ++i)
            if (i < bytes) to[i] = vector.word[i / 4] >> i % 4 * 8;
    }
}

// The rest of a buffer, of which one vector is moved. With no bytes left, nothing is touched.
struct Bytes {
    const char* start;
    int left;

    __device__ Bytes operator+(unsigned offset) const { return {start + offset, left - int(offset)}; }
    __device__ Bytes only_if(bool is_wanted) const { return {start, is_wanted ? left : 0}; }

    __device__ bool is_wide() const { return left >= int(VECTOR_BYTES) && (size_t)start % VECTOR_BYTES == 0; }
    __device__ bool is_narrow() const { return left > 0 && !is_wide(); }
    __device__ unsigned count() const { return min(unsigned(left), VECTOR_BYTES); }

    __device__ void store(Vector vector) const {
        if (is_wide()) store_16_bytes((char*)start, vector.word);
        if (is_narrow()) store_narrowly((char*)start, count(), vector);
    }
};

// A vector from each of `from(0)` to `from(N - 1)`.
template <unsigned N>
struct Loaded {
    Vector at[N] = {};

    template <typename From>
    __device__ explicit Loaded(From from) {
        NCCL_RS_STALL();
        bool has_narrow = false;
#pragma unroll
        for (unsigned i = 0; i < N; ++i) {
            load_16_bytes_if(from(i).is_wide(), from(i).start, at[i].word);
            has_narrow |= from(i).is_narrow();
        }
        if (!has_narrow) return;
#pragma unroll
        for (unsigned i = 0; i < N; ++i)
            if (from(i).is_narrow()) at[i] = load_narrowly(from(i).start, from(i).count());
    }
};

__device__ inline Vector load(Bytes from) {
    return Loaded<1>([&](unsigned) { return from; }).at[0];
}

enum Type : unsigned { TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_BYTES };

// Runs `body` with a value of that type of float.
template <typename Body>
__device__ auto with_type(Type type, Body body) {
    return type == TYPE_F32 ? body(F32()) : type == TYPE_F16 ? body(F16()) : body(Bf16());
}

// A sum of no terms so far. It is -0.0, which changes nothing that is added to it.
template <typename T>
__device__ Floats<T> empty_sum() {
    Floats<T> total(Vector{});
#pragma unroll
    for (float& value : total.at) value = -0.0f;
    return total;
}

// Adds, in order, those of the first N terms that have a bit in `present`.
template <unsigned N>
__device__ Vector add_up(Type type, const Vector* terms, unsigned present, unsigned divisor) {
    return with_type(type, [&](auto of) {
        auto total = empty_sum<decltype(of)>();
#pragma unroll
        for (unsigned i = 0; i < N; ++i)
            if (present >> i & 1) total.add(terms[i]);
        return total.rounded(divisor);
    });
}
