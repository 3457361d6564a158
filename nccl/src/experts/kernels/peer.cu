// Dispatch and combine among 2 to 8 ranks that map each other's memory. `scripts/compile-kernels` makes
// peer.ptx of this. A layer's kernels and their grid follow from its shape, so they are the same on all ranks.

#include "routed.cuh"
#include "small.cuh"

PEER_KERNEL(dispatch, dispatch, Transfer, 2 * THREADS)
PEER_KERNEL(combine, combine, Transfer, 2 * THREADS)
PEER_KERNEL(dispatch_in_packets, dispatch_in_packets, Transfer, THREADS)
PEER_KERNEL(combine_in_packets, combine_in_packets, Transfer, THREADS)
