// What a C programmer would write by hand. It is given the functions of the very NCCL and driver
// that the Rust side uses, so it needs no header. Each loop returns 0 unless a call fails.
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { BYTE = 1, FLOAT32 = 7, BFLOAT16 = 9, SUM = 0, RELAXED_CAPTURE = 2, NOT_READY = 600, HISTORY = 2048, MARKERS = 256 };

// As in the pack kernel.
enum { TABLE_ROWS = 320, ALIGNMENT = 16, THREADS = 256, TILE = 16384 };

struct table {
    uint64_t address[TABLE_ROWS];
    uint32_t end[TABLE_ROWS];
};

// As in the norm kernel.
enum { NORM_THREADS = 512 };

struct rows {
    uint64_t x, residual, weight, rows;
    uint32_t row_len;
    float eps;
};

// A watchdog can name the stuck call only if each has an event of its own.
struct markers {
    void *events[MARKERS];
    size_t used;
};

struct rank {
    void *comm, *stream, *pack_kernel, *norm_kernel;
    // Null in the plain loop.
    struct markers *markers;
    int (*all_reduce)(uint64_t, uint64_t, size_t, int, int, void *, void *);
    int (*broadcast)(uint64_t, uint64_t, size_t, int, int, void *, void *);
    int (*group_start)(void);
    int (*group_end)(void);
    int (*all_gather)(uint64_t, uint64_t, size_t, int, void *, void *);
    int (*reduce_scatter)(uint64_t, uint64_t, size_t, int, int, void *, void *);
    int (*send)(uint64_t, size_t, int, int, void *, void *);
    int (*recv)(uint64_t, size_t, int, int, void *, void *);
    int (*begin_capture)(void *, int);
    int (*end_capture)(void *, void **);
    int (*instantiate)(void **, void *, unsigned long long);
    int (*destroy_graph)(void *);
    int (*launch_graph)(void *, void *);
    int (*launch_kernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                         void *, void **, void **);
    int (*record_event)(void *, void *);
    int (*query_event)(void *);
    int (*wait_event)(void *, void *, unsigned);
    int (*is_capturing)(void *, int *);
    int (*current_context)(void **);
    int (*copy_to_host)(void *, uint64_t, size_t, void *);
    int (*synchronize)(void *);
};

#define TRY(call) do { int status = (call); if (status != 0) return status; } while (0)

// What a checked call does around NCCL's: it looks at the context and for a capture, takes a lock,
// and notes itself in a history.
static _Thread_local atomic_flag locked = ATOMIC_FLAG_INIT;
static _Thread_local volatile struct { size_t sequence, count; } history[HISTORY];
static _Thread_local size_t calls;

static int enter(const struct rank *r, size_t count) {
    void *context;
    int capturing;
    TRY(r->current_context(&context) || r->is_capturing(r->stream, &capturing) || capturing);
    TRY(atomic_flag_test_and_set_explicit(&locked, memory_order_acquire));
    calls++;
    history[calls % HISTORY].sequence = calls;
    history[calls % HISTORY].count = count;
    return 0;
}

// They fire in order, so one query tells that all are free. If they are not, reusing them anyway
// spares C a wait that the crate does not make.
static int mark(const struct rank *r) {
    struct markers *m = r->markers;
    if (m->used == MARKERS) {
        int status = r->query_event(m->events[MARKERS - 1]);
        if (status != 0 && status != NOT_READY) return status;
        m->used = 0;
    }
    return r->record_event(m->events[m->used++], r->stream);
}

static int leave(const struct rank *r) {
    int status = r->markers ? mark(r) : 0;
    atomic_flag_clear_explicit(&locked, memory_order_release);
    return status;
}

// The plain loop does nothing but call NCCL.
#define REPEAT(count, call) \
    do { \
        if (r->markers) while (times--) TRY(enter(r, count) || (call) || leave(r)); \
        else while (times--) TRY(call); \
        return 0; \
    } while (0)

static int sum(const struct rank *r, uint64_t src, uint64_t dst, size_t count) {
    return r->all_reduce(src, dst, count, FLOAT32, SUM, r->comm, r->stream);
}

static int sum_each(const struct rank *r, const uint64_t *bufs, const size_t *counts, size_t n) {
    TRY(r->group_start());
    for (size_t i = 0; i < n; i++) TRY(sum(r, bufs[i], bufs[i], counts[i]));
    return r->group_end();
}

int c_all_reduce(const struct rank *r, uint64_t src, uint64_t dst, size_t count, size_t times) {
    REPEAT(count, sum(r, src, dst, count));
}

int c_broadcast(const struct rank *r, uint64_t buf, size_t count, size_t times) {
    REPEAT(count, r->broadcast(buf, buf, count, FLOAT32, 0, r->comm, r->stream));
}

int c_group(const struct rank *r, const uint64_t *bufs, const size_t *counts, size_t n, size_t times) {
    REPEAT(n, sum_each(r, bufs, counts, n));
}

// A checked call on a buffer with cudarc's two events.
int c_tracked(const struct rank *r, uint64_t buf, size_t count, void *read, void *written, size_t times) {
    while (times--) {
        TRY(enter(r, count) || r->wait_event(r->stream, read, 0) || r->wait_event(r->stream, written, 0));
        TRY(sum(r, buf, buf, count) || r->record_event(written, r->stream) || leave(r));
    }
    return 0;
}

