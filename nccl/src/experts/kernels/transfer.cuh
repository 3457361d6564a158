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
};
