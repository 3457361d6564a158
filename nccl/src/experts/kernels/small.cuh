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
template <unsigned MOST>
__device__ void dispatch_in_packets(const Transfer& call) {
    const Routing& routing = call.routing;
    const unsigned first_scale = vectors_in(routing.max_tokens * call.rows.row_bytes);
    const unsigned first_choice = first_scale + vectors_in(routing.max_tokens * call.floats.row_bytes);
    const auto matrix = [&](unsigned slot) { return slot < first_scale ? call.rows : call.floats; };
    // The slot's place in so many tokens' rows.
    const auto place = [&](unsigned slot, const char* rows, unsigned tokens) {
        return Bytes{rows, int(tokens * matrix(slot).row_bytes)} + (slot < first_scale ? slot : slot - first_scale) * VECTOR_BYTES;
    };
    const auto own = [&](unsigned slot) {
        if (slot < first_choice) return load(place(slot, matrix(slot).from, routing.tokens));
        const unsigned choice = slot - first_choice;
        const float weight = choice < routing.tokens * routing.top_k ? routing.weights[choice] : 0;
        return Vector{{unsigned(routing.send_id(choice)), __float_as_uint(weight)}};
    };
    Link link(call.peers);
    for_each_in_grid(first_choice + routing.choices(), [&](unsigned slot) { link.send_to_others(slot, own(slot)); });
    for_each_in_grid(first_choice + routing.choices(), [&](unsigned slot) {
        Packets packets[MOST];
        link.receive_from_all(slot, own(slot), packets);
#pragma unroll
        for (unsigned from = 0; from < MOST; ++from) {
            const Vector vector = packets[from].data();
            if (from < routing.ranks && slot < first_choice) {
                place(slot, matrix(slot).row(matrix(slot).through, from * routing.max_tokens).start, routing.max_tokens).store(vector);
            } else if (from < routing.ranks) {
                // After an abort the vector is junk, but the experts still find no id except their own.
                const bool is_own = routing.owner(vector.word[0]) == routing.rank;
                const unsigned choice = from * routing.choices() + slot - first_choice;
                routing.received_ids[choice] = is_own ? int(vector.word[0]) : -1;
                routing.received_weights[choice] = is_own ? __uint_as_float(vector.word[1]) : 0;
            }
        }
    });
    link.finish();
}

// The slots hold the results for a rank's tokens, each in whole vectors, and then a choice's float each.
template <unsigned MOST>
__device__ void combine_in_packets(const Transfer& call) {
    const Peers& peers = call.peers;
    const Routing& routing = call.routing;
    const Matrix &rows = call.rows, &floats = call.floats;
    const unsigned vectors = vectors_in(rows.row_bytes), first_choice = routing.max_tokens * vectors;
    const unsigned slots = first_choice + (floats.from ? routing.choices() : 0);
    // The slot's place among the tokens of rank `of`.
    const auto place = [&](unsigned slot, const char* all_rows, const char* all_floats, unsigned of) {
        if (slot < first_choice) return rows.row(all_rows, of * routing.max_tokens + slot / vectors) + slot % vectors * VECTOR_BYTES;
        return Bytes{all_floats + (of * routing.choices() + slot - first_choice) * sizeof(float), sizeof(float)};
    };
    Link link(peers);
    for_each_in_grid(slots, [&](unsigned slot) {
        const Loaded<MOST> results([&](unsigned to) { return place(slot, rows.from, floats.from, to).only_if(peers.others() >> to & 1); });
#pragma unroll
        for (unsigned to = 0; to < MOST; ++to)
            if (peers.others() >> to & 1) link.send(to, slot, results.at[to]);
    });
    for_each_in_grid(slots, [&](unsigned slot) {
        const bool is_row = slot < first_choice;
        const unsigned first = is_row ? slot / vectors * routing.top_k : slot - first_choice;
        unsigned present = 0;
#pragma unroll 4
        for (unsigned k = 0; k < (is_row ? routing.top_k : 1); ++k) present |= 1u << routing.owner(routing.sent_ids[first + k]) & peers.all();
        Packets packets[MOST];
        link.receive_from_all(slot, load(place(slot, rows.from, floats.from, routing.rank)), packets);
        Vector terms[MOST], result = {};
#pragma unroll
        for (unsigned from = 0; from < MOST; ++from) {
            terms[from] = packets[from].data();
            if (present >> from & 1) result = terms[from];
        }
        if (is_row && present) result = add_up<MOST>(rows.data_type, terms, present, 1);
        place(slot, rows.to, floats.to, 0).only_if(first < routing.tokens * routing.top_k).store(result);
    });
    link.finish();
}