static int copy(const struct rank *r, const uint64_t *bufs, const size_t *counts, size_t n,
                uint64_t *packed, unsigned unpacks) {
    for (size_t first = 0; first < n; first += TABLE_ROWS) {
        struct table table;
        unsigned rows = 0, next = 0, largest = 0;
        for (; rows < TABLE_ROWS && first + rows < n; rows++) {
            unsigned bytes = counts[first + rows] * sizeof(float);
            table.address[rows] = bufs[first + rows];
            table.end[rows] = next + bytes;
            next = (next + bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
            if (bytes > largest) largest = bytes;
        }
        void *parameters[] = {&table, packed, &unpacks};
        TRY(r->launch_kernel(r->pack_kernel, (largest + TILE - 1) / TILE, rows, 1, THREADS, 1, 1, 0,
                             r->stream, parameters, NULL));
        *packed += next;
    }
    return 0;
}

static int sum_packed(const struct rank *r, const uint64_t *bufs, const size_t *counts, size_t n, uint64_t scratch) {
    uint64_t end = scratch, again = scratch;
    TRY(copy(r, bufs, counts, n, &end, 0));
    TRY(sum(r, scratch, scratch, (end - scratch) / sizeof(float)));
    return copy(r, bufs, counts, n, &again, 1);
}

int c_packed(const struct rank *r, const uint64_t *bufs, const size_t *counts, size_t n,
             uint64_t scratch, size_t times) {
    REPEAT(n, sum_packed(r, bufs, counts, n, scratch));
}

int c_sum_rows(const struct rank *r, struct rows *rows, size_t times) {
    void *parameters[] = {rows};
    while (times--) {
        TRY(r->all_reduce(rows->x, rows->x, rows->rows * rows->row_len, BFLOAT16, SUM, r->comm, r->stream));
        TRY(r->launch_kernel(r->norm_kernel, rows->rows, 1, 1, NORM_THREADS, 1, 1, 0, r->stream, parameters, NULL));
    }
    return 0;
}

enum collective { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER };

// `count` is NCCL's.
int c_collective(const struct rank *r, enum collective which, uint64_t src, uint64_t dst, size_t count, size_t times) {
    while (times--) {
        if (which == ALL_REDUCE) TRY(r->all_reduce(src, dst, count, BFLOAT16, SUM, r->comm, r->stream));
        if (which == ALL_GATHER) TRY(r->all_gather(src, dst, count, BFLOAT16, r->comm, r->stream));
        if (which == REDUCE_SCATTER) TRY(r->reduce_scatter(src, dst, count, BFLOAT16, SUM, r->comm, r->stream));
    }
    return 0;
}

// A token has a row of bf16, and an id and a weight for each choice.
struct tokens {
    // This rank's rows, all ranks', the results for all, and those for this rank's. Then the same two for
    // the choices.
    uint64_t x, rows, y, out, choices, all_choices;
    size_t count, hidden, top_k;
};

// Every rank gathers all tokens.
int c_gather_tokens(const struct rank *r, const struct tokens *t, size_t times) {
    while (times--) {
        TRY(r->group_start());
        TRY(r->all_gather(t->x, t->rows, t->count * t->hidden, BFLOAT16, r->comm, r->stream));
        TRY(r->all_gather(t->choices, t->all_choices, t->count * t->top_k * 8, BYTE, r->comm, r->stream));
        TRY(r->group_end());
        TRY(r->reduce_scatter(t->y, t->out, t->count * t->hidden, BFLOAT16, SUM, r->comm, r->stream));
    }
    return 0;
}

// Each peer's part has room for `room` rows of `bytes`. With a step of 0, all share one.
static int exchange(const struct rank *r, int ranks, uint64_t src, size_t src_step, const int *sent, uint64_t dst,
                    const int *received, size_t room, size_t bytes) {
    for (int peer = 0; peer < ranks; peer++) {
        if (sent[peer]) TRY(r->send(src + peer * src_step, sent[peer] * bytes, BYTE, peer, r->comm, r->stream));
        if (received[peer]) TRY(r->recv(dst + peer * room * bytes, received[peer] * bytes, BYTE, peer, r->comm, r->stream));
    }
    return 0;
}

// `counts` has the tokens for each of up to 8 ranks, and room for those from each. It leaves out the
// kernels that would pack the rows and add up the results, which favours it.
int c_send_tokens(const struct rank *r, const struct tokens *t, uint64_t counts, int ranks, size_t times) {
    const int ones[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    const size_t row = t->hidden * 2;
    int sent[16], *received = sent + ranks;
    while (times--) {
        TRY(r->group_start() || exchange(r, ranks, counts, 4, ones, counts + 4 * ranks, ones, 1, 4) || r->group_end());
        // A copy to pageable memory must not wait for a rank that shares the GPU.
        TRY(r->synchronize(r->stream));
        TRY(r->copy_to_host(sent, counts, 8 * ranks, r->stream) || r->synchronize(r->stream));
        TRY(r->group_start() || exchange(r, ranks, t->x, 0, sent, t->rows, received, t->count, row));
        TRY(exchange(r, ranks, t->choices, 0, sent, t->all_choices, received, t->count, t->top_k * 8) || r->group_end());
        TRY(r->group_start() || exchange(r, ranks, t->y, t->count * row, received, t->rows, sent, t->count, row) || r->group_end());
    }
    return 0;
}

int c_begin_capture(const struct rank *r) { return r->begin_capture(r->stream, RELAXED_CAPTURE); }

int c_end_capture(const struct rank *r, void **executable) {
    void *graph;
    TRY(r->end_capture(r->stream, &graph));
    TRY(r->instantiate(executable, graph, 0));
    return r->destroy_graph(graph);
}

int c_replay(const struct rank *r, void *executable, size_t times) {
    while (times--) TRY(r->launch_graph(executable, r->stream));
    return 0;
}
