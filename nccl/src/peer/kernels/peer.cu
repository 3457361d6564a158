// An all-reduce among 2 to 8 ranks that map each other's inboxes. `scripts/compile-kernels` makes
// peer.ptx of this. Only `await_last_kernel` may need more than sm_80.
//
// One-shot: each rank sends all of its input to every other, and each adds it all up.
// Two-shot: each rank sends a vector only to its owner, which adds it up and sends the sum to all.
// Both add in rank order.
//
// A *packet* is 4 bytes of data and the call's number, its *epoch*, in one aligned 8-byte store at
// system scope. A receiver polls its own inbox until a packet shows the epoch. So no value is
// reserved, no two stores need to arrive in order, and no rank reads or waits on another's memory.
//
// An inbox has two halves, which calls take in turn. In each half, each sender has
// slots that only it writes, so the writes to a slot are in the order of one rank's calls.
//
// Why a slot is never reused early. The host runs a communicator's calls one after another on each
// rank. Say that A is about to write, in call e + 2, a slot of B's that call e used:
// 1. A has finished call e + 1, so it holds the first vector's sum.
// 2. B's input is part of that sum, whether A added it or its owner did. So B has begun e + 1.
// 3. So B has finished e, and read all that it ever will of that half.
// A call is never empty, so step 1 always holds. With one half, step 2 would only show that B has
// begun the call that it may still be reading.
//
// Why an old packet is never taken for a new one. Epochs are compared for equality, and come round
// after 2^32 calls. Twice in that time, a sender fills its slots of each half with an epoch of the
// other half, which nobody awaits there. It does so at the end of a call, to the half that is not in
// use: by steps 1 to 3, all have finished with that.

#include "arithmetic.cuh"

// Tests define these, to hold threads up and to show that the two protections are needed.
#ifndef NCCL_RS_STALL
#define NCCL_RS_STALL()
#endif
#ifndef NCCL_RS_HALVES
#define NCCL_RS_HALVES 2
#endif
#ifndef NCCL_RS_WIPES
#define NCCL_RS_WIPES true
#endif

constexpr unsigned MOST_RANKS = 8;
constexpr unsigned MOST_BLOCKS = 32;

// The abort flag is in host memory, which is slow to read.
constexpr unsigned POLLS_PER_ABORT_CHECK = 1024;

// Only its own rank uses it.
struct Counters {
    // The last call's, once for each block, so that none has to wait for another to read it.
    unsigned epoch[MOST_BLOCKS];
    // A kernel was aborted. Later ones must not send its garbage on.
    unsigned is_aborted;
};

// Pinned host memory.
struct HostWords {
    // Only the host writes it.
    volatile unsigned long long abort;
    // A bit for each rank that the kernel has long been waiting for.
    volatile unsigned long long missing;
};

struct Call {
    Rows out;
    const char* input;
    // Those of all ranks, in rank order.
    char* inboxes;
    Counters* counters;
    HostWords* host;
    unsigned inbox_bytes;
    // For each sender in each half, in whole warps. A slot holds one vector, as two pairs of packets.
    unsigned slots;
    unsigned rank;
    unsigned ranks;
    unsigned divisor;
    unsigned is_two_shot;
};

struct Packets {
    unsigned long long at[4];

    __device__ static Packets of(Vector vector, unsigned epoch) {
        const unsigned long long mark = (unsigned long long)epoch << 32;
        return {{mark | vector.word[0], mark | vector.word[1], mark | vector.word[2], mark | vector.word[3]}};
    }

    __device__ bool show(unsigned epoch) const {
        const auto difference = [&](unsigned i) { return unsigned(at[i] >> 32) ^ epoch; };
        return (difference(0) | difference(1) | difference(2) | difference(3)) == 0;
    }

    __device__ Vector data() const { return {{unsigned(at[0]), unsigned(at[1]), unsigned(at[2]), unsigned(at[3])}}; }
};

// One thread's sends and receives in one call.
class Link {
    const Call& call;
    const unsigned epoch;
    bool is_aborted;

    // A half holds a warp's worth of slots from each sender in turn: their first pairs and then
    // their second. So a warp's stores adjoin, and one address serves for all senders.
    static constexpr unsigned PAIRS = WARP * 16;

    __device__ char* address(unsigned to, unsigned half, unsigned from, unsigned slot) const {
        const unsigned warp = (half % NCCL_RS_HALVES * call.slots + slot) / WARP;
        return call.inboxes + (to * call.inbox_bytes + warp * call.ranks * 2 * PAIRS + slot % WARP * 16) + from * 2 * PAIRS;
    }

