// Calls on a buffer that has one part for each rank.
//
// A reduce-scatter *adds* each part on its owner, in rank order. In an all-gather each owner *shares*
// its part with all. An all-reduce does both.
#pragma once

#include "peers.cuh"
#include "pieces.cuh"

struct Parts {
    Peers peers;
    // All parts if the call adds, or else this rank's.
    const char* input;
    // All parts if the call shares, or else this rank's.
    char* output;
    // In bytes. A part may be empty, but not all of them.
    size_t starts[MOST_RANKS];
    size_t lengths[MOST_RANKS];
    size_t own_start;
    size_t own_length;
    // For the pipeline, how many each block takes.
    size_t tiles;
    // For the direct kernel, how far apart the ranks' windows lie.
    size_t input_step;
    size_t output_step;
    // For the pipeline, where its slots begin in an inbox, and each block's share of them.
    unsigned slots_start;
    unsigned block_bytes;
    // What a block takes of a part at a time, in whole vectors. In packets, it is a part's length.
    unsigned chunk_bytes;
    // With TYPE_BYTES it does not add.
    Type data_type;
    unsigned divisor;
    unsigned shares;

    __device__ bool adds() const { return data_type != TYPE_BYTES; }

    // The bytes from `offset` on, of a part that has `length`, but no more than a chunk.
    __device__ int left(size_t length, size_t offset) const { return length > offset ? min(length - offset, size_t(chunk_bytes)) : 0; }

    __device__ Bytes of(const char* whole, unsigned rank, size_t offset) const {
        return {whole + starts[rank] + offset, left(lengths[rank], offset)};
    }

    __device__ Bytes own_input(size_t offset) const { return {input + (adds() ? own_start : 0) + offset, left(own_length, offset)}; }
    __device__ Bytes own_output(size_t offset) const { return {output + (shares ? own_start : 0) + offset, left(own_length, offset)}; }
};

// The piece of `chunk` from `offset` on. `other` is the chunk's other end, unless that is in an inbox.
template <unsigned TERMS>
__device__ Piece piece_of(const Parts& call, Bytes chunk, unsigned offset, const char* other = nullptr) {
    return {min((chunk + offset).left, int(PIECE_BYTES<TERMS>)), are_whole(chunk.start, other), call.data_type, call.divisor};
}

// Makes this rank's chunk of the result. `term(rank)` is another rank's input to it, and `to(rank)`
// is where it goes for another rank. `streamed` is as for `move`.
template <typename Term, typename To>
__device__ void make_own_chunk(const Parts& call, Dealer& dealer, size_t offset, Term term, To to, unsigned streamed) {
    const Peers& peers = call.peers;
    const Bytes input = call.own_input(offset), output = call.own_output(offset);
    const unsigned own = 1u << peers.rank;
    const auto make = [&](auto terms) {
        constexpr unsigned TERMS = terms.VALUE, BYTES = PIECE_BYTES<TERMS>;
        dealer.for_each((input.left + BYTES - 1) / BYTES, [&](unsigned i) {
            const auto source = [&](unsigned rank) { return (TERMS == 1 || rank == peers.rank ? input.start : term(rank)) + i * BYTES; };
            const auto target = [&](unsigned rank) { return (rank == peers.rank ? output.start : to(rank)) + i * BYTES; };
            move<TERMS>(piece_of<TERMS>(call, input, i * BYTES, output.start), places(TERMS == 1 ? own : peers.all(), source),
                        places(call.shares ? peers.all() : own, target), streamed);
        });
    };
    call.adds() ? with_most(peers.ranks, make) : make(Constant<1u>());
}
