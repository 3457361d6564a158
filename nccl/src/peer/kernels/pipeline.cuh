// A call of any size on any buffer, through an inbox of a fixed size.
//
// A *tile* is one chunk of each part, and the blocks take the tiles in turn. Each block works in steps.
// In step s it sends the chunks of its tile s to their owners, adds up its own chunk of tile s - 2 and
// sends that to all, and copies the other chunks of tile s - 4 out. A call that only adds, or only shares,
// has two of those three stages.
//
// While the other warps work on step s, the last exchanges flags for step s - 1, if that sent anything.
// So what is sent in one step can be read two steps later.
//
// Why a slot is never reused early:
// 1. Within a call, each stage that sends takes four slots in turn. A slot that A writes in step s is read
//    by B in step s + 2, and written again in step s + 4. A has sent in step s + 2 then, so it has waited
//    for B to end that step.
// 2. A block's calls take two halves in turn, and each has an exchange. So when A begins call c + 2, B
//    has begun c + 1, and has read all that it ever will of c.
#pragma once

#include "flags.cuh"
#include "parts.cuh"

constexpr unsigned LAG = 2;

__device__ inline void pipeline(const Parts& call) {
    const Peers& peers = call.peers;
    Flags flags(peers);
    const unsigned half = NCCL_RS_HAS(HALVES) ? flags.turn : 0, slots = NCCL_RS_HAS(SLOTS_FOR_THE_LAG) ? 2 * LAG : 2 * LAG - 1;
    char* const first_slot = peers.inboxes + (call.slots_start + blockIdx.x * call.block_bytes + half * (call.block_bytes / 2));
    // No rank sends to itself.
    const auto slot = [&](unsigned to, unsigned stage, unsigned tile, unsigned from) {
        const unsigned chunk = (stage * 2 * LAG + tile % slots) * (peers.ranks - 1) + from - (from > to);
        return first_slot + (to * peers.inbox_bytes + chunk * call.chunk_bytes);
    };
    const auto offset = [&](unsigned tile) { return (size_t(tile) * gridDim.x + blockIdx.x) * call.chunk_bytes; };

    const unsigned tiles = call.tiles, own_lag = call.adds() ? LAG : 0, steps = tiles + own_lag + (call.shares ? LAG : 0);
    bool has_sent = false;
#pragma unroll 1
    for (unsigned step = 0; flags.barrier(); ++step) {
        if (step == steps) return flags.finish(flags.turn ^ 1);
        if (has_sent) flags.exchange();
        // Before a stage's first step, its tile's number wraps.
        const unsigned own = step - own_lag, last = own - LAG;
        const bool sends_terms = call.adds() && step < tiles;
        has_sent = sends_terms || (call.shares && own < tiles);
        if (Flags::are_served_here()) continue;

        Dealer dealer(blockDim.x / WARP - 1);
        // Runs `body(rank, chunk, offset)` for each piece of the other ranks' chunks in a tile of `whole`.
        const auto for_each_piece = [&](const char* whole, unsigned tile, auto body) {
            dealer.for_each((call.chunk_bytes + PIECE_BYTES<1> - 1) / PIECE_BYTES<1> * (peers.ranks - 1), [&](unsigned i) {
                const unsigned rank = peers.other(i % (peers.ranks - 1));
                body(rank, call.of(whole, rank, offset(tile)), i / (peers.ranks - 1) * PIECE_BYTES<1>);
            });
        };
        if (sends_terms) {
            for_each_piece(call.input, step, [&](unsigned rank, Bytes chunk, unsigned at) {
                move<1>(piece_of<1>(call, chunk, at), only(chunk.start + at), only(slot(rank, 0, step, peers.rank) + at));
            });
        }
        if (own < tiles) {
            const auto term = [&](unsigned rank) { return slot(peers.rank, 0, own, rank); };
            const auto to = [&](unsigned rank) { return slot(rank, 1, own, peers.rank); };
            make_own_chunk(call, dealer, offset(own), term, to, 1u << peers.rank);
        }
        if (call.shares && last < tiles) {
            for_each_piece(call.output, last, [&](unsigned rank, Bytes chunk, unsigned at) {
                move<1>(piece_of<1>(call, chunk, at), only(slot(peers.rank, 1, last, rank) + at), only(chunk.start + at), ~0u);
            });
        }
    }
}
