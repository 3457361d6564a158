// Seeded dispatches and combines, with kernels that stand for the experts and check each step.
#pragma once

#include "data.cuh"
#include "ranks.cuh"

constexpr unsigned MAX_TOKENS = 5, MOST_HIDDEN = 300, MOST_TOP_K = 16, EXPERTS_EACH = 3, MOST_ALIGNMENT = 4;

constexpr unsigned LAYER_SLOTS = 18 * WARP;
static_assert(MAX_TOKENS * ((MOST_HIDDEN / 4 + WARP - 1) / WARP * WARP + 1 + MOST_TOP_K) <= LAYER_SLOTS);

// All ranks' part in one step, as functions of the seed.
struct Step {
    Shape shape;
    unsigned top_k, hidden;

    __host__ __device__ unsigned tokens(unsigned rank) const { return mix(shape.seed, rank) % (MAX_TOKENS + 1); }

    // Of a row. Four are a whole vector.
    __host__ __device__ unsigned scales() const { return shape.seed / 3 % 2 ? 4 : 1; }

    // By the seed: any experts, all the first one, or mostly none.
    __device__ int id(unsigned rank, unsigned choice) const {
        const unsigned bits = mix(shape.seed + 1, rank << 16 | choice), kind = shape.seed % 3;
        if (choice >= tokens(rank) * top_k || (kind == 2 && bits % 16 != 0)) return -1;
        return kind == 1 ? 0 : int(bits / 16 % (shape.ranks * EXPERTS_EACH + 1)) - 1;
    }

    __device__ float weight(unsigned rank, unsigned choice) const { return mix(rank, choice) % 7 / 4.0f; }
    __device__ unsigned owner(int id) const { return id == -1 ? shape.ranks : id / EXPERTS_EACH; }

    __device__ bool goes_to(unsigned to, unsigned row) const {
        for (unsigned k = 0; k < top_k; ++k)
            if (owner(id(row / MAX_TOKENS, row % MAX_TOKENS * top_k + k)) == to) return true;
        return false;
    }

    template <typename T>
    __device__ typename T::Bits x(unsigned row, unsigned i) const { return term<T>(shape, 9, row * hidden + i); }

    template <typename T>
    __device__ typename T::Bits y(unsigned rank, unsigned row, unsigned i) const { return term<T>(shape, rank, row * hidden + i); }

    // A row's scale, and a choice's float.
    __device__ float number(unsigned rank, unsigned i) const { return mix(shape.seed + rank, i) % 1024; }
};

template <typename T>
__global__ void make_tokens(Step step, Routing routing, Matrix rows, Matrix scales) {
    const unsigned rank = routing.rank, first = rank * MAX_TOKENS;
    FOR_EACH(i, routing.choices()) ((int*)routing.ids)[i] = step.id(rank, i), ((float*)routing.weights)[i] = step.weight(rank, i);
    FOR_EACH(i, MAX_TOKENS * step.hidden) ((typename T::Bits*)rows.from)[i] = step.x<T>(first + i / step.hidden, i % step.hidden);
    FOR_EACH(i, MAX_TOKENS * step.scales()) ((float*)scales.from)[i] = step.number(0, first * step.scales() + i);
}

// What an all-gather would bring of the other ranks' choices.
__global__ void gather_choices(Step step, Routing routing) {
    FOR_EACH(i, routing.ranks * routing.choices()) {
        const unsigned from = i / routing.choices(), choice = i % routing.choices();
        if (from != routing.rank) routing.received_ids[i] = step.id(from, choice), routing.received_weights[i] = step.weight(from, choice);
    }
}

template <typename T>
__global__ void check_received(Step step, Routing routing, Matrix rows, Matrix scales, unsigned* errors) {
    FOR_EACH(i, routing.ranks * routing.choices()) {
        const unsigned from = i / routing.choices(), choice = i % routing.choices();
        const bool is_own = step.owner(step.id(from, choice)) == routing.rank;
        if (routing.received_ids[i] != (is_own ? step.id(from, choice) : -1)) *errors = 1;
        if (routing.received_weights[i] != (is_own ? step.weight(from, choice) : 0)) *errors = 1;
    }
    FOR_EACH(row, routing.ranks * MAX_TOKENS) {
        if (!step.goes_to(routing.rank, row)) continue;
        for (unsigned i = row * step.scales(); i < (row + 1) * step.scales(); ++i)
            if (((float*)scales.through)[i] != step.number(0, i)) *errors = 1;
        for (unsigned i = 0; i < step.hidden; ++i)
            if (((typename T::Bits*)rows.through)[row * step.hidden + i] != step.x<T>(row, i)) *errors = 1;
    }
}

