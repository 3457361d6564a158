// Copying and adding with plain loads and stores. A warp takes a *piece* of a buffer at a time.
#pragma once

#include "bytes.cuh"

// The longest piece of a sum of so many terms. A copy has one.
template <unsigned TERMS>
constexpr unsigned PIECE_BYTES = LOADS / TERMS * STRIPE_BYTES;

struct Piece {
    // With none or fewer, nothing is touched.
    int bytes;
    // Whether it starts a vector, in each place that it comes from or goes to.
    bool is_aligned;
    // For a sum.
    Type data_type;
    unsigned divisor;
};

// A piece's places: `at(rank)` for each rank that has a bit in `ranks`.
template <typename At>
struct Places {
    unsigned ranks;
    At at;

    // Leaves out the lowest rank, and returns its place.
    __device__ char* take() { return (char*)at(take_lowest(ranks)); }
};

template <typename At>
__device__ Places<At> places(unsigned ranks, At at) {
    return {ranks, at};
}

__device__ inline auto only(const char* place) {
    return places(1, [=](unsigned) { return place; });
}

// A vector at a time, from `offset` on.
template <unsigned TERMS, typename From, typename To>
__device__ void move_slowly(Piece piece, int offset, From from, To to) {
#pragma unroll 1
    for (; offset < piece.bytes; offset += STRIPE_BYTES) {
        From sources = from;
        const auto next = [&] { return load(Bytes{sources.take(), piece.bytes} + offset); };
        const Vector result = TERMS == 1 ? next() : with_type(piece.data_type, [&](auto of) {
            Floats<decltype(of)> total(sources.ranks != 0 ? no_term(piece.data_type) : Vector{});
#pragma unroll 1
            while (sources.ranks != 0) total.add(next());
            return total.rounded(piece.divisor);
        });
#pragma unroll 1
        for (To targets = to; targets.ranks != 0;) store(Bytes{targets.take(), piece.bytes} + offset, result);
    }
}

// Writes the sum of up to TERMS sources, in rank order, to each target. With none that is 0.0, and with
// TERMS of 1 it copies. One thread reads all terms of a vector before it writes any, so a target may be a
// source. Stores to the targets with a bit in `streamed` are streamed.
template <unsigned TERMS, typename From, typename To>
__device__ void move(Piece piece, From from, To to, unsigned streamed = 0) {
    constexpr unsigned VECTORS = LOADS / TERMS;
    const int whole = piece.is_aligned && piece.bytes > 0 ? piece.bytes & -int(VECTOR_BYTES) : 0, first = lane() * VECTOR_BYTES;
    const auto has = [&](unsigned i) { return first + int(i * STRIPE_BYTES) < whole; };
    NCCL_RS_STALL();
    if (has(0)) {
        Vector terms[VECTORS][TERMS];
        From sources = from;
#pragma unroll
        for (unsigned term = 0; term < TERMS; ++term) {
            const bool is_present = sources.ranks != 0;
            const char* start = sources.take() + first;
#pragma unroll
            for (unsigned i = 0; i < VECTORS; ++i) {
                terms[i][term] = term == 0 ? Vector{} : no_term(piece.data_type);
                load_16_bytes_if(is_present && has(i), start + i * STRIPE_BYTES, terms[i][term].word);
            }
        }
        if (TERMS > 1) add_up(piece.data_type, terms, piece.divisor);
#pragma unroll 1
        for (To targets = to; targets.ranks != 0;) {
            const bool is_streamed = targets.ranks & -targets.ranks & streamed;
            char* start = targets.take() + first;
#pragma unroll
            for (unsigned i = 0; i < VECTORS; ++i) {
                store_16_bytes_if(has(i) && !is_streamed, start + i * STRIPE_BYTES, terms[i][0].word);
                if (streamed) stream_16_bytes_if(has(i) && is_streamed, start + i * STRIPE_BYTES, terms[i][0].word);
            }
        }
    }
    if (whole < piece.bytes) move_slowly<TERMS>(piece, whole + first, from, to);
}

// Deals a block's pieces out to its first warps. Each loop goes on with the warp after the last one's.
class Dealer {
    const unsigned warps;
    unsigned next = threadIdx.x / WARP;

public:
    __device__ explicit Dealer(unsigned warps) : warps(warps) {}

    template <typename Body>
    __device__ void for_each(unsigned count, Body body) {
#pragma unroll 1
        for (; next < count; next += warps) body(next);
        next -= count;
    }
};
