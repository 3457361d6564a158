// Sending small buffers as packets, which needs no fence but doubles the bytes.
//
// A *packet* is 4 bytes of data and the call's number, its *epoch*, in one aligned 8-byte store at
// system scope. A receiver polls its own inbox until a packet shows the epoch. So no value is
// reserved, and no two stores need to arrive in order. Nothing but packets is ever written to their
// part of an inbox, so data cannot be taken for an epoch.
//
// That part has two halves, which calls take in turn. In each half, each sender has
// slots that only it writes, so the writes to a slot are in the order of one rank's calls.
//
// Why a slot is never reused early. The host runs a communicator's calls one after another on each
// rank. Say that A is about to write, in call e + 2, a slot of B's that call e used:
// 1. A has finished call e + 1, so it holds the first vector of its result.
// 2. That took a packet from B, either to A or to the rank that added it up. So B has begun e + 1.
// 3. So B has finished e, and read all that it ever will of that half.
// A call is never empty, so step 1 always holds. With one half, step 2 would only show that B has
// begun the call that it may still be reading.
//
// Why an old packet is never taken for a new one. Epochs are compared for equality, and come round
// after 2^32 calls. Twice in that time, a sender fills its slots of each half with an epoch of the
// other half, which nobody awaits there. It does so at the end of a call, to the half that is not in
// use: by steps 1 to 3, all have finished with that.
#pragma once

#include "peers.cuh"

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
    const Peers& peers;
    const unsigned epoch;
    bool is_aborted;

    // A half holds a warp's worth of slots from each sender in turn: their first pairs and then
    // their second. So a warp's stores adjoin, and one address serves for all senders.
    static constexpr unsigned PAIRS = WARP * 16;

    __device__ char* address(unsigned to, unsigned half, unsigned from, unsigned slot) const {
        const unsigned warp = (half % (NCCL_RS_HAS(HALVES) ? 2 : 1) * peers.slots + slot) / WARP;
        return peers.inboxes + size_t(to) * peers.inbox_bytes + (warp * peers.ranks * 2 * PAIRS + slot % WARP * 16) + from * 2 * PAIRS;
    }

    __device__ void store(unsigned to, unsigned half, unsigned slot, Vector vector) const {
        const Packets packets = Packets::of(vector, epoch);
        char* first = address(to, half, peers.rank, slot);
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
        // This thread's first wait is for all ranks, so it can tell which never began the call.
        const bool reports = blockIdx.x == 0 && threadIdx.x == 0;
        peers.wait(is_aborted, reports, poll, [](bool has_seen) { return has_seen; });
    }

    template <typename T, unsigned MOST>
    __device__ Floats<T> receive_terms(unsigned slot, Vector own) {
        Packets packets[MOST];
        receive_from_all(slot, own, packets);
        Floats<T> total(packets[0].data());
#pragma unroll
        for (unsigned from = 1; from < MOST; ++from)
            if (from < peers.ranks) total.add(packets[from].data());
        return total;
    }

public:
    __device__ explicit Link(const Peers& peers)
        : peers(peers), epoch(peers.counters->epoch[blockIdx.x] + 1), is_aborted(peers.counters->is_aborted) {}

    __device__ void send(unsigned to, unsigned slot, Vector vector) const {
        NCCL_RS_STALL();
        if (!is_aborted) store(to, epoch, slot, vector);
    }

    __device__ void send_to_others(unsigned slot, Vector vector) const {
#pragma unroll 1
        for (unsigned i = 0; i + 1 < peers.ranks; ++i) send(peers.other(i), slot, vector);
    }

    // What a slot holds now, which may not be this call's yet.
    __device__ Packets peek(unsigned from, unsigned slot) const {
        Packets packets;
        load(address(peers.rank, epoch, from, slot), packets);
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

    // What each other rank sends to `slot`. The rest of `packets` hold `own`.
    template <unsigned MOST>
    __device__ void receive_from_all(unsigned slot, Vector own, Packets (&packets)[MOST]) {
        const char* first = address(peers.rank, epoch, 0, slot);
        // Those that are never loaded count as having come.
#pragma unroll
        for (Packets& of_rank : packets) of_rank = Packets::of(own, epoch);
        const unsigned others = peers.others();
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
    }

    // The sum of `own` and what each other rank sends to `slot`. The instructions for ranks that
    // are not there would be much of a small call's time.
    template <typename T>
    __device__ Vector receive_sum(unsigned slot, Vector own, unsigned divisor) {
        Floats<T> total = peers.ranks == 2 ? receive_terms<T, 2>(slot, own) : receive_terms<T, MOST_RANKS>(slot, own);
        return total.rounded(divisor);
    }

    // The same for a type that is chosen at run time, and of only the terms with a bit in `present`, or 0.0.
    template <unsigned MOST>
    __device__ Vector receive_sum(unsigned slot, Vector own, Type type, unsigned present, unsigned divisor) {
        Packets packets[MOST];
        receive_from_all(slot, own, packets);
        Vector terms[1][MOST];
#pragma unroll
        for (unsigned from = 0; from < MOST; ++from) terms[0][from] = present >> from & 1 ? packets[from].data() : no_term(type);
        add_up(type, terms, divisor);
        return present != 0 ? terms[0][0] : Vector{};
    }

    // All threads of the block come here.
    __device__ void finish() const {
        __syncthreads();
        // It also advances the copies of the blocks that this call does not have.
        const unsigned copy = blockIdx.x + threadIdx.x * gridDim.x;
        if (copy < MOST_BLOCKS) peers.counters->epoch[copy] = epoch;

        if (!NCCL_RS_HAS(WIPES) || (epoch & 0x7fffffff) < 0x7ffffffe || blockIdx.x != 0) return;
#pragma unroll 1
        for (unsigned to = 0; to < peers.ranks; ++to)
#pragma unroll 1
            for (unsigned slot = threadIdx.x; slot < peers.slots; slot += blockDim.x) store(to, epoch + 1, slot, {});
        __threadfence_system();
    }
};
