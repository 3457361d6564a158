// What all kernels that reach into other ranks' memory have in common.
//
// They rely on PTX's memory model at system scope, and on aligned 8-byte stores arriving whole. A rank
// polls only its own memory, and makes no atomic operation on another's. An abort ends every wait.
#pragma once

#include "bytes.cuh"

constexpr unsigned MOST_RANKS = 8;
constexpr unsigned MOST_BLOCKS = 32;

// The abort flag is in host memory, which is slow to read.
constexpr unsigned POLLS_PER_ABORT_CHECK = 1024;

// It lies in each rank's inbox, and starts as zeros.
struct Counters {
    // The last call's, once for each block, so that none has to wait for another to read it.
    unsigned epoch[MOST_BLOCKS];
    // A kernel on this inbox was aborted, so later ones cannot tell which slots are free.
    unsigned is_aborted;
    // For each block, what its last call with flags left for the next, and how often it has raised its flag.
    unsigned turn[MOST_BLOCKS];
    unsigned long long raised[MOST_BLOCKS];
    // The other ranks' `raised`, which they write. They touch nothing else here.
    alignas(128) unsigned long long flags[MOST_BLOCKS][16];
};

static_assert(sizeof(Counters) <= 8 << 10, "the host leaves so much room");

// Pinned host memory.
struct HostWords {
    // Only the host writes it.
    volatile unsigned long long abort;
    // A bit for each rank that the kernel has long been waiting for.
    volatile unsigned long long missing;
};

struct Peers {
    // Those of all ranks, in rank order.
    char* inboxes;
    Counters* counters;
    HostWords* host;
    unsigned inbox_bytes;
    // Of packets, for each sender in each half, in whole warps. A slot holds one vector.
    unsigned slots;
    unsigned rank;
    unsigned ranks;

    // A bit for each of them.
    __device__ unsigned all() const { return (1u << ranks) - 1; }
    __device__ unsigned others() const { return all() & ~(1u << rank); }

    // The other ranks, counted from the next, and then this one. So they do not all write to one at once.
    __device__ unsigned other(unsigned i) const { return rank + 1 + i - (rank + 1 + i < ranks ? 0 : ranks); }

    // The place in rank `to`'s inbox that matches `own`, which lies in this rank's.
    template <typename T>
    __device__ T* on(unsigned to, T* own) const {
        return (T*)((char*)own + (long long)(int(to) - int(rank)) * inbox_bytes);
    }

    // Waits until `poll` has no bit for a rank that has yet to come. Threads that poll together must
    // give up together, so `any` tells whether one of them has seen the abort.
    template <typename Poll, typename Any>
    __device__ void wait(bool& is_aborted, bool reports, Poll poll, Any any) const {
        NCCL_RS_STALL();
        bool has_reported = false;
        for (unsigned polls = 1, missing; (missing = poll()) != 0 && !is_aborted; ++polls) {
            if (polls % POLLS_PER_ABORT_CHECK != 0) continue;
            if (reports) host->missing = missing;
            has_reported = reports;
            if (any(host->abort != 0)) counters->is_aborted = is_aborted = true;
        }
        if (has_reported && !is_aborted) host->missing = 0;
    }
};

template <auto N>
struct Constant {
    static constexpr auto VALUE = N;
};

// Runs `body` with a constant bound on a number of ranks. With few, a thread has room to load more
// vectors of each at once.
template <typename Body>
__device__ void with_most(unsigned ranks, Body body) {
    ranks <= 2 ? body(Constant<2u>()) : ranks <= 4 ? body(Constant<4u>()) : body(Constant<MOST_RANKS>());
}

// It also makes `is_whole` a constant. Few calls are not, so those share one copy of the code.
template <typename Body>
__device__ void with_bounds(unsigned ranks, bool is_whole, Body body) {
    if (!is_whole) return body(Constant<MOST_RANKS>(), Constant<false>());
    with_most(ranks, [&](auto most) { body(most, Constant<true>()); });
}

#define PEER_KERNEL(name, body, Argument, threads)                                                 \
    extern "C" __global__ void __launch_bounds__(threads, 1) nccl_rs_##name(const Argument call) { \
        await_last_kernel();                                                                       \
        body(call);                                                                                \
    }
