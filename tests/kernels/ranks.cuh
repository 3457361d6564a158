// The ranks' inboxes and what goes with them, and how a scenario ends.
#pragma once

class Ranks {
    std::vector<std::shared_ptr<char>> memory;
    char* inboxes;

protected:
    const unsigned ranks, inbox_bytes;
    std::minstd_rand random;
    // Pinned, and one for each rank.
    unsigned* errors;

    template <typename T>
    T* take(size_t count, bool is_pinned = false) {
        memory.push_back(allocate(count * sizeof(T), is_pinned));
        return (T*)memory.back().get();
    }

    static unsigned packet_bytes(unsigned ranks, unsigned slots = SLOTS) { return 2 * ranks * slots * 2 * sizeof(Vector); }

    // The counters come after so many bytes.
    Ranks(unsigned ranks, unsigned bytes, bool is_pinned)
        : ranks(ranks), inbox_bytes((bytes + 127) / 128 * 128 + sizeof(Counters)), random(ranks) {
        inboxes = take<char>(ranks * inbox_bytes + 128, is_pinned);
        inboxes += -size_t(inboxes) % 128;
        host = take<HostWords>(ranks, true);
        errors = take<unsigned>(ranks, true);
        for (unsigned rank = 0; rank < ranks; ++rank) name_inbox(rank, inbox(rank), inbox_bytes);
    }

    char* inbox(unsigned rank) const { return inboxes + rank * inbox_bytes; }
    Counters* counters(unsigned rank) const { return (Counters*)inbox(rank + 1) - 1; }
    Peers peers(unsigned rank, unsigned slots = SLOTS) const { return {inboxes, counters(rank), host + rank, inbox_bytes, slots, rank, ranks}; }

    // Makes so many calls, unless one goes wrong.
    template <typename Call>
    bool repeat(unsigned calls, Call call) {
        for (unsigned done = 1; done <= calls; ++done) {
            call();
            // A full queue would block this thread for good if the kernels are stuck.
            if (done % 20 == 0 && !is_right()) return false;
        }
        return is_right();
    }

public:
    HostWords* host;

    void abort() {
        for (unsigned rank = 0; rank < ranks; ++rank) host[rank].abort = 1;
        while (!finish()) {}
    }

    bool is_right() {
        const bool has_finished = finish();
        if (!has_finished) abort();
        return has_finished && std::count(errors, errors + ranks, 0u) == int(ranks);
    }

    // The first two of three ranks have made calls.
    bool names_the_missing_rank() {
        const bool is_named = !finish(1) && host[0].missing == 4 && host[1].missing == 4;
        abort();
        return is_named;
    }
};
