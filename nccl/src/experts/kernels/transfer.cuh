// The argument of a dispatch or a combine that reaches the other ranks' memory.
#pragma once

#include "../../peer/kernels/peers.cuh"
#include "routing.cuh"

struct Transfer {
    Peers peers;
    Routing routing;
    Matrix rows;
    // The rows' scales for a dispatch, and a float for each choice for a combine.
    Matrix floats;
    // Without packets, a row is cut into so many pieces of whole stripes. The last may be shorter.
    unsigned pieces;
    unsigned piece_bytes;

    // A bit for each rank that has the expert of some lane's `id`.
    __device__ unsigned owners(int id) const { return __reduce_or_sync(~0u, 1u << routing.owner(id)) & peers.all(); }
};
