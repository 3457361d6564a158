// An all-gather or a reduce-scatter in packets. Its parts are equal, and one chunk each. In place, the
// thread that writes a vector is the one that has read it.
#pragma once

#include "packets.cuh"
#include "parts.cuh"

// For this thread's offsets in a part.
template <typename Load>
__device__ auto read_part(Load load) {
    return read_ahead((blockIdx.x * blockDim.x + threadIdx.x) * VECTOR_BYTES, gridDim.x * blockDim.x * VECTOR_BYTES, load);
}

__device__ inline Bytes part_of(const Parts& call, const char* whole, unsigned rank) {
    return {whole + rank * call.chunk_bytes, int(call.chunk_bytes)};
}

template <unsigned MOST, bool IS_WHOLE>
__device__ void all_gather(const Parts& call) {
    const Peers& peers = call.peers;
    auto inputs = read_part([&](unsigned at) { return load<IS_WHOLE>(part_of(call, call.input, 0) + at); });
    const unsigned first = inputs.at;
    Link link(peers);
#pragma unroll 1
    for (unsigned at = first; at < call.chunk_bytes; at = inputs.at) {
        const Vector own = inputs.take();
        link.send_to_others(at / VECTOR_BYTES, own);
        store<IS_WHOLE>(part_of(call, call.output, peers.rank) + at, own);
    }
#pragma unroll 1
    for (unsigned at = first; at < call.chunk_bytes; at += inputs.step) {
        Packets packets[MOST];
        link.receive_from_all(at / VECTOR_BYTES, {}, packets);
#pragma unroll
        for (unsigned from = 0; from < MOST; ++from)
            store<IS_WHOLE>((part_of(call, call.output, from) + at).only_if(peers.others() >> from & 1), packets[from].data());
    }
    link.finish();
}

template <unsigned MOST, bool IS_WHOLE>
__device__ void reduce_scatter(const Parts& call) {
    const Peers& peers = call.peers;
    auto inputs = read_part([&](unsigned at) {
        return Loaded<MOST - 1, IS_WHOLE>([&](unsigned i) { return (part_of(call, call.input, peers.other(i)) + at).only_if(i + 1 < peers.ranks); });
    });
    auto own = read_part([&](unsigned at) { return load<IS_WHOLE>(part_of(call, call.input, peers.rank) + at); });
    Link link(peers);
#pragma unroll 1
    for (unsigned at = inputs.at; at < call.chunk_bytes; at = inputs.at) {
        const auto terms = inputs.take();
#pragma unroll
        for (unsigned i = 0; i < MOST - 1; ++i)
            if (i + 1 < peers.ranks) link.send(peers.other(i), at / VECTOR_BYTES, terms.at[i]);
    }
#pragma unroll 1
    for (unsigned at = own.at; at < call.chunk_bytes; at = own.at)
        store<IS_WHOLE>(part_of(call, call.output, 0) + at,
                        link.receive_sum<MOST>(at / VECTOR_BYTES, own.take(), call.data_type, peers.all(), call.divisor));
    link.finish();
}

__device__ inline void one_shot(const Parts& call) {
    with_bounds(call.peers.ranks, are_whole(call.input, call.output, call.chunk_bytes), [&](auto most, auto is_whole) {
        call.shares ? all_gather<most.VALUE, is_whole.VALUE>(call) : reduce_scatter<most.VALUE, is_whole.VALUE>(call);
    });
}
