// Ordering plain stores between ranks with flags.
//
// A block deals only with its *namesakes*, the blocks of the same number on the other ranks. So all
// ranks launch the same grid, and give each block the same bytes.
//
// A block's flag counts how often it has been raised, in 64 bits, so it never comes round. Flags have
// their own place in an inbox, so data cannot be taken for one. The block's threads meet at a barrier,
// one releases the flag to each peer, the peer's thread acquires it, and that block meets at a barrier.
// So all that a block did before it raised its flag comes before what its namesakes do afterwards.
#pragma once

#include "peers.cuh"

// All threads of a block make the same calls. The last warp serves the flags, with a lane for each rank.
class Flags {
    const Peers& peers;
    unsigned long long raised;
    bool is_aborted;

public:
    // What the block's last call left for this one.
    const unsigned turn;

    __device__ explicit Flags(const Peers& peers)
        : peers(peers), raised(peers.counters->raised[blockIdx.x]), is_aborted(peers.counters->is_aborted),
          turn(peers.counters->turn[blockIdx.x]) {}

    static __device__ bool are_served_here() { return threadIdx.x >= blockDim.x - WARP; }

    // Returns false after an abort. The kernel must then end, and touch no other rank's memory.
    __device__ bool barrier() { return !(is_aborted = __syncthreads_or(is_aborted)); }

    // Raises the flag for all that came before the last barrier. After the next, the namesakes have too.
    __device__ void exchange(bool waits = true) {
        ++raised;
        if (!are_served_here()) return;
        const bool has_peer = peers.others() >> lane() & 1;
        unsigned long long* own = peers.counters->flags[blockIdx.x];
        if (has_peer) store_release(peers.on(lane(), own + peers.rank), raised);
        if (!waits) return;
        const auto poll = [&] { return __ballot_sync(~0u, has_peer && load_acquire(own + lane()) < raised); };
        peers.wait(is_aborted, blockIdx.x == 0 && lane() == 0, poll, [](bool has_seen) { return __ballot_sync(~0u, has_seen) != 0; });
    }

    // An exchange with nothing done meanwhile, for all that came before the last barrier.
    __device__ bool meet(bool waits = true) {
        exchange(waits);
        return barrier();
    }

    // It follows a barrier.
    __device__ void finish(unsigned next_turn) const {
        if (threadIdx.x != 0) return;
        peers.counters->raised[blockIdx.x] = raised;
        peers.counters->turn[blockIdx.x] = next_turn;
    }
};
