// Sending each row only where it is needed, with plain stores and flags.
//
// A dispatch writes rows and choices straight to where the peers' experts read them. A combine writes the
// results to the tokens' own ranks, which add them up. Each has one exchange of flags.
//
// Why nothing is overwritten early. Routing may give two ranks no row for each other, but their flags are
// exchanged all the same, by every block.
// 1. A rank's dispatch begins after its last combine, which had every peer's flag. The peer's experts came
//    before that combine in its stream, and the combine had read the choices before it raised the flag.
//    After that it reads only the rows of its own tokens, which no peer writes.
// 2. A rank's combine begins after its last dispatch, which had every peer's flag. So the peer's combine
//    before that has ended, and has read all results.
// 3. If a call follows one of its own kind, as after a dispatch that was dropped, it first makes an
//    exchange of its own. That shows that all of the peer's earlier work has ended.
#pragma once

#include "../../peer/kernels/flags.cuh"
#include "transfer.cuh"

// The call that is due next. A layer starts as after a dispatch, so the first waits until each peer has
// cleared its ids.
enum Turn : unsigned { COMBINE, DISPATCH };

__device__ inline bool begin(Flags& flags, Turn turn) {
    return flags.barrier() && (flags.turn == turn || !NCCL_RS_HAS(EXTRA_FLAG) || flags.meet());
}

// Runs `body(token, offset)` on each warp for its pieces of so many tokens' rows. The thread's first
// vector is at `offset`. The blocks take turns, so that they share the work of a small call too.
template <typename Body>
__device__ void for_each_piece(unsigned tokens, unsigned row_bytes, unsigned vectors, Body body) {
    const unsigned piece_bytes = vectors * WARP * VECTOR_BYTES, pieces = (row_bytes + piece_bytes - 1) / piece_bytes;
#pragma unroll 1
    for (unsigned i = threadIdx.x / WARP * gridDim.x + blockIdx.x; i < tokens * pieces; i += blockDim.x / WARP * gridDim.x)
        body(i / pieces, i % pieces * piece_bytes + threadIdx.x % WARP * VECTOR_BYTES);
}

// A bit for each rank that has one of the token's experts. The whole warp asks.
__device__ inline unsigned owners(const Transfer& call, const int* ids, unsigned token) {
    const unsigned lane = threadIdx.x % WARP, top_k = call.routing.top_k;
    const int id = lane < top_k ? ids[token * top_k + lane] : -1;
    return __reduce_or_sync(~0u, 1u << call.routing.owner(id)) & call.peers.all();
}

__device__ inline void send_rows(const Transfer& call, const Matrix matrix) {
    constexpr unsigned VECTORS = 4;
    const Routing& routing = call.routing;
    for_each_piece(matrix.from ? routing.tokens : 0, matrix.row_bytes, VECTORS, [&](unsigned token, unsigned at) {
        const Loaded<VECTORS> piece([&](unsigned i) { return matrix.row(matrix.from, token) + (at + i * WARP * VECTOR_BYTES); });
#pragma unroll 1
        for (unsigned to = 0, left = owners(call, routing.ids, token); left != 0; ++to, left >>= 1) {
            const Bytes row = matrix.row(call.peers.on(to, matrix.through), routing.rank * routing.max_tokens + token);
#pragma unroll
            for (unsigned i = 0; i < VECTORS; ++i) (row + (at + i * WARP * VECTOR_BYTES)).only_if(left & 1).store(piece.at[i]);
        }
    });
}

__device__ inline void dispatch(const Transfer& call) {
    const Routing& routing = call.routing;
    Flags flags(call.peers);
    if (!begin(flags, DISPATCH)) return;
#pragma unroll 1
    for (unsigned i = 0; i < 2; ++i) send_rows(call, i == 0 ? call.rows : call.floats);
    for_each_in_grid(routing.choices(), [&](unsigned choice) {
        const int id = routing.send_id(choice);
        const float weight = id == -1 ? 0 : routing.weights[choice];
        const unsigned owner = routing.owner(id), place = routing.rank * routing.choices() + choice;
#pragma unroll 1
        for (unsigned to = 0; to < routing.ranks; ++to) {
            call.peers.on(to, routing.received_ids)[place] = to == owner ? id : -1;
            call.peers.on(to, routing.received_weights)[place] = to == owner ? weight : 0;
        }
    });
    if (flags.barrier() && flags.meet()) flags.finish(COMBINE);
}

template <unsigned MOST>
__device__ void combine(const Transfer& call) {
    constexpr unsigned VECTORS = LOADS / MOST;
    const Peers& peers = call.peers;
    const Routing& routing = call.routing;
    const Matrix& rows = call.rows;
    const unsigned rank = routing.rank, lane = threadIdx.x % WARP, choices = routing.choices();
    const auto row = [&](const char* all, unsigned of, unsigned token, unsigned at, unsigned i) {
        return rows.row(all, of * routing.max_tokens + token) + (at + i / MOST * WARP * VECTOR_BYTES);
    };
    const float* floats = (const float*)call.floats.from;
    float* returned_floats = (float*)call.floats.through;
    Flags flags(peers);
    if (!begin(flags, COMBINE)) return;

    for_each_piece(routing.max_tokens, rows.row_bytes, VECTORS, [&](unsigned token, unsigned at) {
        // All loads come first, so that their latencies overlap.
        int ids[MOST];
#pragma unroll
        for (unsigned from = 0; from < MOST; ++from)
            ids[from] = routing.received_ids[min(from, routing.ranks - 1) * choices + token * routing.top_k + min(lane, routing.top_k - 1)];
        unsigned senders = 0;
#pragma unroll
        for (unsigned from = 0; from < MOST; ++from) senders |= unsigned(ids[from] != -1) << from;
        senders = __reduce_or_sync(~0u, senders) & peers.others();
        if (senders == 0) return;
        const Loaded<LOADS> piece([&](unsigned i) { return row(rows.from, i % MOST, token, at, i).only_if(senders >> i % MOST & 1); });
#pragma unroll
        for (unsigned i = 0; i < LOADS; ++i)
            row(peers.on(i % MOST, rows.through), rank, token, at, i).only_if(senders >> i % MOST & 1).store(piece.at[i]);
    });
    for_each_in_grid(floats ? choices : 0, [&](unsigned choice) {
#pragma unroll 1
        for (unsigned to = 0; to < routing.ranks; ++to)
            peers.on(to, returned_floats)[rank * choices + choice] = floats[to * choices + choice];
    });
    // Even a rank with no tokens waits, for step 1 above.
    if (!flags.barrier() || !flags.meet(NCCL_RS_HAS(COMBINES_WAIT) || routing.tokens > 0)) return;

    for_each_piece(routing.tokens, rows.row_bytes, VECTORS, [&](unsigned token, unsigned at) {
        const unsigned present = owners(call, routing.sent_ids, token);
        const Loaded<LOADS> terms([&](unsigned i) {
            return row(i % MOST == rank ? rows.from : rows.through, i % MOST, token, at, i).only_if(present >> i % MOST & 1);
        });
#pragma unroll
        for (unsigned i = 0; i < LOADS; i += MOST)
            row(rows.to, 0, token, at, i).store(present ? add_up<MOST>(rows.data_type, terms.at + i, present, 1) : Vector{});
    });
    for_each_in_grid(floats ? routing.tokens * routing.top_k : 0, [&](unsigned choice) {
        const int id = routing.sent_ids[choice];
        ((float*)call.floats.to)[choice] = id == -1 ? 0 : returned_floats[routing.owner(id) * choices + choice];
    });
    flags.finish(DISPATCH);
}
