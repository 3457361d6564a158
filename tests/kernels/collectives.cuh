// Seeded calls of the collectives, each with fresh data and a check.
#pragma once

#include "data.cuh"
#include "ranks.cuh"

constexpr float EPS = 0.01f;

enum Path { ONE_SHOT, TWO_SHOT, PARTS_IN_PACKETS, PIPELINED, DIRECT, PATHS };

class World : public Ranks {
    // It has several pieces, and the last is short.
    static constexpr unsigned MOST_CHUNK_BYTES = 2 * PIECE_BYTES<1> + 48;

    // An inbox has the packets, the pipeline's slots, and the buffers that stand for windows.
    static unsigned block_bytes(unsigned ranks) { return 16 * (ranks - 1) * MOST_CHUNK_BYTES; }
    static unsigned buffer_bytes(unsigned ranks) { return (SLOTS * ranks + MARGIN) * sizeof(Vector); }
    static unsigned windows_start(unsigned ranks) { return packet_bytes(ranks) + BLOCKS * block_bytes(ranks); }

    std::vector<Buffers> buffers;

    unsigned capacity(bool is_two_shot) const { return is_two_shot ? SLOTS / 2 * ranks : SLOTS; }

    template <typename T, typename AllReduce, typename Norm>
    void call_as(AllReduce all_reduce, Norm norm, unsigned vectors, bool is_two_shot, unsigned callers) {
        Shape shape = {unsigned(random()), ranks, random() % 4 == 0 ? ranks : 1, 1};
        shape.has_norm = random() % 8 == 0;
        shape.checks_definition = shape.has_norm && random() % CALLS_PER_DEFINITION == 0;
        shape.is_in_place = shape.has_norm || random() % 2;
        if (shape.has_norm) shape.rows = 1 + random() % std::min(vectors, 5u);
        shape.row_len = vectors / shape.rows * PER_VECTOR<T> - (random() % 2 ? random() % PER_VECTOR<T> : 0);
        for (unsigned rank = 0; rank < callers; ++rank) {
            shape.offset = random() % 2 ? random() % 8 : 0;
            const Buffers& own = buffers[rank];
            const unsigned first = (MARGIN + shape.offset) * sizeof(typename T::Bits);
            const char* weight = shape.has_norm ? own.weight + first : nullptr;
            const Rows out = {own.x + first, own.residual + first, weight, shape.rows, shape.row_len, EPS};
            const char* input = shape.is_in_place ? out.x : own.input + first;
            const Call call = {out, input, peers(rank), shape.divisor, is_two_shot};
            // The ranks need not agree on the grid.
            const unsigned blocks = 1 + random() % BLOCKS, threads = shape.has_norm ? THREADS : WARP << random() % 3;
            launch(rank, fill<T>, HELPER_BLOCKS, HELPER_THREADS, shape, rank, own);
            launch(rank, all_reduce, blocks, threads, call);
            const Rows expected = {own.sum + first, own.added + first, weight, shape.rows, shape.row_len, EPS};
            if (shape.has_norm) launch(rank, norm, 1, THREADS, expected);
            launch(rank, check<T>, HELPER_BLOCKS, HELPER_THREADS, shape, own, EPS);
        }
    }

    template <typename T>
    void parts_as(Type data_type, Path path, unsigned vectors, unsigned callers) {
        constexpr unsigned SIZE = sizeof(typename T::Bits);
        Shape shape = {unsigned(random()), ranks, random() % 4 == 0 ? ranks : 1, 1};
        shape.is_in_place = random() % 2;
        shape.skips_adding = data_type == TYPE_BYTES;
        shape.skips_sharing = !shape.skips_adding && (path == PARTS_IN_PACKETS || random() % 2);
        const unsigned most = vectors * PER_VECTOR<T> - (random() % 2 ? random() % PER_VECTOR<T> : 0);
        const bool is_uneven = path != PARTS_IN_PACKETS && random() % 4 == 0;
        const unsigned fullest = random() % ranks;
        Parts parts = {};
        for (unsigned rank = 0; rank < ranks; ++rank) {
            const unsigned length = !is_uneven || rank == fullest ? most : random() % 2 * (random() % most);
            shape.row_len = shape.starts[rank + 1] = shape.starts[rank] + length;
            parts.starts[rank] = shape.starts[rank] * SIZE, parts.lengths[rank] = length * SIZE;
        }
        parts.input_step = parts.output_step = inbox_bytes;
        parts.slots_start = packet_bytes(ranks), parts.block_bytes = block_bytes(ranks);
        parts.chunk_bytes = path == PARTS_IN_PACKETS ? most * SIZE : random() % 8 == 0 ? MOST_CHUNK_BYTES : SLOTS * 2 >> random() % 3;
        parts.data_type = data_type, parts.divisor = shape.divisor, parts.shares = !shape.skips_sharing;
        // With flags the ranks agree on the blocks, and in windows on the offset.
        const unsigned blocks = 1 + random() % BLOCKS, offset = random() % 2 ? random() % 8 : 0;
        parts.tiles = (most * SIZE - 1) / (blocks * parts.chunk_bytes) + 1;
        const auto kernel = path == PIPELINED ? nccl_rs_pipeline : path == DIRECT ? nccl_rs_direct : nccl_rs_one_shot;
        for (unsigned rank = 0; rank < callers; ++rank) {
            shape.offset = path == DIRECT || random() % 2 ? offset : random() % 8;
            const Buffers& own = buffers[rank];
            const unsigned first = (MARGIN + shape.offset) * SIZE;
            parts.peers = peers(rank), parts.own_start = parts.starts[rank], parts.own_length = parts.lengths[rank];
            parts.input = (shape.is_in_place ? own.x : own.input) + first + (shape.skips_adding ? parts.own_start : 0);
            parts.output = own.x + first + (shape.skips_sharing ? parts.own_start : 0);
            launch(rank, fill<T>, HELPER_BLOCKS, HELPER_THREADS, shape, rank, own);
            launch(rank, kernel, blocks, random() % 8 ? WARP * (2 + random() % 2) : MOST_THREADS, parts);
            launch(rank, check<T>, HELPER_BLOCKS, HELPER_THREADS, shape, own, EPS);
        }
    }

public:
    explicit World(unsigned ranks, bool is_pinned = false) : Ranks(ranks, windows_start(ranks) + 2 * buffer_bytes(ranks), is_pinned) {
        const auto buffer = [&] { return take<char>(buffer_bytes(ranks)); };
        for (unsigned rank = 0; rank < ranks; ++rank) {
            char* windows = inbox(rank) + windows_start(ranks);
            buffers.push_back({windows, windows + buffer_bytes(ranks), buffer(), buffer(), buffer(), buffer(), errors + rank});
        }
    }

