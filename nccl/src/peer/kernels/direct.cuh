// A call on buffers in windows. Each rank reads its part from the others' inputs, and writes it to
// their outputs.
//
// It uses no slots. A peer's first flag shows that its earlier work has ended, so its input is ready and
// its output is free. Its second shows that it has read this rank's input and written this rank's
// output, so the kernel may end.
#pragma once

#include "flags.cuh"
#include "parts.cuh"

__device__ inline void direct(const Parts& call) {
    const Peers& peers = call.peers;
    Flags flags(peers);
    if (!flags.barrier() || (NCCL_RS_HAS(FIRST_FLAG) && !flags.meet())) return;
    Dealer dealer(blockDim.x / WARP);
    const auto distance = [&](unsigned rank) { return (long long)(int(rank) - int(peers.rank)); };
#pragma unroll 1
    for (size_t at = blockIdx.x * size_t(call.chunk_bytes); at < call.own_length; at += size_t(gridDim.x) * call.chunk_bytes) {
        const auto term = [&](unsigned rank) { return call.own_input(at).start + distance(rank) * (long long)call.input_step; };
        const auto to = [&](unsigned rank) { return call.own_output(at).start + distance(rank) * (long long)call.output_step; };
        make_own_chunk(call, dealer, at, term, to, 0);
    }
    if (flags.barrier() && (!NCCL_RS_HAS(LAST_FLAG) || flags.meet())) flags.finish(flags.turn);
}
