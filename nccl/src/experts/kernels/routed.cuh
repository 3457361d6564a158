// Sending each row only where it is needed, with plain stores and flags.
//
// A dispatch writes rows and choices straight to where the peers' experts read them. A combine writes the
// results to the tokens' own ranks, which add them up. Each has one exchange of flags.
//
// Why nothing is overwritten early. Routing may give two ranks no row for each other, but their flags are
// exchanged all the same, by every block.
// 1. A rank's dispatch begins after its last combine, which had every peer's flag. The peer's experts came
//    before that combine in its stream, and the combine had read the choices before it raised the flag.
//    After that it reads nothing that a dispatch writes. Results that were weighed lie where the rows came,
//    and FP8 rows are shorter, so a combine first copies even its own tokens' results out of the way.
// 2. A rank's combine begins after its last dispatch, which had every peer's flag. So the peer's combine
//    before that has ended, and has read all results.
// 3. If a call follows one of its own kind, as after a dispatch that was dropped, it first makes an
//    exchange of its own. That shows that all of the peer's earlier work has ended.
#pragma once

#include "../../peer/kernels/flags.cuh"
#include "../../peer/kernels/pieces.cuh"
#include "transfer.cuh"

// The call that is due next. A layer starts as after a dispatch, so the first waits until each peer has
// cleared its ids.
enum Turn : unsigned { COMBINE, DISPATCH };

__device__ inline bool begin(Flags& flags, Turn turn) {
    return flags.barrier() && (flags.turn == turn || !NCCL_RS_HAS(EXTRA_FLAG) || flags.meet());
}

// A warp's work on a piece of a token's row, which may come in several `shares`.
struct Task {
    unsigned token, piece, share;
    int id;
};

// The blocks take the pieces of so many tokens in turn, so a piece has the same block on every rank. Each
// task comes with the ids of `row_of(token, share)`. They end with one whose token is out of range.
template <typename RowOf>
__device__ auto read_tasks(const Transfer& call, unsigned tokens, unsigned pieces, unsigned shares, const int* ids, RowOf row_of) {
    return read_ahead(threadIdx.x / WARP, blockDim.x / WARP, [=, &call](unsigned i) {
        const unsigned piece = i / shares * gridDim.x + blockIdx.x, token = piece / pieces, share = i % shares;
        return Task{token, piece % pieces, share, call.routing.id_of_lane(ids, row_of(token, share), token < tokens)};
    });
}

// It begins with the last warps, which have the fewest pieces.
template <typename Body>
__device__ void for_each_choice(unsigned count, Body body) {
    const unsigned warp = (blockDim.x - 1 - threadIdx.x) / WARP * gridDim.x + blockIdx.x;
#pragma unroll 1
    for (unsigned choice = warp * WARP + lane(); choice < count; choice += gridDim.x * blockDim.x) body(choice);
}

__device__ inline void dispatch(const Transfer& call) {
    const Peers& peers = call.peers;
    const Routing& routing = call.routing;
    const unsigned scale_pieces = call.floats.from ? (call.floats.row_bytes + call.piece_bytes - 1) / call.piece_bytes : 0;
    Flags flags(peers);
    auto tasks = read_tasks(call, routing.tokens, call.pieces + scale_pieces, 1, routing.ids, [](unsigned token, unsigned) { return token; });
    if (!begin(flags, DISPATCH)) return;
#pragma unroll 1
    while (tasks.next.token < routing.tokens) {
        const Task task = tasks.take();
        const bool is_row = task.piece < call.pieces;
        const Matrix matrix = is_row ? call.rows : call.floats;
        const unsigned at = (is_row ? task.piece : task.piece - call.pieces) * call.piece_bytes;
        const Bytes from = matrix.row(matrix.from, task.token) + at, to = matrix.row(matrix.through, routing.rank * routing.max_tokens + task.token) + at;
        move<1>({min(from.left, int(call.piece_bytes)), are_whole(from.start, to.start)}, only(from.start),
                places(call.owners(task.id), [&](unsigned rank) { return peers.on(rank, to.start); }));
    }
    for_each_choice(routing.choices(), [&](unsigned choice) {
        const Choice made = routing.send(choice);
        const unsigned place = routing.rank * routing.choices() + choice;
#pragma unroll 1
        for (unsigned to = 0; to < routing.ranks; ++to) {
            const Choice seen = routing.is_on(to, made.id) ? made : NO_CHOICE;
            peers.on(to, routing.received_ids)[place] = seen.id;
            peers.on(to, routing.received_weights)[place] = seen.weight;
        }
    });
    if (flags.barrier() && flags.meet()) flags.finish(COMBINE);
}

