// Copies many buffers to and from one. `scripts/compile-kernels` makes pack.ptx of this.
// Row y of the grid takes buffer y, and each of its blocks takes one tile.

constexpr unsigned TABLE_ROWS = 320;
constexpr unsigned ALIGNMENT = 16;
constexpr unsigned THREADS = 256;
constexpr unsigned UNROLL = 4;
constexpr unsigned TILE = THREADS * UNROLL * ALIGNMENT;

// Passed by value, which needs no upload. A buffer starts at the first aligned offset from the
// end of the one before.
struct Table {
    char* address[TABLE_ROWS];
    unsigned end[TABLE_ROWS];
};

template <typename Word>
__device__ void copy_as(char* to, const char* from, unsigned bytes) {
    const unsigned words = bytes / sizeof(Word);
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < words; first += THREADS * UNROLL) {
        // All loads come first, so that their latencies overlap.
        Word held[UNROLL];
#pragma unroll
        for (unsigned i = 0; i < UNROLL; ++i)
            if (first + i * THREADS < words) held[i] = ((const Word*)from)[first + i * THREADS];
#pragma unroll
        for (unsigned i = 0; i < UNROLL; ++i)
            if (first + i * THREADS < words) ((Word*)to)[first + i * THREADS] = held[i];
    }
    const unsigned rest = words * sizeof(Word) + threadIdx.x;
    if (rest < bytes) to[rest] = from[rest];
}

extern "C" __global__ void __launch_bounds__(THREADS) nccl_rs_pack(const Table table, char* packed, unsigned unpacks) {
    const unsigned row = blockIdx.y, skipped = blockIdx.x * TILE;
    const unsigned start = skipped + (row == 0 ? 0 : (table.end[row - 1] + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
    if (start >= table.end[row]) return;
    const unsigned bytes = min(table.end[row] - start, TILE);

    char* own = table.address[row] + skipped;
    char* to = unpacks ? own : packed + start;
    const char* from = unpacks ? packed + start : own;
    __builtin_assume(__isGlobal(to) && __isGlobal(from));
    if ((size_t)own % 16 == 0) copy_as<uint4>(to, from, bytes);
    else if ((size_t)own % 8 == 0) copy_as<uint2>(to, from, bytes);
    else if ((size_t)own % 4 == 0) copy_as<unsigned>(to, from, bytes);
    else if ((size_t)own % 2 == 0) copy_as<unsigned short>(to, from, bytes);
    else copy_as<unsigned char>(to, from, bytes);
}
