// A small layer, whose time would go on fences and not on bytes, sends packets.
//
// Every row goes to every rank, since a receiver could not know which to await without a second trip to
// its memory. So each call hears from every rank, and the argument of packets.cuh holds as it stands. Only
// a rank's own kernels write what its experts read.
#pragma once

#include "../../peer/kernels/packets.cuh"
#include "transfer.cuh"

__device__ inline unsigned vectors_in(unsigned bytes) { return (bytes + VECTOR_BYTES - 1) / VECTOR_BYTES; }

// The slots hold a rank's rows, then its scales, and then a choice each.
template <unsigned MOST, bool IS_WHOLE>
__device__ void dispatch_in_packets(const Transfer& call) {
    const Routing& routing = call.routing;
    const unsigned first_scale = vectors_in(routing.max_tokens * call.rows.row_bytes);
    const unsigned first_choice = first_scale + vectors_in(routing.max_tokens * call.floats.row_bytes);
    const auto matrix = [&](unsigned slot) { return slot < first_scale ? call.rows : call.floats; };
    // The slot's place in so many tokens' rows, among those of rank `of`.
    const auto place = [&](unsigned slot, const char* rows, unsigned of, unsigned tokens) {
        const unsigned bytes = matrix(slot).row_bytes;
        return Bytes{rows + of * routing.max_tokens * bytes, int(tokens * bytes)} + (slot < first_scale ? slot : slot - first_scale) * VECTOR_BYTES;
    };
    const auto keep_row = [&](unsigned slot, unsigned from, bool is_wanted, Vector vector) {
        store<IS_WHOLE>(place(slot, matrix(slot).through, from, routing.max_tokens).only_if(is_wanted), vector);
    };
    // After an abort the vector is junk, but the experts still find no id except their own.
    const auto keep_choice = [&](unsigned slot, unsigned from, Vector vector) {
        const bool is_own = routing.is_on(routing.rank, vector.word[0]);
        const unsigned choice = from * routing.choices() + slot - first_choice;
        routing.received_ids[choice] = is_own ? int(vector.word[0]) : -1;
        routing.received_weights[choice] = is_own ? __uint_as_float(vector.word[1]) : 0;
    };
    Link link(call.peers);
    for_each_in_grid(first_choice + routing.choices(), [&](unsigned slot) {
        Vector own = load<IS_WHOLE>(place(slot, matrix(slot).from, 0, routing.tokens).only_if(slot < first_choice));
        if (slot >= first_choice) {
            const Choice made = routing.send(slot - first_choice);
            own = {{unsigned(made.id), __float_as_uint(made.weight)}};
        }
        link.send_to_others(slot, own);
        slot < first_choice ? keep_row(slot, routing.rank, true, own) : keep_choice(slot, routing.rank, own);
    });
    for_each_in_grid(first_choice + routing.choices(), [&](unsigned slot) {
        Packets packets[MOST];
        link.receive_from_all(slot, {}, packets);
        if (slot < first_choice) {
#pragma unroll
            for (unsigned from = 0; from < MOST; ++from) keep_row(slot, from, call.peers.others() >> from & 1, packets[from].data());
            return;
        }
#pragma unroll
        for (unsigned from = 0; from < MOST; ++from)
            if (call.peers.others() >> from & 1) keep_choice(slot, from, packets[from].data());
    });
    link.finish();
}

// The slots hold the results for a rank's tokens, each in whole warps, and then a choice's float each.
template <unsigned MOST, bool IS_WHOLE>
__device__ void combine_in_packets(const Transfer& call) {
    const Peers& peers = call.peers;
    const Routing& routing = call.routing;
    const Matrix& rows = call.rows;
    const unsigned vectors = (vectors_in(rows.row_bytes) + WARP - 1) / WARP * WARP, first_choice = routing.max_tokens * vectors;
    const float* floats = (const float*)call.floats.from;
    // The slot's place among the tokens of rank `of`.
    const auto place = [&](unsigned slot, const char* all, unsigned of) {
        return (rows.row(all, of * routing.max_tokens + slot / vectors) + slot % vectors * VECTOR_BYTES).only_if(slot < first_choice);
    };
    struct Own {
        Vector result;
        int id;
    };
    auto own = read_ahead(blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x, [&](unsigned slot) {
        return Own{load<IS_WHOLE>(place(slot, rows.from, peers.rank)), routing.id_of_lane(routing.sent_ids, slot / vectors, slot < first_choice)};
    });
    Link link(peers);
    for_each_in_grid(first_choice, [&](unsigned slot) {
        const Loaded<MOST - 1, IS_WHOLE> results([&](unsigned i) { return place(slot, rows.from, peers.other(i)).only_if(i + 1 < peers.ranks); });
#pragma unroll
        for (unsigned i = 0; i < MOST - 1; ++i)
            if (i + 1 < peers.ranks) link.send(peers.other(i), slot, results.at[i]);
    });
    for_each_in_grid(floats ? routing.choices() : 0, [&](unsigned choice) {
#pragma unroll 1
        for (unsigned to = 0; to < peers.ranks; ++to) link.send(to, first_choice + choice, {{__float_as_uint(floats[to * routing.choices() + choice])}});
    });
#pragma unroll 1
    for (unsigned slot = own.at; slot < first_choice; slot = own.at) {
        const auto [result, id] = own.take();
        const Bytes to = place(slot, rows.to, 0).only_if(slot < routing.tokens * vectors);
        store<IS_WHOLE>(to, link.receive_sum<MOST>(slot, result, rows.data_type, call.owners(id), 1));
    }
    for_each_in_grid(floats ? routing.tokens * routing.top_k : 0, [&](unsigned choice) {
        const int id = routing.sent_ids[choice];
        ((unsigned*)call.floats.to)[choice] = id == -1 ? 0 : link.receive(routing.owner(id), first_choice + choice).word[0];
    });
    link.finish();
}

__device__ inline void dispatch_in_packets(const Transfer& call) {
    with_bounds(call.peers.ranks, are_whole(call.rows.from, call.rows.row_bytes, call.floats.from, call.floats.row_bytes),
                [&](auto most, auto is_whole) { dispatch_in_packets<most.VALUE, is_whole.VALUE>(call); });
}

__device__ inline void combine_in_packets(const Transfer& call) {
    with_bounds(call.peers.ranks, are_whole(call.rows.from, call.rows.to, call.rows.row_bytes),
                [&](auto most, auto is_whole) { combine_in_packets<most.VALUE, is_whole.VALUE>(call); });
}
