// A GPU on one CPU thread. Each of a kernel's threads is a coroutine, and a seeded scheduler picks
// the next. Stores to other ranks arrive late and in any order, 8 bytes at a time.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <csetjmp>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <unordered_map>
#include <vector>

#define __device__
#define __global__
#define __host__
#define __noinline__
#define __launch_bounds__(...)
#define NCCL_RS_PRIMITIVES

constexpr const char* MACHINE = "a CPU's model of a GPU";
constexpr unsigned DEFAULT_CALLS = 400, CALLS_PER_DEFINITION = 1;
constexpr unsigned SLOTS = 320, BLOCKS = 3, MOST_THREADS = 128, HELPER_BLOCKS = 1, HELPER_THREADS = 1;

struct Index {
    unsigned x;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

namespace cpu {

using Word = unsigned long long;
struct Thread;

struct Block {
    // One list for each warp, and the last for the block.
    std::vector<Thread*> waiting[17];
    unsigned shuffled[512];
    float floats[32];
    // How many barriers all of its threads have passed, and whether any came to the last two with a vote.
    size_t barriers = 0;
    bool votes[2] = {};
};

struct Thread {
    static constexpr size_t STACK_BYTES = 32 << 10;
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    jmp_buf registers;
    unsigned index, block;
    bool has_started = false;
};

struct Kernel {
    unsigned blocks, threads;
    std::function<void()> body;
};

struct Store {
    Word value;
    unsigned block;
    size_t barriers;
};

// One stream, and the stores that it has under way.
struct Rank {
    std::deque<Kernel> queue;
    std::deque<Thread> threads;
    Block blocks[BLOCKS];
    std::vector<Thread*> ready;
    unsigned running = 0;
    std::unordered_map<Word*, Store> stores;
    std::vector<Word*> store_addresses;
    const char *inbox, *inbox_end;
};

inline Rank ranks[8], *rank;
inline Thread* thread;
inline jmp_buf scheduler;
inline std::minstd_rand random;
inline size_t idle_steps;
inline const char *inboxes, *inboxes_end;
// Without it a flag is a store like any other.
inline bool releases = true;

inline void suspend() {
    if (!_setjmp(thread->registers)) _longjmp(scheduler, 1);
}

inline void yield() {
    rank->ready.push_back(thread);
    suspend();
}

inline void barrier(unsigned list, unsigned threads) {
    auto& waiting = rank->blocks[thread->block].waiting[list];
    waiting.push_back(thread);
    if (waiting.size() == threads) {
        rank->ready.insert(rank->ready.end(), waiting.begin(), waiting.end());
        waiting.clear();
        Block& block = rank->blocks[thread->block];
        if (list == 16) block.votes[++block.barriers % 2] = false;
    }
    suspend();
}

template <typename T>
T take_any(std::vector<T>& items) {
    std::swap(items[random() % items.size()], items.back());
    const T item = items.back();
    items.pop_back();
    return item;
}

inline void deliver(Word* address) {
    if (auto store = rank->stores.extract(address)) *address = store.mapped().value;
}

inline void store_late(Word* address, Word value) {
    // Only a rank's stores to one address keep their order.
    deliver(address);
    rank->stores[address] = {value, thread->block, rank->blocks[thread->block].barriers};
    rank->store_addresses.push_back(address);
    idle_steps = 0;
}

inline void require_own(const void* address) {
    if (address >= rank->inbox && address < rank->inbox_end) return;
    fputs("a rank polled memory outside its inbox\n", stderr);
    exit(1);
}

// Gives `use` the `value` of each of the warp's threads.
template <typename Use>
auto in_warp(unsigned value, Use use) {
    unsigned* all = rank->blocks[blockIdx.x].shuffled + threadIdx.x / 32 * 32;
    all[threadIdx.x % 32] = value;
    barrier(threadIdx.x / 32, 32);
    const auto result = use(all);
    barrier(threadIdx.x / 32, 32);
    return result;
}

// A coroutine is made once, and then serves one kernel after another.
inline void serve() {
    for (;; suspend()) {
        rank->queue.front().body();
        if (--rank->running == 0) rank->queue.pop_front();
        idle_steps = 0;
    }
}

inline void start_kernel() {
    const Kernel& kernel = rank->queue.front();
    rank->running = kernel.blocks * kernel.threads;
    while (rank->threads.size() < rank->running) rank->threads.emplace_back();
    for (unsigned i = 0; i < rank->running; ++i) {
        Thread& next = rank->threads[i];
        next.index = i % kernel.threads, next.block = i / kernel.threads;
        rank->ready.push_back(&next);
    }
}

// Runs one of `rank`'s threads until it suspends.
inline void step() {
    thread = take_any(rank->ready);
    threadIdx.x = thread->index, blockIdx.x = thread->block;
    blockDim.x = rank->queue.front().threads, gridDim.x = rank->queue.front().blocks;
    if (_setjmp(scheduler)) return;
    if (thread->has_started) _longjmp(thread->registers, 1);
    thread->has_started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {thread->stack.get(), 0, Thread::STACK_BYTES};
    makecontext(&context, serve, 0);
    setcontext(&context);
}

}  // namespace cpu

// What the kernels use of CUDA and of primitives.cuh.

using std::min;

template <typename To, typename From>
To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline float widen_f16(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned narrow_f16(float value) { return same_bits<unsigned short>(_Float16(value)); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float a) { return 1 / a; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }
inline unsigned long long nanoseconds() { return cpu::idle_steps++; }
inline float* block_floats() { return cpu::rank->blocks[blockIdx.x].floats; }
inline void __syncthreads() { cpu::barrier(16, blockDim.x); }
inline void __threadfence_system() {}

inline bool __syncthreads_or(bool vote) {
    cpu::Block& block = cpu::rank->blocks[blockIdx.x];
    const size_t turn = block.barriers % 2;
    block.votes[turn] |= vote;
    __syncthreads();
    return block.votes[turn];
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, unsigned distance) {
    return cpu::in_warp(same_bits<unsigned>(value), [&](unsigned* all) { return same_bits<T>(all[threadIdx.x % 32 ^ distance]); });
}

template <typename T>
T __shfl_sync(unsigned, T value, unsigned lane) {
    return cpu::in_warp(same_bits<unsigned>(value), [&](unsigned* all) { return same_bits<T>(all[lane]); });
}

inline unsigned __reduce_or_sync(unsigned, unsigned bits) {
    return cpu::in_warp(bits, [](unsigned* all) { return std::accumulate(all, all + 32, 0u, std::bit_or<>()); });
}

inline unsigned __ballot_sync(unsigned, bool vote) { return __reduce_or_sync(~0u, unsigned(vote) << threadIdx.x % 32); }

inline void await_last_kernel() {}

struct alignas(16) Words {
    unsigned at[4];
};

inline void load_16_bytes_if(bool is_wanted, const char* from, unsigned (&words)[4]) {
    if (is_wanted) memcpy(words, ((const Words*)from)->at, sizeof words);
}

inline void store_to_system(char* to, cpu::Word first, cpu::Word second) {
    cpu::store_late((cpu::Word*)to, first);
    cpu::store_late((cpu::Word*)to + 1, second);
}

inline void store_16_bytes_if(bool is_wanted, char* to, const unsigned (&words)[4]) {
    if (!is_wanted) return;
    const auto pair = [&](unsigned i) { return cpu::Word(words[i + 1]) << 32 | words[i]; };
    const bool is_own = to >= cpu::rank->inbox && to < cpu::rank->inbox_end;
    if (to >= cpu::inboxes && to < cpu::inboxes_end && !is_own) return store_to_system((char*)((Words*)to)->at, pair(0), pair(2));
    *(Words*)to = {{words[0], words[1], words[2], words[3]}};
}

inline void stream_16_bytes_if(bool is_wanted, char* to, const unsigned (&words)[4]) { store_16_bytes_if(is_wanted, to, words); }

inline void load_from_system(const char* from, cpu::Word& first, cpu::Word& second) {
    cpu::require_own(from);
    first = ((const cpu::Word*)from)[0];
    cpu::yield();
    second = ((const cpu::Word*)from)[1];
}

// It covers only the stores that this block made before its last barrier.
inline void store_release(cpu::Word* to, cpu::Word value) {
    for (cpu::Word* address : cpu::rank->store_addresses) {
        const auto store = cpu::rank->stores.find(address);
        if (store == cpu::rank->stores.end() || store->second.block != blockIdx.x) continue;
        if (cpu::releases && store->second.barriers < cpu::rank->blocks[blockIdx.x].barriers) cpu::deliver(address);
    }
    cpu::store_late(to, value);
}

inline cpu::Word load_acquire(const cpu::Word* from) {
    cpu::require_own(from);
    return *from;
}

inline void stall() { cpu::yield(); }

// What the scenarios use.

#define DEVICE_VARIABLE inline

template <typename T>
void set_variable(T& variable, T value) {
    variable = value;
}

inline void start_machine() {}

inline std::shared_ptr<char> allocate(size_t bytes, bool /* is_pinned */) { return {(char*)calloc(bytes, 1), free}; }

inline void name_inbox(unsigned rank, const char* inbox, size_t bytes) {
    cpu::ranks[rank].inbox = inbox, cpu::ranks[rank].inbox_end = inbox + bytes;
    cpu::inboxes = cpu::ranks[0].inbox, cpu::inboxes_end = inbox + bytes;
}

template <typename Function, typename... Arguments>
void launch(unsigned rank, Function kernel, unsigned blocks, unsigned threads, Arguments... arguments) {
    cpu::ranks[rank].queue.push_back({blocks, threads, [=] { kernel(arguments...); }});
}

// Runs until all streams are empty, or returns false once the kernels only poll.
inline bool finish(int /* seconds */ = 0) {
    using namespace cpu;
    const auto is_done = [](const Rank& rank) { return rank.queue.empty() && rank.store_addresses.empty(); };
    for (idle_steps = 0; !std::all_of(ranks, std::end(ranks), is_done);) {
        if (idle_steps > 4'000'000) return false;
        rank = &ranks[cpu::random() % 8];
        // Long turns let one rank get far ahead, and slow ones let its stores pile up.
        const unsigned eagerness = cpu::random() % 2 ? 48 : 1;
        for (unsigned steps = 1u << cpu::random() % 11; steps > 0 && !is_done(*rank); --steps, ++idle_steps) {
            if (!rank->store_addresses.empty() && (rank->queue.empty() || cpu::random() % 64 < eagerness)) {
                deliver(take_any(rank->store_addresses));
            } else if (!rank->queue.empty()) {
                if (rank->running == 0) start_kernel();
                step();
            }
        }
    }
    return true;
}
