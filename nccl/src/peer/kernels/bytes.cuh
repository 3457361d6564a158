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

// What a warp moves with one instruction.
constexpr unsigned STRIPE_BYTES = WARP * VECTOR_BYTES;

// So many loads are under way in a thread at once. A kernel has too few threads to hide the memory's
// latency otherwise.
constexpr unsigned LOADS = 8;

__device__ inline unsigned lane() { return threadIdx.x % WARP; }

// Clears the lowest bit that is set, and returns its number.
__device__ inline unsigned take_lowest(unsigned& bits) {
    const unsigned lowest = __ffs(bits) - 1;
    bits &= bits - 1;
    return lowest;
}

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
};

// Whether all of these addresses and lengths are whole numbers of vectors. Code that knows so, as
// IS_WHOLE, needs few instructions to move one.
template <typename... Numbers>
__device__ bool are_whole(Numbers... numbers) {
    return (size_t(numbers) | ...) % VECTOR_BYTES == 0;
}

template <bool IS_WHOLE = false>
__device__ void store(Bytes to, Vector vector) {
    store_16_bytes_if(IS_WHOLE ? to.left > 0 : to.is_wide(), (char*)to.start, vector.word);
    if (!IS_WHOLE && to.is_narrow()) store_narrowly((char*)to.start, to.count(), vector);
}

// A vector from each of `from(0)` to `from(N - 1)`.
template <unsigned N, bool IS_WHOLE = false>
struct Loaded {
    Vector at[N] = {};

    template <typename From>
    __device__ explicit Loaded(From from) {
        NCCL_RS_STALL();
#pragma unroll
        for (unsigned i = 0; i < N; ++i) load_16_bytes_if(IS_WHOLE ? from(i).left > 0 : from(i).is_wide(), from(i).start, at[i].word);
#pragma unroll
        for (unsigned i = 0; i < N; ++i)
            if (!IS_WHOLE && from(i).is_narrow()) at[i] = load_narrowly(from(i).start, from(i).count());
    }
};

template <bool IS_WHOLE = false>
__device__ Vector load(Bytes from) {
    return Loaded<1, IS_WHOLE>([&](unsigned) { return from; }).at[0];
}

// Gives `load(at)`, `load(at + step)` and so on. Each is loaded one ahead of its use, and so one too many.
template <typename Load, typename Value>
struct Ahead {
    unsigned at, step;
    Load load;
    Value next;

    __device__ Value take() {
        const Value value = next;
        next = load(at += step);
        return value;
    }
};

template <typename Load>
__device__ auto read_ahead(unsigned first, unsigned step, Load load) {
    return Ahead<Load, decltype(load(first))>{first, step, load, load(first)};
}

enum Type : unsigned { TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_BYTES };

// Runs `body` with a value of that type of float.
template <typename Body>
__device__ auto with_type(Type type, Body body) {
    return type == TYPE_F32 ? body(F32()) : type == TYPE_F16 ? body(F16()) : body(Bf16());
}

// All -0.0, which changes nothing that it is added to.
__device__ inline Vector no_term(Type type) {
    const unsigned word = type == TYPE_F32 ? 0x80000000 : 0x80008000;
    return {{word, word, word, word}};
}

// Replaces each list's first term with the sum of all, in order.
template <unsigned SUMS, unsigned TERMS>
__device__ void add_up(Type type, Vector (&lists)[SUMS][TERMS], unsigned divisor) {
    with_type(type, [&](auto of) {
#pragma unroll
        for (auto& terms : lists) {
            Floats<decltype(of)> total(terms[0]);
#pragma unroll
            for (unsigned i = 1; i < TERMS; ++i) total.add(terms[i]);
            terms[0] = total.rounded(divisor);
        }
    });
}
