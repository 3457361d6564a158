// The kernels that stay on one GPU: those around NCCL's calls, and those that group rows by expert.
// `scripts/compile-kernels` makes local.ptx of this. Each takes any grid.

#include "routing.cuh"

// A block takes a row, and runs `body(row, offset)` for each of its vectors.
template <typename Body>
__device__ void for_each_vector(unsigned rows, unsigned row_bytes, Body body) {
    for (unsigned row = blockIdx.x; row < rows; row += gridDim.x)
        for (unsigned at = threadIdx.x * VECTOR_BYTES; at < row_bytes; at += blockDim.x * VECTOR_BYTES) body(row, at);
}

// Puts this rank's choices where an all-gather takes them from.
extern "C" __global__ void nccl_rs_offer_choices(const Routing routing) {
    for_each_in_grid(routing.choices(), [&](unsigned choice) {
        const unsigned place = routing.rank * routing.choices() + choice;
        const int id = routing.received_ids[place] = routing.send_id(choice);
        routing.received_weights[place] = id == -1 ? 0 : routing.weights[choice];
    });
}

extern "C" __global__ void nccl_rs_keep_own_choices(const Routing routing) {
    for_each_in_grid(routing.ranks * routing.choices(), [&](unsigned i) {
        if (routing.owner(routing.received_ids[i]) != routing.rank) routing.received_ids[i] = -1, routing.received_weights[i] = 0;
    });
}

// Ends a combine, once all ranks' results for this rank's tokens have arrived.
extern "C" __global__ void nccl_rs_add_results(const Routing routing, const Matrix rows, const Matrix floats) {
    for_each_vector(routing.tokens, rows.row_bytes, [&](unsigned token, unsigned at) {
        const auto first_owner = [&](unsigned from) {
            unsigned first = routing.ranks;
            for (unsigned k = 0; k < routing.top_k; ++k) {
                const unsigned owner = routing.owner(routing.sent_ids[token * routing.top_k + k]);
                if (owner >= from) first = min(first, owner);
            }
            return first;
        };
        (rows.row(rows.to, token) + at).store(with_type(rows.data_type, [&](auto of) {
            auto total = empty_sum<decltype(of)>();
            unsigned from = first_owner(0);
            if (from == routing.ranks) return Vector{};
#pragma unroll 1
            for (; from < routing.ranks; from = first_owner(from + 1))
                total.add(load(rows.row(rows.through, from * routing.max_tokens + token) + at));
            return total.rounded();
        }));
    });
    for_each_in_grid(floats.from ? routing.tokens * routing.top_k : 0, [&](unsigned choice) {
        const int id = routing.sent_ids[choice];
        ((float*)floats.to)[choice] = id == -1 ? 0 : ((const float*)floats.through)[routing.owner(id) * routing.choices() + choice];
    });
}

// Each of this rank's experts has a *group*: a row for each choice of it, in the order of the choices.
struct Groups {
    // For each of all ranks' choices.
    const int* ids;
    const float* weights;
    // Its row within its group.
    int* places;
    // For each group, its number of rows and its first. `offsets` ends with the total.
    int* counts;
    int* offsets;
    unsigned rows;
    unsigned top_k;
    unsigned first_expert;
    unsigned experts;
    unsigned alignment;
    // The most rows that the groups can take.
    unsigned capacity;

    // The grouped row of a choice, or -1. After an abort, a late peer may have changed the ids since
    // they were counted.
    __device__ int row_of(unsigned choice) const {
        const unsigned expert = ids[choice] - first_expert;
        return expert < experts ? in_range(offsets[expert] + places[choice]) : -1;
    }

    __device__ int in_range(unsigned row) const { return row < capacity ? int(row) : -1; }
};