    __device__ void store(unsigned to, unsigned half, unsigned slot, Vector vector) const {
        const Packets packets = Packets::of(vector, epoch);
        char* first = address(to, half, call.rank, slot);
        store_to_system(first, packets.at[0], packets.at[1]);
        store_to_system(first + PAIRS, packets.at[2], packets.at[3]);
    }

    __device__ static void load(const char* first, Packets& packets) {
        load_from_system(first, packets.at[0], packets.at[1]);
        load_from_system(first + PAIRS, packets.at[2], packets.at[3]);
    }

    // `poll` returns a bit for each rank whose packets have yet to come.
    template <typename Poll>
    __device__ void wait(Poll poll) {
        NCCL_RS_STALL();
        // This thread's first wait is for all ranks, so it can tell which never began the call.
        const bool reports = blockIdx.x == 0 && threadIdx.x == 0;
        bool has_reported = false;
        for (unsigned polls = 1, missing; (missing = poll()) != 0 && !is_aborted; ++polls) {
            if (polls % POLLS_PER_ABORT_CHECK != 0) continue;
            if (reports) call.host->missing = missing;
            has_reported = reports;
            if (call.host->abort) call.counters->is_aborted = is_aborted = true;
        }
        if (has_reported && !is_aborted) call.host->missing = 0;
    }

    template <typename T, unsigned MOST>
    __device__ Floats<T> receive_terms(unsigned slot, Vector own) {
        const char* first = address(call.rank, epoch, 0, slot);
        // Those that are never loaded hold this rank's term, and count as having come.
        Packets packets[MOST];
#pragma unroll
        for (Packets& of_rank : packets) of_rank = Packets::of(own, epoch);
        const unsigned others = ((1u << call.ranks) - 1) & ~(1u << call.rank);
        wait([&] {
            // All loads come first, so that their latencies overlap.
#pragma unroll
            for (unsigned from = 0; from < MOST; ++from)
                if (others >> from & 1) load(first + from * 2 * PAIRS, packets[from]);
            unsigned missing = 0;
#pragma unroll
            for (unsigned from = 0; from < MOST; ++from) missing |= unsigned(!packets[from].show(epoch)) << from;
            return missing;
        });
        Floats<T> total(packets[0].data());
#pragma unroll
        for (unsigned from = 1; from < MOST; ++from)
            if (from < call.ranks) total.add(packets[from].data());
        return total;
    }

public:
    __device__ explicit Link(const Call& call)
        : call(call), epoch(call.counters->epoch[blockIdx.x] + 1), is_aborted(call.counters->is_aborted) {}

    __device__ void send(unsigned to, unsigned slot, Vector vector) const {
        NCCL_RS_STALL();
        if (!is_aborted) store(to, epoch, slot, vector);
    }

    // Each rank starts at another peer, so that they do not all write to one at once.
    __device__ void send_to_others(unsigned slot, Vector vector) const {
#pragma unroll 1
        for (unsigned step = 1, to = call.rank; step < call.ranks; ++step) {
            to = to + 1 == call.ranks ? 0 : to + 1;
            send(to, slot, vector);
        }
    }

    // What a slot holds now, which may not be this call's yet.
    __device__ Packets peek(unsigned from, unsigned slot) const {
        Packets packets;
        load(address(call.rank, epoch, from, slot), packets);
        return packets;
    }

    __device__ bool has_come(const Packets& packets) const { return packets.show(epoch); }

    __device__ Vector receive(unsigned from, unsigned slot) {
        Packets packets;
        wait([&] {
            packets = peek(from, slot);
            return has_come(packets) ? 0 : 1u << from;
        });
        return packets.data();
    }

    // The sum of `own` and what each other rank sends to `slot`. The instructions for ranks that
    // are not there would be much of a small call's time.
    template <typename T>
    __device__ Vector receive_sum(unsigned slot, Vector own) {
        Floats<T> total = call.ranks == 2 ? receive_terms<T, 2>(slot, own) : receive_terms<T, MOST_RANKS>(slot, own);
        return total.rounded(call.divisor);
    }

    // All threads of the block come here.
    __device__ void finish() const {
        __syncthreads();
        // It also advances the copies of the blocks that this call does not have.
        const unsigned copy = blockIdx.x + threadIdx.x * gridDim.x;
        if (copy < MOST_BLOCKS) call.counters->epoch[copy] = epoch;

        if (!NCCL_RS_WIPES || (epoch & 0x7fffffff) < 0x7ffffffe || blockIdx.x != 0) return;
#pragma unroll 1
        for (unsigned to = 0; to < call.ranks; ++to)
#pragma unroll 1
            for (unsigned slot = threadIdx.x; slot < call.slots; slot += blockDim.x) store(to, epoch + 1, slot, {});
        __threadfence_system();
    }
};

