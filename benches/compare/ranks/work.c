/* The work that a C rank can be asked for: its names, its buffers, and its correct results.
 * `rank.c` includes this file. */

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* The most ranks in a job, and the most messages in a window. */
enum { MAX_RANKS = 1024, MAX_WINDOW = 64 };

enum work {
    ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL,
    /* An all-reduce in which each float's four bytes are two bf16 values. */
    ALL_REDUCE_BF16,
    /* An uneven all-to-all whose counts are new in every call. */
    CHANGING,
    /* One integer, summed at a root. */
    INTEGER,
    /* Rank 0 sends a message, and rank 1 sends it back. */
    PING_PONG,
    /* Rank 0 sends many messages at once, and rank 1 sends the first element back. */
    WINDOW,
    /* Only the MPI libraries are asked for the rest. */
    BARRIER, GATHER, SCATTER, SCAN, EXSCAN,
    GATHER_V, SCATTER_V, ALL_GATHER_V, REDUCE_SCATTER_V, ALL_TO_ALL_V,
    /* An all-reduce on a communicator that is made for it, and then freed. */
    COMMUNICATOR,
    UNKNOWN
};

static const char *const NAMES[UNKNOWN] = {
    "all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "alltoall",
    "all_reduce_bf16", "alltoallv_changing",
    "integer", "ping_pong", "window",
    "barrier", "gather", "scatter", "scan", "exscan",
    "gatherv", "scatterv", "all_gatherv", "reduce_scatterv", "alltoallv",
    "communicator",
};

/* The length and the start of each rank's block, in a buffer that has a block for each. */
struct blocks {
    int counts[MAX_RANKS], offsets[MAX_RANKS];
};

struct bench {
    int rank, ranks;
    enum work work;
    /* The elements in a block or message, in the input and in the output. */
    size_t count, inputs, outputs;
    float *input, *output;
    /* The messages in a window. */
    int window;
    /* The length and the start of each rank's block, in a buffer that has a block for each. */
    int counts[MAX_RANKS], offsets[MAX_RANKS];
    /* The number of the latest call with changing counts, and its blocks. */
    uint32_t shape;
    struct blocks sent, received;
};

/* A whole number under 1024, so that sums are exact. */
static float value(size_t rank, size_t index, size_t call) {
    uint32_t position = (uint32_t)index + (uint32_t)(rank * 7919 + call);
    return (float)(int32_t)(position * 2654435761u >> 22);
}

/* Two whole numbers under 256 as two bf16 values, in the bytes of one float. */
static float bf16_pair(int low, int high) {
    const union { float number; uint32_t bits; } a = {(float)low}, b = {(float)high};
    const union { uint32_t bits; float number; } pair = {a.bits >> 16 | b.bits};
    return pair.number;
}

/* The sum of one pair over the ranks from `first` to `end`. It is exact for up to 32 ranks. */
static float bf16_sum(int first, int end, size_t index, size_t call) {
    int low = 0, high = 0;
    for (int rank = first; rank < end; rank++) {
        low += (int)value(rank, index, call) % 8;
        high += (int)value(rank, index, call) / 128;
    }
    return bf16_pair(low, high);
}

/* What `from` sends `to` in the latest call with changing counts: from half of `count` to all. */
static int changing_count(const struct bench *b, uint32_t from, uint32_t to) {
    uint32_t mixed = (b->shape * 7919 + from * 1031 + to) * 2654435761u;
    mixed = (mixed ^ mixed >> 15) * 2654435761u;
    return (int)(b->count - ((uint64_t)mixed * (b->count / 2 + 1) >> 32));
}

static void change_counts(struct bench *b) {
    b->shape++;
    for (int peer = 0, sent = 0, received = 0; peer < b->ranks; peer++) {
        b->sent.offsets[peer] = sent;
        b->received.offsets[peer] = received;
        sent += b->sent.counts[peer] = changing_count(b, b->rank, peer);
        received += b->received.counts[peer] = changing_count(b, peer, b->rank);
    }
}

/* An element of the output after a call with changing counts. Those after the last block are -1. */
static float expected_of_changing(const struct bench *b, size_t index, int root) {
    int peer = b->ranks - 1;
    while ((size_t)b->received.offsets[peer] > index) peer--;
    size_t position = index - b->received.offsets[peer];
    if (position >= (size_t)b->received.counts[peer]) return -1;
    for (int before = 0; before < b->rank; before++) position += changing_count(b, peer, before);
    return value(peer, position, root);
}

