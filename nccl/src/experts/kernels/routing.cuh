// What both ways of moving tokens share.
//
// Token t of rank s has row s * max_tokens + t on every rank, and top_k *choices*: an expert's id and a
// weight each. A rank sees only the choices of its own experts. The others have the id -1 and the weight 0.
#pragma once

#include "../../peer/kernels/bytes.cuh"

template <typename Body>
__device__ void for_each_in_grid(unsigned count, Body body) {
#pragma unroll 1
    for (unsigned i = threadIdx.x + blockIdx.x * blockDim.x; i < count; i += blockDim.x * gridDim.x) body(i);
}

struct Choice {
    int id;
    float weight;
};

#define NO_CHOICE (Choice{-1, 0})

struct Routing {
    // The program's, for a dispatch.
    const int* ids;
    const float* weights;
    // The last dispatch's ids for all `max_tokens`, with -1 for those that are absent or out of range.
    int* sent_ids;
    // For each row.
    int* received_ids;
    float* received_weights;
    // Pinned host memory, for an id that is out of range, and its token's number from 1.
    volatile unsigned long long* bad_id;
    unsigned tokens;
    unsigned max_tokens;
    unsigned top_k;
    unsigned experts_each;
    unsigned rank;
    unsigned ranks;

    // Of one rank's tokens.
    __device__ unsigned choices() const { return max_tokens * top_k; }

    // The rank that has the expert, or `ranks` for no expert.
    __device__ unsigned owner(int id) const { return min(unsigned(id) / experts_each, ranks); }
    __device__ bool is_on(unsigned rank, int id) const { return unsigned(id) - rank * experts_each < experts_each; }

    // This lane's id among a row's, or -1.
    __device__ int id_of_lane(const int* all, unsigned row, bool is_wanted) const { return is_wanted && lane() < top_k ? all[row * top_k + lane()] : -1; }

    // Checks and keeps the program's choice, and returns it.
    __device__ Choice send(unsigned choice) const {
        const Choice made = choice < tokens * top_k ? Choice{ids[choice], weights[choice]} : NO_CHOICE;
        const bool is_valid = unsigned(made.id) < ranks * experts_each;
        if (made.id != -1 && !is_valid) *bad_id = (unsigned long long)(choice / top_k + 1) << 32 | unsigned(made.id);
        sent_ids[choice] = is_valid ? made.id : -1;
        return is_valid ? made : NO_CHOICE;
    }
};

// Rows of one length, on their way.
struct Matrix {
    // If it is null, there are none.
    const char* from;
    // Where they arrive, with room for each rank's tokens.
    char* through;
    // For a combine, this rank's tokens.
    char* to;
    unsigned row_bytes;
    Type data_type;

    __device__ Bytes row(const char* rows, size_t row) const { return {rows + row * row_bytes, int(row_bytes)}; }
};