// This rank's results for all tokens, or if it `has_arrived` all ranks' for its own.
template <typename T>
__global__ void make_results(Step step, unsigned rank, bool has_arrived, char* rows, char* floats) {
    FOR_EACH(at, step.shape.ranks * MAX_TOKENS) {
        const unsigned of = has_arrived ? at / MAX_TOKENS : rank, row = has_arrived ? rank * MAX_TOKENS + at % MAX_TOKENS : at;
        for (unsigned i = 0; i < step.hidden; ++i) ((typename T::Bits*)rows)[at * step.hidden + i] = step.y<T>(of, row, i);
        for (unsigned k = 0; k < step.top_k; ++k) ((float*)floats)[at * step.top_k + k] = step.number(of, row * step.top_k + k);
    }
}

// It leaves junk, for the next kernel to replace.
template <typename T>
__global__ void check_combined(Step step, unsigned rank, Matrix rows, Matrix floats, unsigned* errors) {
    auto* out = (typename T::Bits*)rows.to;
    FOR_EACH(at, MAX_TOKENS * step.hidden) {
        const unsigned token = at / step.hidden, row = rank * MAX_TOKENS + token;
        float total = -0.0f;
        bool has_any = false;
        for (unsigned from = 0; from < step.shape.ranks; ++from)
            if (step.goes_to(from, row)) total = __fadd_rn(total, T::widen(step.y<T>(from, row, at % step.hidden), 0)), has_any = true;
        if (token < step.tokens(rank) && differ<T>(out[at], narrow_one<T>(has_any ? total : 0))) *errors = 1;
        out[at] = 0x1234;
    }
    FOR_EACH(choice, floats.from ? step.tokens(rank) * step.top_k : 0) {
        const unsigned owner = step.owner(step.id(rank, choice));
        float& found = ((float*)floats.to)[choice];
        if (found != (owner == step.shape.ranks ? 0 : step.number(owner, rank * MAX_TOKENS * step.top_k + choice))) *errors = 1;
        found = -1;
    }
}

// `grouped` has the groups of `rows`, and `weighed` what comes of taking those for the results.
template <typename T>
__global__ void check_groups(Step step, Groups groups, const char* rows, const char* grouped, const char* weighed, unsigned* errors) {
    const auto at = [&](const char* all, unsigned row, unsigned i) { return ((const typename T::Bits*)all)[row * step.hidden + i]; };
    FOR_EACH(i, step.hidden) {
        int row = 0;
        for (unsigned expert = 0; expert < groups.experts; ++expert) {
            if (groups.offsets[expert] != row) *errors = 1;
            for (unsigned choice = 0; choice < groups.rows * groups.top_k; ++choice)
                if (groups.ids[choice] == int(groups.first_expert + expert) && at(grouped, row++, i) != at(rows, choice / groups.top_k, i)) *errors = 1;
            if (groups.offsets[expert] + groups.counts[expert] != row) *errors = 1;
            while (row % groups.alignment != 0)
                if (at(grouped, row++, i) != 0) *errors = 1;
        }
        if (groups.offsets[groups.experts] != row) *errors = 1;
        for (unsigned row = 0; row < groups.rows; ++row) {
            float total = -0.0f;
            for (unsigned choice = row * groups.top_k; choice < (row + 1) * groups.top_k; ++choice)
                if (groups.ids[choice] != -1) total = __fmaf_rn(T::widen(at(rows, row, i), 0), groups.weights[choice], total);
            if (step.goes_to(groups.first_expert / EXPERTS_EACH, row) && differ<T>(at(weighed, row, i), narrow_one<T>(total))) *errors = 1;
        }
    }
}

class Layers : public Ranks {
    // Each array has room for the largest of them, and for an offset.
    enum Shared { ROWS, SCALES, IDS, WEIGHTS, RESULTS, RETURNED_FLOATS, SHARED };
    enum Own { X, X_SCALES, X_IDS, X_WEIGHTS, SENT_IDS, Y, FLOATS, OUT, FLOATS_OUT, OTHER, OTHER_FLOATS, PLACES, COUNTS, OFFSETS, OWN };
    static unsigned array_bytes(unsigned ranks) { return ranks * MAX_TOKENS * MOST_HIDDEN * sizeof(float) + 16; }

