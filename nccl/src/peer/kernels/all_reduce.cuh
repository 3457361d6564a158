// The all-reduce in packets, with or without a norm.
//
// One-shot: each rank sends all of its input to every other, and each adds it all up.
// Two-shot: each rank sends a vector only to its owner, which adds it up and sends the sum to all.
// Both add in rank order.
#pragma once

#include "packets.cuh"

struct Call {
    Rows out;
    const char* input;
    Peers peers;
    unsigned divisor;
    unsigned is_two_shot;
};

// Writes the sums, or their norm. `terms` reads what `sum_of` needs for each. The thread that sends
// a vector also writes its result, so in place it has read it by then.
template <typename T, typename Terms, typename SumOf>
__device__ void write_sums(const Rows& out, Terms& terms, SumOf sum_of) {
    const auto next_sum = [&] {
        const unsigned i = terms.cursor.index();
        return sum_of(i, terms.take());
    };
    if (out.weight) return add_rms_norm<T>(out, next_sum);
#pragma unroll 1
    while (!terms.cursor.is_done()) {
        const Place<T> place = terms.cursor.place();
        place.store(out.x, next_sum());
    }
}

template <typename T, typename Inputs>
__device__ void one_shot(const Call& call, Link& link, Inputs inputs) {
#pragma unroll 1
    for (Inputs unsent = inputs; !unsent.cursor.is_done();) {
        const unsigned i = unsent.cursor.index();
        link.send_to_others(i, unsent.take());
    }
    write_sums<T>(call.out, inputs, [&](unsigned i, Vector own) { return link.receive_sum<T>(i, own, call.divisor); });
}

// The ranks own a warp's worth of vectors each, in turn. A sender's first slots hold what it has for
// this rank to add, and the next its own sums.
template <typename T, typename Inputs>
__device__ void two_shot(const Call& call, Link& link, Inputs inputs) {
    const Rows& out = call.out;
    const unsigned columns = out.row_vectors<T>(), vectors = unsigned(out.rows) * columns;
    const unsigned turn = WARP * call.peers.ranks, owned = (vectors + turn - 1) / turn * WARP;
    const auto owner_of = [&](unsigned i) { return i % turn / WARP; };
    const auto slot_of = [&](unsigned i) { return i / turn * WARP + i % WARP; };

#pragma unroll 1
    while (!inputs.cursor.is_done()) {
        const unsigned i = inputs.cursor.index();
        const Vector term = inputs.take();
        if (owner_of(i) != call.peers.rank) link.send(owner_of(i), slot_of(i), term);
    }
    // The blocks take turns by the warp, so that they share the work of a small call too.
    const unsigned first_slot = (threadIdx.x / WARP * gridDim.x + blockIdx.x) * WARP + threadIdx.x % WARP;
#pragma unroll 1
    for (unsigned slot = first_slot; slot < owned; slot += gridDim.x * blockDim.x) {
        const unsigned i = slot / WARP * turn + call.peers.rank * WARP + slot % WARP;
        if (i >= vectors) break;
        const Vector sum = link.receive_sum<T>(slot, out.place<T>(i / columns, i % columns).load(call.input), call.divisor);
        link.send_to_others(owned + slot, sum);
        // Another block may be the one to write it out, and must not before the input was read.
        link.send(call.peers.rank, owned + slot, sum);
    }
    const auto peek = [&](const Cursor<T>& at) { return link.peek(owner_of(at.index()), owned + slot_of(at.index())); };
    Reader<T, Packets, decltype(peek)> sums(out, peek);
    write_sums<T>(out, sums, [&](unsigned i, Packets early) {
        return link.has_come(early) ? early.data() : link.receive(owner_of(i), owned + slot_of(i));
    });
}

template <typename T>
__device__ void all_reduce(const Call& call) {
    // Before the link, so that the first vector and the epoch are on their way together.
    const auto inputs = read_vectors<T>(call.out, call.input);
    Link link(call.peers);
    call.is_two_shot ? two_shot<T>(call, link, inputs) : one_shot<T>(call, link, inputs);
    link.finish();
}