// Writes the sums, or their norm. `terms` reads what `sum_of` needs for each. The thread that sends
// a vector also writes its result, so in place it has read it by then.
template <typename T, typename Terms, typename SumOf>
__device__ void write_sums(const Rows& out, Terms& terms, SumOf sum_of) {
    const auto next_sum = [&] {
        const unsigned i = terms.cursor.index();
        return sum_of(i, terms.take());
    };
    if (out.weight) return add_rms_norm<T>(out, next_sum);
#pragma unroll 1
    while (!terms.cursor.is_done()) {
        const Place<T> place = terms.cursor.place();
        place.store(out.x, next_sum());
    }
}

template <typename T, typename Inputs>
__device__ void one_shot(const Call& call, Link& link, Inputs inputs) {
#pragma unroll 1
    for (Inputs unsent = inputs; !unsent.cursor.is_done();) {
        const unsigned i = unsent.cursor.index();
        link.send_to_others(i, unsent.take());
    }
    write_sums<T>(call.out, inputs, [&](unsigned i, Vector own) { return link.receive_sum<T>(i, own); });
}

// The ranks own a warp's worth of vectors each, in turn. A sender's first slots hold what it has for
// this rank to add, and the next its own sums.
template <typename T, typename Inputs>
__device__ void two_shot(const Call& call, Link& link, Inputs inputs) {
    const Rows& out = call.out;
    const unsigned columns = out.row_vectors<T>(), vectors = unsigned(out.rows) * columns;
    const unsigned turn = WARP * call.ranks, owned = (vectors + turn - 1) / turn * WARP;
    const auto owner_of = [&](unsigned i) { return i % turn / WARP; };
    const auto slot_of = [&](unsigned i) { return i / turn * WARP + i % WARP; };

#pragma unroll 1
    while (!inputs.cursor.is_done()) {
        const unsigned i = inputs.cursor.index();
        const Vector term = inputs.take();
        if (owner_of(i) != call.rank) link.send(owner_of(i), slot_of(i), term);
    }
    // The blocks take turns by the warp, so that they share the work of a small call too.
    const unsigned first_slot = (threadIdx.x / WARP * gridDim.x + blockIdx.x) * WARP + threadIdx.x % WARP;
#pragma unroll 1
    for (unsigned slot = first_slot; slot < owned; slot += gridDim.x * blockDim.x) {
        const unsigned i = slot / WARP * turn + call.rank * WARP + slot % WARP;
        if (i >= vectors) break;
        const Vector sum = link.receive_sum<T>(slot, out.place<T>(i / columns, i % columns).load(call.input));
        link.send_to_others(owned + slot, sum);
        // Another block may be the one to write it out, and must not before the input was read.
        link.send(call.rank, owned + slot, sum);
    }
    const auto peek = [&](const Cursor<T>& at) { return link.peek(owner_of(at.index()), owned + slot_of(at.index())); };
    Reader<T, Packets, decltype(peek)> sums(out, peek);
    write_sums<T>(out, sums, [&](unsigned i, Packets early) {
        return link.has_come(early) ? early.data() : link.receive(owner_of(i), owned + slot_of(i));
    });
}

template <typename T>
__device__ void all_reduce(const Call& call) {
    await_last_kernel();
    // Before the link, so that the first vector and the epoch are on their way together.
    const auto inputs = read_vectors<T>(call.out, call.input);
    Link link(call);
    call.is_two_shot ? two_shot<T>(call, link, inputs) : one_shot<T>(call, link, inputs);
    link.finish();
}

// A grid has at most MOST_BLOCKS blocks of whole warps, all of which must fit on the GPU at once.
#define PEER_KERNEL(T, name) \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) nccl_rs_all_reduce_##name(const Call call) { all_reduce<T>(call); }

PEER_KERNEL(F32, f32)
PEER_KERNEL(F16, f16)
PEER_KERNEL(Bf16, bf16)

// Holds a stream up while the host fills it, so that the calls behind can be timed without the host.
extern "C" __global__ void nccl_rs_delay(unsigned long long duration) {
    await_last_kernel();
    for (const unsigned long long start = nanoseconds(); nanoseconds() - start < duration;) {}
}