/* The length of `peer`'s block in a buffer of `owner`. Uneven blocks come in pairs, one half as
 * long again as `count` and one half as long, so the buffer is as long as with even blocks. */
static size_t block_length(const struct bench *b, int owner, int peer) {
    if (b->work < GATHER_V || b->work > ALL_TO_ALL_V) return b->count;
    /* Two ranks exchange blocks of the same length, since this is symmetric. */
    const int place = b->work == ALL_TO_ALL_V ? (owner + peer) % b->ranks : peer;
    if (place % 2) return b->count - b->count / 2;
    return place + 1 < b->ranks ? b->count + b->count / 2 : b->count;
}

static size_t block_offset(const struct bench *b, int owner, int peer) {
    size_t offset = 0;
    for (int before = 0; before < peer; before++) offset += block_length(b, owner, before);
    return offset;
}

/* Sets `b` up for the work called `name`, on `b->count` elements. Returns whether it exists. */
static bool choose_work(struct bench *b, const char *name) {
    b->window = 1;
    if (sscanf(name, "window_%d", &b->window) == 1) name = NAMES[WINDOW];
    b->work = 0;
    while (b->work < UNKNOWN && strcmp(name, NAMES[b->work])) b->work++;
    if (b->work == UNKNOWN || b->window > MAX_WINDOW || b->ranks > MAX_RANKS) return false;

    for (int peer = 0; peer < b->ranks; peer++) {
        b->counts[peer] = (int)block_length(b, b->rank, peer);
        b->offsets[peer] = (int)block_offset(b, b->rank, peer);
    }
    const size_t all = b->count * b->ranks;
    b->inputs = b->outputs = b->counts[b->rank];
    switch (b->work) {
    case GATHER: case GATHER_V: case ALL_GATHER: case ALL_GATHER_V: b->outputs = all; break;
    case SCATTER: case SCATTER_V: case REDUCE_SCATTER: case REDUCE_SCATTER_V:
        b->inputs = all;
        break;
    case ALL_TO_ALL: case ALL_TO_ALL_V: case CHANGING: b->inputs = b->outputs = all; break;
    case WINDOW:
        b->inputs = b->rank == 0 ? b->window * b->count : 0;
        b->outputs = b->rank == 0 ? 1 : b->window * b->count;
        break;
    default: break;
    }
    return true;
}

/* Whether a call gives this rank a result. */
static bool has_result(const struct bench *b, int root) {
    switch (b->work) {
    case REDUCE: case INTEGER: case GATHER: case GATHER_V: return b->rank == root;
    case EXSCAN: return b->rank > 0;
    default: return true;
    }
}

/* The sum of one element over the first `ranks` ranks. */
static float sum(int ranks, size_t index, int root) {
    float total = 0;
    for (int rank = 0; rank < ranks; rank++) total += value(rank, index, root);
    return total;
}

/* The rank whose block has the element at `index`. */
static int block_at(const struct bench *b, size_t index) {
    int peer = b->ranks - 1;
    while ((size_t)b->offsets[peer] > index) peer--;
    return peer;
}

/* An element of this rank's result, if the inputs were filled for call number `root`. */
static float expected(const struct bench *b, size_t index, int root) {
    const size_t own = b->offsets[b->rank];
    switch (b->work) {
    case ALL_REDUCE_BF16: return bf16_sum(0, b->ranks, index, root);
    case CHANGING: return expected_of_changing(b, index, root);
    case BROADCAST: return value(root, index, root);
    case PING_PONG: case WINDOW: return value(0, index, root);
    case SCAN: return sum(b->rank + 1, index, root);
    case EXSCAN: return sum(b->rank, index, root);
    case SCATTER: case SCATTER_V: return value(root, own + index, root);
    case REDUCE_SCATTER: case REDUCE_SCATTER_V: return sum(b->ranks, own + index, root);
    case GATHER: case GATHER_V: case ALL_GATHER: case ALL_GATHER_V: {
        const int peer = block_at(b, index);
        return value(peer, index - b->offsets[peer], root);
    }
    case ALL_TO_ALL: case ALL_TO_ALL_V: {
        const int peer = block_at(b, index);
        return value(peer, block_offset(b, peer, b->rank) + index - b->offsets[peer], root);
    }
    default: return sum(b->ranks, index, root);
    }
}