    // Launches a call of a random type on the first `callers` ranks. One on parts has `vectors` in each.
    void call(unsigned vectors, Path path, unsigned callers) {
        if (path >= PARTS_IN_PACKETS) {
            switch (random() % 5) {
            case 0: return parts_as<F32>(TYPE_F32, path, vectors, callers);
            case 1: return parts_as<F16>(TYPE_F16, path, vectors, callers);
            case 2: return parts_as<Bf16>(TYPE_BF16, path, vectors, callers);
            case 3: return parts_as<F32>(TYPE_BYTES, path, vectors, callers);
            default: return parts_as<U8>(TYPE_BYTES, path, vectors, callers);
            }
        }
        const bool is_two_shot = path == TWO_SHOT;
        switch (random() % 3) {
        case 0: return call_as<F32>(nccl_rs_all_reduce_f32, nccl_rs_norm_f32, vectors, is_two_shot, callers);
        case 1: return call_as<F16>(nccl_rs_all_reduce_f16, nccl_rs_norm_f16, vectors, is_two_shot, callers);
        default: return call_as<Bf16>(nccl_rs_all_reduce_bf16, nccl_rs_norm_bf16, vectors, is_two_shot, callers);
        }
    }

    // Mostly small ones, in which a rank gets ahead most easily.
    bool random_calls(unsigned calls, std::vector<Path> paths) {
        return repeat(calls, [&] {
            const Path path = paths[random() % paths.size()];
            const unsigned most = capacity(path == TWO_SHOT);
            call(random() % 32 == 0 ? most : 1 + random() % (most >> random() % 8), path, ranks);
        });
    }

    // Large calls leave their packets, and after 2^32 small ones their epochs come round.
    bool wrap() {
        for (unsigned round = 0; round < 8; ++round) {
            for (unsigned epoch = 0; epoch < 3; ++epoch) call(SLOTS, epoch == round % 4 ? PARTS_IN_PACKETS : ONE_SHOT, ranks);
            if (!is_right()) return false;
            for (unsigned rank = 0; rank < ranks; ++rank) launch(rank, set_epoch, 1, 1, counters(rank), -5u);
            for (unsigned epoch = -4u; epoch != 0; ++epoch) call(1, Path((epoch + round) % 3), ranks);
        }
        return is_right();
    }

    // The kernel of the ordered path.
    template <typename T, typename Sum>
    bool local_sum(Sum sum) {
        const Shape shape = {unsigned(random()), ranks, ranks, 1, SLOTS * PER_VECTOR<T>};
        const Buffers& own = buffers[0];
        launch(0, fill<T>, HELPER_BLOCKS, HELPER_THREADS, shape, 0u, own);
        launch(0, fill_parts<T>, HELPER_BLOCKS, HELPER_THREADS, shape, SLOTS, own.input);
        Vector* out = (Vector*)(own.x + MARGIN * sizeof(typename T::Bits));
        launch(0, sum, (SLOTS + THREADS - 1) / THREADS, THREADS, (const Vector*)own.input, out, SLOTS, ranks, ranks);
        launch(0, check<T>, HELPER_BLOCKS, HELPER_THREADS, shape, own, EPS);
        return is_right();
    }

    // They would come round here if any part of the way were narrower.
    bool flags_pass_32_bits() {
        for (unsigned rank = 0; rank < ranks; ++rank) launch(rank, add_to_flags, 1, 1, counters(rank), (1ull << 32) - 9);
        return is_right() && random_calls(20, {PIPELINED, DIRECT});
    }
};
