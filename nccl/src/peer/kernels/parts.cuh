// Calls on a buffer that has one part for each rank.
//
// A reduce-scatter *adds* each part on its owner, in rank order. In an all-gather each owner *shares*
// its part with all. An all-reduce does both.
#pragma once

#include "packets.cuh"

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
    size_t longest;
    // For the direct kernel, how far apart the ranks' windows lie.
    size_t input_step;
    size_t output_step;
    // For the pipeline, where its slots begin in an inbox, and each block's share of them.
    unsigned slots_start;
    unsigned block_bytes;
    // What a block takes of a part at a time, in whole vectors.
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

// An all-gather or a reduce-scatter in packets. Its parts are equal, and one chunk each. In place, the
// thread that writes a vector is the one that has read it.
template <unsigned MOST>
__device__ void one_shot(const Parts& call) {
    const Peers& peers = call.peers;
    const unsigned first = (blockIdx.x * blockDim.x + threadIdx.x) * VECTOR_BYTES, step = gridDim.x * blockDim.x * VECTOR_BYTES;
    Link link(peers);
#pragma unroll 1
    for (unsigned at = first; at < call.own_length; at += step) {
        if (call.shares) {
            const Vector own = load(call.own_input(0) + at);
            link.send_to_others(at / VECTOR_BYTES, own);
            (call.own_output(0) + at).store(own);
            continue;
        }
        const Loaded<MOST> terms([&](unsigned to) { return (call.of(call.input, to, 0) + at).only_if(to != peers.rank); });
#pragma unroll
        for (unsigned to = 0; to < MOST; ++to)
            if (peers.others() >> to & 1) link.send(to, at / VECTOR_BYTES, terms.at[to]);
    }
#pragma unroll 1
    for (unsigned at = first; at < call.own_length; at += step) {
        Packets packets[MOST];
        link.receive_from_all(at / VECTOR_BYTES, load((call.own_input(0) + at).only_if(!call.shares)), packets);
        Vector terms[MOST];
#pragma unroll
        for (unsigned from = 0; from < MOST; ++from) {
            terms[from] = packets[from].data();
            (call.of(call.output, from, 0) + at).only_if(call.shares && from != peers.rank).store(terms[from]);
        }
        if (!call.shares) (call.own_output(0) + at).store(add_up<MOST>(call.data_type, terms, peers.all(), call.divisor));
    }
    link.finish();
}

// All warps of a block but the last move a chunk together. A thread takes vectors so far apart.
__device__ inline unsigned chunk_step() { return (blockDim.x - WARP) * VECTOR_BYTES; }

// Copies a chunk from `from(rank)` to `to(rank)` for each other rank.
template <unsigned MOST, typename From, typename To>
__device__ void copy_each(const Parts& call, From from, To to) {
#pragma unroll 1
    for (unsigned at = threadIdx.x * VECTOR_BYTES; at < call.chunk_bytes; at += LOADS / MOST * chunk_step()) {
        const auto of = [&](auto end, unsigned i) { return (end(i % MOST) + (at + i / MOST * chunk_step())).only_if(i % MOST != call.peers.rank); };
        const Loaded<LOADS> vectors([&](unsigned i) { return of(from, i); });
#pragma unroll
        for (unsigned i = 0; i < LOADS; ++i) of(to, i).store(vectors.at[i]);
    }
}

// Makes this rank's chunk of the result. `term(rank)` is another rank's input to it, and `to(rank)`
// is where it goes for another rank.
template <unsigned MOST, typename Term, typename To>
__device__ void make_own_chunk(const Parts& call, size_t offset, Term term, To to) {
    const Peers& peers = call.peers;
    const Bytes input = call.own_input(offset), output = call.own_output(offset);
    const auto write = [&](unsigned at, Vector result) {
        (output + at).store(result);
#pragma unroll
        for (unsigned rank = 0; rank < MOST; ++rank)
            (Bytes{to(rank), input.left} + at).only_if(call.shares && peers.others() >> rank & 1).store(result);
    };
#pragma unroll 1
    for (int at = threadIdx.x * VECTOR_BYTES; at < input.left; at += LOADS / MOST * chunk_step()) {
        const Loaded<LOADS> terms([&](unsigned i) {
            const unsigned rank = i % MOST;
            const Bytes from = {rank == peers.rank || !call.adds() ? input.start : term(rank), input.left};
            return (from + (at + i / MOST * chunk_step())).only_if(call.adds() ? rank < peers.ranks : rank == 0);
        });
#pragma unroll
        for (unsigned i = 0; i < LOADS; i += MOST)
            write(at + i / MOST * chunk_step(), call.adds() ? add_up<MOST>(call.data_type, terms.at + i, peers.all(), call.divisor) : terms.at[i]);
    }
}