// Gives each thread the sum of the values of those before it in the block, and the sum of all.
__device__ inline unsigned sum_before(unsigned value, unsigned& total) {
    unsigned before = 0, *of_warp = (unsigned*)block_floats();
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        const unsigned other = __shfl_xor_sync(~0u, value, distance);
        before += threadIdx.x & distance ? other : 0;
        value += other;
    }
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    total = 0;
    for (unsigned warp = 0; warp < blockDim.x / WARP; ++warp) {
        before += warp < threadIdx.x / WARP ? of_warp[warp] : 0;
        total += of_warp[warp];
    }
    return before;
}

// Runs `set(i, sum)` with the sum of `value` before each `i`, and returns that of all. It takes a block.
template <typename Value, typename Set>
__device__ unsigned running_sums(unsigned count, Value value, Set set) {
    const unsigned share = (count + blockDim.x - 1) / blockDim.x, first = min(threadIdx.x * share, count), end = min(first + share, count);
    unsigned own = 0, total;
    for (unsigned i = first; i < end; ++i) own += value(i);
    for (unsigned i = first, sum = sum_before(own, total); i < end; sum += value(i++)) set(i, sum);
    return total;
}

extern "C" __global__ void nccl_rs_count_groups(const Groups groups) {
    for (unsigned expert = blockIdx.x; expert < groups.experts; expert += gridDim.x) {
        const auto is_its = [&](unsigned choice) { return groups.ids[choice] == int(groups.first_expert + expert); };
        const unsigned count = running_sums(groups.rows * groups.top_k, is_its, [&](unsigned choice, unsigned place) {
            if (is_its(choice)) groups.places[choice] = place;
        });
        if (threadIdx.x == 0) groups.counts[expert] = count;
    }
}

// It takes one block.
extern "C" __global__ void nccl_rs_place_groups(const Groups groups) {
    const auto padded = [&](unsigned expert) { return (groups.counts[expert] + groups.alignment - 1) / groups.alignment * groups.alignment; };
    const unsigned total = running_sums(groups.experts, padded, [&](unsigned expert, unsigned first) { groups.offsets[expert] = first; });
    if (threadIdx.x == 0) groups.offsets[groups.experts] = total;
}

// Copies each row to its groups, and clears the rows that pad them.
extern "C" __global__ void nccl_rs_fill_groups(const Groups groups, const Matrix rows) {
    const auto write = [&](int row, unsigned at, Vector vector) { (rows.row(rows.to, row) + at).only_if(row != -1).store(vector); };
    for_each_vector(groups.rows, rows.row_bytes, [&](unsigned row, unsigned at) {
        const Vector vector = load(rows.row(rows.from, row) + at);
#pragma unroll 4
        for (unsigned k = 0; k < groups.top_k; ++k) write(groups.row_of(row * groups.top_k + k), at, vector);
    });
    for_each_vector(groups.experts, rows.row_bytes, [&](unsigned expert, unsigned at) {
#pragma unroll 1
        for (int row = groups.offsets[expert] + groups.counts[expert]; row < groups.offsets[expert + 1]; ++row) write(groups.in_range(row), at, {});
    });
}

// Gives each row the sum of its groups' results times their weights, in the order of its choices.
extern "C" __global__ void nccl_rs_weigh_groups(const Groups groups, const Matrix rows) {
    for_each_vector(groups.rows, rows.row_bytes, [&](unsigned row, unsigned at) {
        with_type(rows.data_type, [&](auto of) {
            using T = decltype(of);
            Floats<T> total = empty_sum<T>();
            bool has_any = false;
#pragma unroll 1
            for (unsigned choice = row * groups.top_k; choice < (row + 1) * groups.top_k; ++choice) {
                const int grouped = groups.row_of(choice);
                if (grouped == -1) continue;
                const Floats<T> term(load(rows.row(rows.from, grouped) + at));
#pragma unroll
                for (unsigned i = 0; i < PER_VECTOR<T>; ++i) total.at[i] = __fmaf_rn(term.at[i], groups.weights[choice], total.at[i]);
                has_any = true;
            }
            (rows.row(rows.to, row) + at).only_if(has_any).store(total.rounded());
        });
    });
}
