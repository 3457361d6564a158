// Runs the source of the all-reduce kernels under stress. nvcc builds it for a GPU, and a C++
// compiler for the model in cpu.h.
//
//     kernels [CALLS [--intact]]
//
// `--intact` leaves out the scenarios that break the kernels, which hang under compute-sanitizer.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#ifdef __CUDACC__
#include "gpu.cuh"
#else
#include "cpu.h"
#endif

// The two protections, which some scenarios take away.
DEVICE_VARIABLE unsigned halves = 2;
DEVICE_VARIABLE bool wipes = true;
#define NCCL_RS_HALVES halves
#define NCCL_RS_WIPES wipes
#define NCCL_RS_STALL stall

#include "../../nccl/src/peer/kernels/local.cu"
#include "../../nccl/src/peer/kernels/peer.cu"
#include "data.cuh"

constexpr float EPS = 0.01f;

class World {
    const unsigned ranks, inbox_bytes;
    std::vector<std::shared_ptr<char>> memory;
    std::vector<Buffers> buffers;
    char* inboxes;
    Counters* counters;
    std::minstd_rand random;

    template <typename T>
    T* take(size_t count, bool is_pinned = false) {
        memory.push_back(allocate(count * sizeof(T), is_pinned));
        return (T*)memory.back().get();
    }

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
            const Call call = {out, input, inboxes, counters + rank, host + rank, inbox_bytes, SLOTS, rank, ranks, shape.divisor, is_two_shot};
            // The ranks need not agree on the grid.
            const unsigned blocks = 1 + random() % BLOCKS, threads = shape.has_norm ? THREADS : WARP << random() % 3;
            launch(rank, fill<T>, HELPER_BLOCKS, HELPER_THREADS, shape, rank, own);
            launch(rank, all_reduce, blocks, threads, call);
            const Rows expected = {own.sum + first, own.added + first, weight, shape.rows, shape.row_len, EPS};
            if (shape.has_norm) launch(rank, norm, 1, THREADS, expected);
            launch(rank, check<T>, HELPER_BLOCKS, HELPER_THREADS, shape, own, EPS);
        }
    }

public:
    HostWords* host;

    World(unsigned ranks, bool is_pinned = false) : ranks(ranks), inbox_bytes(2 * ranks * SLOTS * 2 * sizeof(Vector)), random(ranks) {
        inboxes = take<char>(ranks * inbox_bytes, is_pinned);
        counters = take<Counters>(ranks);
        host = take<HostWords>(ranks, true);
        const auto buffer = [&] { return (char*)take<Vector>(SLOTS * ranks + MARGIN); };
        for (unsigned rank = 0; rank < ranks; ++rank) {
            buffers.push_back({buffer(), buffer(), buffer(), buffer(), buffer(), buffer(), take<unsigned>(1, true)});
            name_inbox(rank, inboxes + rank * inbox_bytes, inbox_bytes);
        }
    }

    // Launches a call of a random type on the first `callers` ranks.
    void call(unsigned vectors, bool is_two_shot, unsigned callers) {
        switch (random() % 3) {
        case 0: return call_as<F32>(nccl_rs_all_reduce_f32, nccl_rs_norm_f32, vectors, is_two_shot, callers);
        case 1: return call_as<F16>(nccl_rs_all_reduce_f16, nccl_rs_norm_f16, vectors, is_two_shot, callers);
        default: return call_as<Bf16>(nccl_rs_all_reduce_bf16, nccl_rs_norm_bf16, vectors, is_two_shot, callers);
        }
    }

    // Mostly small ones, in which a rank gets ahead most easily.
    bool random_calls(unsigned calls) {
        for (unsigned done = 1; done <= calls; ++done) {
            const bool is_two_shot = random() % 2;
            const unsigned most = capacity(is_two_shot);
            call(random() % 32 == 0 ? most : 1 + random() % (most >> random() % 8), is_two_shot, ranks);
            // A full queue would block this thread for good if the kernels are stuck.
            if (done % 100 == 0 && !is_right()) return false;
        }
        return is_right();
    }

    // Large calls leave their packets, and after 2^32 small ones their epochs come round.
    bool wrap() {
        for (unsigned round = 0; round < 8; ++round) {
            for (unsigned epoch = 0; epoch < 3; ++epoch) call(SLOTS, false, ranks);
            if (!is_right()) return false;
            for (unsigned rank = 0; rank < ranks; ++rank) launch(rank, set_epoch, 1, 1, counters + rank, -5u);
            for (unsigned epoch = -4u; epoch != 0; ++epoch) call(1, epoch % 2, ranks);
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

    void abort() {
        for (unsigned rank = 0; rank < ranks; ++rank) host[rank].abort = 1;
        while (!finish()) {}
    }

    bool is_right() {
        const bool has_finished = finish();
        if (!has_finished) abort();
        unsigned errors = 0;
        for (const Buffers& own : buffers) errors += *own.errors;
        return has_finished && errors == 0;
    }
};

bool names_the_missing_rank(bool is_two_shot) {
    World world(3);
    world.call(3 * WARP, is_two_shot, 2);
    world.call(1, is_two_shot, 2);
    const bool is_named = !finish(1) && world.host[0].missing == 4 && world.host[1].missing == 4;
    world.abort();
    return is_named;
}

int failures;

void report(const char* name, unsigned ranks, bool has_passed) {
    printf("test %s, %u ranks ... %s\n", name, ranks, has_passed ? "ok" : "FAILED");
    fflush(stdout);
    failures += !has_passed;
}

int main(int count, char** arguments) {
    const int calls = count > 1 ? atoi(arguments[1]) : DEFAULT_CALLS;
    const bool is_intact = count == 3 && strcmp(arguments[2], "--intact") == 0;
    if (calls < 100 || count > 2 + is_intact) return fputs("usage: kernels [CALLS [--intact]], with at least 100 calls\n", stderr), 2;
    start_machine();
    printf("%d calls of 2 ranks, and a tenth of that of more, on %s\n", calls, MACHINE);

    for (const unsigned ranks : {2, 3, 4, 8}) {
        const unsigned share = ranks == 2 ? calls : calls / 10;
        report("random calls", ranks, World(ranks).random_calls(share));
#ifdef __CUDACC__
        report("random calls through pinned memory", ranks, World(ranks, true).random_calls(share));
#endif
    }
    report("the epoch wraps", 3, World(3).wrap());
    report("one-shot names the missing rank, and an abort ends it", 3, names_the_missing_rank(false));
    report("two-shot names the missing rank, and an abort ends it", 3, names_the_missing_rank(true));
    World world(3);
    report("local sums", 3,
           world.local_sum<F32>(nccl_rs_sum_f32) && world.local_sum<F16>(nccl_rs_sum_f16) && world.local_sum<Bf16>(nccl_rs_sum_bf16));
    if (is_intact) return failures != 0;

    set_variable(halves, 1u);
    report("without the second half, random calls fail", 2, !World(2).random_calls(calls));
    set_variable(halves, 2u);
    set_variable(wipes, false);
    report("without the wipe, a wrap fails", 3, !World(3).wrap());
    return failures != 0;
}