    const bool in_packets;
    const unsigned blocks, threads;
    char *own_arrays, *grouped;
    unsigned long long* bad_id;

    char* array(unsigned rank, Shared which) const { return inbox(rank) + packet_bytes(ranks, LAYER_SLOTS) + which * array_bytes(ranks); }
    char* array(unsigned rank, Own which) const { return own_arrays + (rank * OWN + which) * array_bytes(ranks); }

    template <typename Kernel, typename... Arguments>
    void help(unsigned rank, Kernel kernel, Arguments... arguments) {
        launch(rank, kernel, HELPER_BLOCKS, HELPER_THREADS, arguments...);
    }

    template <typename Kernel, typename... Arguments>
    void on_any_grid(unsigned rank, Kernel kernel, Arguments... arguments) {
        launch(rank, kernel, 1 + random() % BLOCKS, WARP << random() % 2, arguments...);
    }

    template <typename T>
    void group(const Step& step, const Routing& routing, Matrix rows) {
        const unsigned rank = routing.rank, alignment = 1 + random() % MOST_ALIGNMENT;
        const Groups groups = {routing.received_ids, routing.received_weights, (int*)array(rank, PLACES), (int*)array(rank, COUNTS),
                               (int*)array(rank, OFFSETS), ranks * MAX_TOKENS, step.top_k, rank * EXPERTS_EACH, EXPERTS_EACH, alignment,
                               ranks * MAX_TOKENS * step.top_k + EXPERTS_EACH * (alignment - 1)};
        on_any_grid(rank, nccl_rs_count_groups, groups);
        launch(rank, nccl_rs_place_groups, 1, WARP, groups);
        on_any_grid(rank, nccl_rs_fill_groups, groups, Matrix{rows.through, nullptr, grouped, rows.row_bytes, rows.data_type});
        on_any_grid(rank, nccl_rs_weigh_groups, groups, Matrix{grouped, nullptr, array(rank, OTHER), rows.row_bytes, rows.data_type});
        help(rank, check_groups<T>, step, groups, (const char*)rows.through, (const char*)grouped, (const char*)array(rank, OTHER), errors + rank);
    }

    template <typename T>
    void step_as(Type data_type, unsigned callers, bool may_drop, unsigned hidden) {
        const Step step = {{unsigned(random()), ranks}, 1 + unsigned(random()) % MOST_TOP_K, hidden};
        const unsigned size = sizeof(typename T::Bits), row_bytes = hidden * size;
        const unsigned piece_bytes = STRIPE_BYTES * (1 + random() % 3), pieces = (row_bytes - 1) / piece_bytes + 1;
        const bool is_dropped = may_drop && random() % 4 == 0, has_floats = random() % 2, checks_the_rest = random() % 4 == 0;
        for (unsigned rank = 0; rank < callers; ++rank) {
            const unsigned offset = random() % 4 == 0 ? size : 0;
            const Routing routing = {(int*)array(rank, X_IDS), (float*)array(rank, X_WEIGHTS), (int*)array(rank, SENT_IDS), (int*)array(rank, IDS),
                                     (float*)array(rank, WEIGHTS), bad_id, step.tokens(rank), MAX_TOKENS,
                                     step.top_k, EXPERTS_EACH, rank, ranks};
            const Matrix x = {array(rank, X) + offset, array(rank, ROWS), nullptr, row_bytes, data_type};
            const Matrix scales = {array(rank, X_SCALES), array(rank, SCALES), nullptr, step.scales() * unsigned(sizeof(float)), TYPE_F32};
            help(rank, make_tokens<T>, step, routing, x, scales);
            launch(rank, in_packets ? nccl_rs_dispatch_in_packets : nccl_rs_dispatch, blocks, threads,
                   Transfer{peers(rank, LAYER_SLOTS), routing, x, scales, pieces, piece_bytes});
            help(rank, check_received<T>, step, routing, x, scales, errors + rank);
            if (checks_the_rest && rank == 0) {
                group<T>(step, routing, x);
                Routing gathered = routing;
                gathered.received_ids = (int*)array(rank, OTHER), gathered.received_weights = (float*)array(rank, OTHER_FLOATS);
                on_any_grid(rank, nccl_rs_offer_choices, gathered);
                help(rank, gather_choices, step, gathered);
                on_any_grid(rank, nccl_rs_keep_own_choices, gathered);
                help(rank, check_received<T>, step, gathered, x, scales, errors + rank);
            }
            if (is_dropped) continue;

            // Results that were weighed replace the rows.
            Matrix y = {random() % 2 ? array(rank, ROWS) : array(rank, Y) + offset, array(rank, RESULTS), array(rank, OUT) + offset, row_bytes, data_type};
            Matrix floats = {has_floats ? array(rank, FLOATS) : nullptr, array(rank, RETURNED_FLOATS), array(rank, FLOATS_OUT)};
            help(rank, make_results<T>, step, rank, false, (char*)y.from, array(rank, FLOATS));
            launch(rank, in_packets ? nccl_rs_combine_in_packets : nccl_rs_combine, blocks, threads,
                   Transfer{peers(rank, LAYER_SLOTS), routing, y, floats, pieces, piece_bytes});
            help(rank, check_combined<T>, step, rank, y, floats, errors + rank);
            if (!checks_the_rest) continue;
            y.through = array(rank, OTHER), floats.through = array(rank, OTHER_FLOATS);
            help(rank, make_results<T>, step, rank, true, y.through, floats.through);
            on_any_grid(rank, nccl_rs_add_results, routing, y, floats);
            help(rank, check_combined<T>, step, rank, y, floats, errors + rank);
        }
    }

public:
    explicit Layers(unsigned ranks, bool in_packets = false, bool is_pinned = false)
        : Ranks(ranks, packet_bytes(ranks, LAYER_SLOTS) + SHARED * array_bytes(ranks), is_pinned), in_packets(in_packets),
          blocks(BLOCKS - ranks % 2), threads(ranks == 4 ? MOST_THREADS : WARP * (1 + ranks % 2)) {
        own_arrays = take<char>(ranks * OWN * array_bytes(ranks));
        bad_id = take<unsigned long long>(1, true);
        grouped = take<char>((MOST_TOP_K + 1) * array_bytes(ranks));
    }

