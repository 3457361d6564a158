// The kernels that stay on one GPU: those around NCCL's calls, and those that group rows by expert.
// `scripts/compile-kernels` makes local.ptx of this. Each takes any grid.

#include "routing.cuh"

// A block takes a row, and runs `body(row, offset)` for each of its vectors. A warp stays together, so an
// offset may lie beyond the row.
template <typename Body>
__device__ void for_each_vector(unsigned rows, unsigned row_bytes, Body body) {
    for (unsigned row = blockIdx.x; row < rows; row += gridDim.x)
        for (unsigned at = threadIdx.x / WARP * STRIPE_BYTES; at < row_bytes; at += blockDim.x * VECTOR_BYTES) body(row, at + lane() * VECTOR_BYTES);
}

// Puts this rank's choices where an all-gather takes them from.
extern "C" __global__ void nccl_rs_offer_choices(const Routing routing) {
    for_each_in_grid(routing.choices(), [&](unsigned choice) {
        const unsigned place = routing.rank * routing.choices() + choice;
        const Choice made = routing.send(choice);
        routing.received_ids[place] = made.id, routing.received_weights[place] = made.weight;
    });
}

extern "C" __global__ void nccl_rs_keep_own_choices(const Routing routing) {
    for_each_in_grid(routing.ranks * routing.choices(), [&](unsigned i) {
        if (!routing.is_on(routing.rank, routing.received_ids[i])) routing.received_ids[i] = -1, routing.received_weights[i] = 0;
    });
}

// Ends a combine, once all ranks' results for this rank's tokens have arrived.
extern "C" __global__ void nccl_rs_add_results(const Routing routing, const Matrix rows, const Matrix floats) {
    for_each_vector(routing.tokens, rows.row_bytes, [&](unsigned token, unsigned at) {
        const unsigned owner_of_lane = routing.owner(routing.id_of_lane(routing.sent_ids, token, true));
        const auto first_owner = [&](unsigned from) {
            unsigned first = routing.ranks;
            for (unsigned k = 0; k < routing.top_k; ++k) {
                const unsigned owner = __shfl_sync(~0u, owner_of_lane, k);
                if (owner >= from) first = min(first, owner);
            }
            return first;
        };
        store(rows.row(rows.to, token) + at, with_type(rows.data_type, [&](auto of) {
            unsigned from = first_owner(0);
            Floats<decltype(of)> total(from < routing.ranks ? no_term(rows.data_type) : Vector{});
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

    // The grouped row of this lane's choice among a row's, or -1. After an abort, a late peer may have
    // changed the ids since they were counted.
    __device__ int row_of_lane(unsigned row) const {
        const unsigned choice = row * top_k + lane(), expert = lane() < top_k ? ids[choice] - first_expert : experts;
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
    if (lane() == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    total = 0;
    for (unsigned warp = 0; warp < blockDim.x / WARP; ++warp) {
        before += warp < threadIdx.x / WARP ? of_warp[warp] : 0;
        total += of_warp[warp];
    }
    return before;
}

// A block takes an expert, and each of its warps a run of the choices.
extern "C" __global__ void nccl_rs_count_groups(const Groups groups) {
    const unsigned choices = groups.rows * groups.top_k, run = (choices + blockDim.x - 1) / blockDim.x * WARP;
    const unsigned first = threadIdx.x / WARP * run + lane();
    for (unsigned expert = blockIdx.x; expert < groups.experts; expert += gridDim.x) {
        const auto is_its = [&](unsigned choice) { return choice < choices && groups.ids[choice] == int(groups.first_expert + expert); };
        unsigned own = 0, total;
        for (unsigned choice = first; choice < first + run; choice += WARP) own += is_its(choice);
        unsigned place = __shfl_sync(~0u, sum_before(own, total), 0);
        for (unsigned choice = first; choice < first + run; choice += WARP) {
            const unsigned lanes = __ballot_sync(~0u, is_its(choice));
            if (lanes >> lane() & 1) groups.places[choice] = place + __popc(lanes & ((1u << lane()) - 1));
            place += __popc(lanes);
        }
        if (threadIdx.x == 0) groups.counts[expert] = total;
    }
}

// It takes one block.
extern "C" __global__ void nccl_rs_place_groups(const Groups groups) {
    const auto padded = [&](unsigned expert) { return (groups.counts[expert] + groups.alignment - 1) / groups.alignment * groups.alignment; };
    const unsigned run = (groups.experts + blockDim.x - 1) / blockDim.x, first = min(threadIdx.x * run, groups.experts);
    const unsigned end = min(first + run, groups.experts);
    unsigned own = 0, total;
    for (unsigned expert = first; expert < end; ++expert) own += padded(expert);
    for (unsigned expert = first, offset = sum_before(own, total); expert < end; offset += padded(expert++)) groups.offsets[expert] = offset;
    if (threadIdx.x == 0) groups.offsets[groups.experts] = total;
}

// Copies each row to its groups, and clears the rows that pad them.
extern "C" __global__ void nccl_rs_fill_groups(const Groups groups, const Matrix rows) {
    const auto write = [&](int row, unsigned at, Vector vector) { store((rows.row(rows.to, row) + at).only_if(row != -1), vector); };
    for_each_vector(groups.rows, rows.row_bytes, [&](unsigned row, unsigned at) {
        const int grouped = groups.row_of_lane(row);
        unsigned lanes = __ballot_sync(~0u, grouped != -1);
        const Vector vector = load((rows.row(rows.from, row) + at).only_if(lanes != 0));
        while (lanes != 0) write(__shfl_sync(~0u, grouped, take_lowest(lanes)), at, vector);
    });
    for_each_vector(groups.experts, rows.row_bytes, [&](unsigned expert, unsigned at) {
#pragma unroll 1
        for (int row = groups.offsets[expert] + groups.counts[expert]; row < groups.offsets[expert + 1]; ++row) write(groups.in_range(row), at, {});
    });
}

// Gives each row the sum of its groups' results times their weights, in the order of its choices.
extern "C" __global__ void nccl_rs_weigh_groups(const Groups groups, const Matrix rows) {
    for_each_vector(groups.rows, rows.row_bytes, [&](unsigned row, unsigned at) {
        const float weight_of_lane = lane() < groups.top_k ? groups.weights[row * groups.top_k + lane()] : 0;
        const int grouped = groups.row_of_lane(row);
        unsigned lanes = __ballot_sync(~0u, grouped != -1);
        if (lanes == 0) return;
        with_type(rows.data_type, [&](auto of) {
            using T = decltype(of);
            Floats<T> total(no_term(rows.data_type));
#pragma unroll 1
            while (lanes != 0) {
                const unsigned choice = take_lowest(lanes);
                const Floats<T> term(load(rows.row(rows.from, __shfl_sync(~0u, grouped, choice)) + at));
                const float weight = __shfl_sync(~0u, weight_of_lane, choice);
#pragma unroll
                for (unsigned i = 0; i < PER_VECTOR<T>; ++i) total.at[i] = __fmaf_rn(term.at[i], weight, total.at[i]);
            }
            store(rows.row(rows.to, row) + at, total.rounded());
        });
    });
}
