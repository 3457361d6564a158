// Runs the source of our kernels under stress. nvcc builds it for a GPU, and a C++
// compiler for the model in cpu.h.
//
//     kernels [CALLS [--intact]]
//
// `--intact` leaves out the scenarios that break the kernels, which hang under compute-sanitizer.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#ifdef __CUDACC__
#include "gpu.cuh"
#else
#include "cpu.h"
#endif

// The protections, which some scenarios take away.
enum Protection { NONE, HALVES, WIPES, SLOTS_FOR_THE_LAG, FIRST_FLAG, LAST_FLAG, EXTRA_FLAG, COMBINES_WAIT, OWN_COPY };
DEVICE_VARIABLE Protection lacking = NONE;
#define NCCL_RS_HAS(protection) (lacking != protection)
#define NCCL_RS_STALL stall

#include "../../nccl/src/experts/kernels/local.cu"
#include "../../nccl/src/experts/kernels/peer.cu"
#include "../../nccl/src/peer/kernels/local.cu"
#include "../../nccl/src/peer/kernels/peer.cu"
#include "collectives.cuh"
#include "experts.cuh"

const struct {
    const char* name;
    std::vector<Path> paths;
} MIXES[] = {
    {"all-reduces in packets", {ONE_SHOT, TWO_SHOT}},
    {"parts in packets", {PARTS_IN_PACKETS}},
    {"pipelined calls", {PIPELINED}},
    {"direct calls", {DIRECT}},
    {"calls on all paths", {ONE_SHOT, TWO_SHOT, PARTS_IN_PACKETS, PIPELINED, DIRECT}},
};

bool names_the_missing_rank(Path path) {
    World world(3);
    world.call(3 * WARP, path, 2);
    world.call(1, path, 2);
    return world.names_the_missing_rank();
}

int failures;

void report(const std::string& name, unsigned ranks, bool has_passed) {
    printf("test %s, %u ranks ... %s\n", name.c_str(), ranks, has_passed ? "ok" : "FAILED");
    fflush(stdout);
    failures += !has_passed;
}

template <typename Scenario>
void fails_without(Protection protection, const char* name, Scenario is_right) {
    set_variable(lacking, protection);
    report(name, 2, !is_right());
    set_variable(lacking, NONE);
}

int main(int count, char** arguments) {
    const int calls = count > 1 ? atoi(arguments[1]) : DEFAULT_CALLS;
    const bool is_intact = count == 3 && strcmp(arguments[2], "--intact") == 0;
    if (calls < 100 || count > 2 + is_intact) return fputs("usage: kernels [CALLS [--intact]], with at least 100 calls\n", stderr), 2;
    start_machine();
    printf("%d calls of 2 ranks, and a tenth of that of more, on %s\n", calls, MACHINE);

    for (const unsigned ranks : {2, 3, 4, 8}) {
        const unsigned share = ranks == 2 ? calls : calls / 10;
        for (const auto& mix : MIXES) {
            report(std::string("random ") + mix.name, ranks, World(ranks).random_calls(share, mix.paths));
#ifdef __CUDACC__
            report(std::string("random ") + mix.name + " through pinned memory", ranks, World(ranks, true).random_calls(share, mix.paths));
#endif
        }
        for (const bool in_packets : {false, true}) {
            const std::string name = std::string("random dispatches and combines") + (in_packets ? " in packets" : "");
            report(name, ranks, Layers(ranks, in_packets).random_steps(share));
#ifdef __CUDACC__
            report(name + " through pinned memory", ranks, Layers(ranks, in_packets, true).random_steps(share));
#endif
        }
    }
    report("the epoch wraps", 3, World(3).wrap());
    report("the flags pass 32 bits", 3, World(3).flags_pass_32_bits());
    const char* names[PATHS] = {"one-shot", "two-shot", "one-shot on parts", "the pipeline", "the direct kernel"};
    for (unsigned path = 0; path < PATHS; ++path)
        report(std::string(names[path]) + " names the missing rank, and an abort ends it", 3, names_the_missing_rank(Path(path)));
    for (const bool in_packets : {false, true}) {
        Layers layers(3, in_packets);
        layers.step(2, false);
        report(std::string("a dispatch") + (in_packets ? " in packets" : "") + " names the missing rank, and an abort ends it and its combine", 3,
               layers.names_the_missing_rank());
    }
    report("a layer's epoch wraps", 3, Layers(3, true).wrap());
    report("grouping touches no row for another rank's ids", 2, Layers(2).groups_nothing_of_foreign_ids());
    World world(3);
    report("local sums", 3,
           world.local_sum<F32>(nccl_rs_sum_f32) && world.local_sum<F16>(nccl_rs_sum_f16) && world.local_sum<Bf16>(nccl_rs_sum_bf16));
    if (is_intact) return failures != 0;

    const auto random = [&](std::vector<Path> paths) { return [=] { return World(2).random_calls(4 * calls, paths); }; };
    fails_without(HALVES, "without the second half, all-reduces in packets fail", random({ONE_SHOT, TWO_SHOT}));
    fails_without(HALVES, "without the second half, parts in packets fail", random({PARTS_IN_PACKETS}));
    fails_without(HALVES, "without the second half, pipelined calls fail", random({PIPELINED}));
    fails_without(SLOTS_FOR_THE_LAG, "with too few slots, pipelined calls fail", random({PIPELINED}));
    fails_without(FIRST_FLAG, "without the first flag, direct calls fail", random({DIRECT}));
    fails_without(LAST_FLAG, "without the last flag, direct calls fail", random({DIRECT}));
    fails_without(EXTRA_FLAG, "without the flag after a dropped dispatch, the next fails", [&] { return Layers(2).random_steps(4 * calls); });
    fails_without(COMBINES_WAIT, "if a combine of no tokens awaits nobody, the next dispatch fails",
                  [&] { return Layers(2).random_steps(4 * calls, false); });
    fails_without(OWN_COPY, "if a rank's own results stay where the rows come, the next dispatch spoils them",
                  [&] { return Layers(2).random_steps(4 * calls, false); });
    fails_without(HALVES, "without the second half, dispatches in packets fail", [&] { return Layers(2, true).random_steps(4 * calls); });
    fails_without(WIPES, "without the wipe, a wrap fails", [] { return World(2).wrap(); });
    fails_without(WIPES, "without the wipe, a layer's wrap fails", [] { return Layers(2, true).wrap(); });
#ifndef __CUDACC__
    cpu::releases = false;
    fails_without(NONE, "without a release, pipelined calls fail", random({PIPELINED}));
#endif
    return failures != 0;
}