    // Launches a step of a random type on the first `callers` ranks. A `hidden` of 0 is random too.
    void step(unsigned callers, bool may_drop, unsigned hidden = 0) {
        if (hidden == 0) hidden = random() % 2 ? 8 * (1 + random() % (MOST_HIDDEN / 8)) : 1 + random() % MOST_HIDDEN;
        switch (random() % 3) {
        case 0: return step_as<F32>(TYPE_F32, callers, may_drop, hidden);
        case 1: return step_as<F16>(TYPE_F16, callers, may_drop, hidden);
        default: return step_as<Bf16>(TYPE_BF16, callers, may_drop, hidden);
        }
    }

    // Rank 1 groups what a first dispatch that was aborted has left: zeros, which are no ids of its own.
    bool groups_nothing_of_foreign_ids() {
        const Groups groups = {(int*)array(1, IDS), (float*)array(1, WEIGHTS), (int*)array(1, PLACES), (int*)array(1, COUNTS), (int*)array(1, OFFSETS),
                               ranks * MAX_TOKENS, 2, EXPERTS_EACH, EXPERTS_EACH, 1, ranks * MAX_TOKENS * 2};
        on_any_grid(1, nccl_rs_count_groups, groups);
        launch(1, nccl_rs_place_groups, 1, WARP, groups);
        on_any_grid(1, nccl_rs_fill_groups, groups, Matrix{array(1, ROWS), nullptr, nullptr, 16, TYPE_F32});
        on_any_grid(1, nccl_rs_weigh_groups, groups, Matrix{nullptr, nullptr, nullptr, 16, TYPE_F32});
        return is_right();
    }

    // Wide rows leave their packets, and after 2^32 calls on narrow ones their epochs come round.
    bool wrap() {
        for (unsigned round = 0; round < 8; ++round) {
            if (!random_steps(3, false, MOST_HIDDEN)) return false;
            for (unsigned rank = 0; rank < ranks; ++rank) launch(rank, set_epoch, 1, 1, counters(rank), -5u);
            if (!random_steps(2, false, 1)) return false;
        }
        return true;
    }

    // No id is out of range, so none may be reported.
    bool random_steps(unsigned steps, bool may_drop = true, unsigned hidden = 0) {
        return repeat(steps, [&] { step(ranks, may_drop, hidden); }) && *bad_id == 0;
    }
};