// For step 1 above.
__device__ inline bool sends_to_itself(const Transfer& call) {
    return NCCL_RS_HAS(OWN_COPY) && size_t(call.rows.from - call.peers.inboxes) < size_t(call.peers.ranks) * call.peers.inbox_bytes;
}

// Sends the results to their tokens' ranks. Returns false after an abort.
__device__ inline bool return_results(const Transfer& call, Flags& flags) {
    const Peers& peers = call.peers;
    const Routing& routing = call.routing;
    const Matrix& rows = call.rows;
    const auto row_of = [&](unsigned token, unsigned share) { return peers.other(share) * routing.max_tokens + token; };
    auto tasks = read_tasks(call, routing.max_tokens, call.pieces, peers.ranks - 1 + sends_to_itself(call), routing.received_ids, row_of);
    if (!begin(flags, COMBINE)) return false;
#pragma unroll 1
    while (tasks.next.token < routing.max_tokens) {
        const Task task = tasks.take();
        if (__ballot_sync(~0u, task.id != -1) == 0) continue;
        const unsigned at = task.piece * call.piece_bytes;
        const Bytes from = rows.row(rows.from, row_of(task.token, task.share)) + at;
        const Bytes to = rows.row(peers.on(peers.other(task.share), rows.through), routing.rank * routing.max_tokens + task.token) + at;
        move<1>({min(from.left, int(call.piece_bytes)), are_whole(from.start, to.start)}, only(from.start), only(to.start));
    }
    for_each_choice(call.floats.from ? routing.choices() : 0, [&](unsigned choice) {
#pragma unroll 1
        for (unsigned to = 0; to < routing.ranks; ++to)
            peers.on(to, (float*)call.floats.through)[routing.rank * routing.choices() + choice] = ((const float*)call.floats.from)[to * routing.choices() + choice];
    });
    return true;
}

// A token has at most TERMS results. Returns false after an abort.
template <unsigned TERMS>
__device__ bool await_and_add_results(const Transfer& call, Flags& flags) {
    const Routing& routing = call.routing;
    const Matrix& rows = call.rows;
    const unsigned shares = (call.piece_bytes + PIECE_BYTES<TERMS> - 1) / PIECE_BYTES<TERMS>;
    const char* own_results = sends_to_itself(call) ? rows.through : rows.from;
    if (!flags.barrier()) return false;
    auto tasks = read_tasks(call, routing.tokens, call.pieces, shares, routing.sent_ids, [](unsigned token, unsigned) { return token; });
    // Even a rank with no tokens waits, for step 1 above.
    if (!flags.meet(NCCL_RS_HAS(COMBINES_WAIT) || routing.tokens > 0)) return false;
#pragma unroll 1
    while (tasks.next.token < routing.tokens) {
        const Task task = tasks.take();
        const unsigned within = task.share * PIECE_BYTES<TERMS>, at = task.piece * call.piece_bytes + within;
        const Bytes to = rows.row(rows.to, task.token) + at;
        const auto result = [&](unsigned rank) {
            return rows.row(rank == routing.rank ? own_results : rows.through, rank * routing.max_tokens + task.token).start + at;
        };
        const int bytes = min(to.left, int(min(call.piece_bytes - within, PIECE_BYTES<TERMS>)));
        move<TERMS>({bytes, are_whole(rows.from, rows.to, rows.row_bytes), rows.data_type, 1}, places(call.owners(task.id), result), only(to.start));
    }
    return true;
}

__device__ inline void combine(const Transfer& call) {
    const Routing& routing = call.routing;
    Flags flags(call.peers);
    bool goes_on = return_results(call, flags);
    if (goes_on) with_most(min(routing.ranks, routing.top_k), [&](auto most) { goes_on = await_and_add_results<most.VALUE>(call, flags); });
    if (!goes_on) return;
    for_each_choice(call.floats.from ? routing.tokens * routing.top_k : 0, [&](unsigned choice) {
        const int id = routing.sent_ids[choice];
        ((float*)call.floats.to)[choice] = id == -1 ? 0 : ((const float*)call.floats.through)[routing.owner(id) * routing.choices() + choice];
    });
    flags.finish(DISPATCH);
}
