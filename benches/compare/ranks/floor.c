/* The floor over shared memory: simple hand-written loops, with no library and no checks. Two ranks
 * make six collectives, and more ranks make only an all-reduce. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "rank.c"
#include "loops.c"

/* Lengths are in floats. A payload of up to `INLINE` shares a cache line with its number. */
enum { INLINE = 14, SLOTS = 64, SLICE = 8192, IN_FLIGHT = 2, RING = 8, MAX_CROWD = 64 };

struct slot {
    _Alignas(128) _Atomic uint64_t number;
    float payload[INLINE];
};

/* One rank's part of the memory that all ranks map. */
struct area {
    struct slot inbox[SLOTS];
    /* How many slices of `ring` the peer has read, and how many barriers this rank has entered. */
    struct slot consumed, entered[2];
    _Alignas(PAGE) float slices[IN_FLIGHT][SLICE], ring[RING][SLICE];
    /* Among many ranks: a slice for each peer to add up, and this rank's sum. */
    float parts[MAX_CROWD][SLICE], sum[SLICE];
};

static int rank, ranks, file;
static struct area *areas, *mine, *theirs;
static uint64_t posted, taken, barriers;
/* With shared buffers, the peer's input and output. */
static float *peer_buffers[2];
static size_t mapped;

static void *map(size_t bytes) {
    bytes = (bytes + PAGE - 1) / PAGE * PAGE;
    if (posix_fallocate(file, mapped + bytes - 1, 1)) fail("growing the floor's memory");
    void *const memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, mapped);
    if (memory == MAP_FAILED) fail("mapping the floor's memory");
    mapped += bytes;
    return memory;
}

static void join(struct bench *b, const char *socket) {
    rank = b->rank = atoi(getenv("RANK"));
    ranks = b->ranks = atoi(getenv("WORLD_SIZE"));
    if (ranks > MAX_CROWD) refuse("of so many ranks");
    char path[4096];
    snprintf(path, sizeof path, "%s.floor", socket);
    if ((file = open(path, O_RDWR | O_CREAT, 0600)) < 0) fail(path);
    areas = map(ranks * sizeof *areas);
    mine = &areas[rank];
    theirs = &areas[(rank + 1) % ranks];
}

static void *allocate_shared(size_t bytes) {
    float *const buffers[2] = {map(bytes), map(bytes)};
    peer_buffers[peer_buffers[0] != NULL] = buffers[1 - rank];
    return buffers[rank];
}

/* Consecutive messages are far apart, so that no prefetcher takes a slot from its writer. */
static struct slot *slot_of(struct area *area, uint64_t number) {
    return &area->inbox[number * 27 % SLOTS];
}

static void post(const float *payload, size_t length) {
    struct slot *const slot = slot_of(theirs, ++posted);
    for (size_t at = 0; at < length; at++) slot->payload[at] = payload[at];
    atomic_store_explicit(&slot->number, posted, memory_order_release);
}

static const float *take(void) {
    const struct slot *const slot = slot_of(mine, ++taken);
    while (atomic_load_explicit(&slot->number, memory_order_acquire) != taken) {}
    __builtin_prefetch(slot_of(theirs, posted + 1), 1);
    return slot->payload;
}

/* A barrier among many ranks. Each leaves a small `payload`, which lasts until the next but one. */
static void meet(const float *payload, size_t length) {
    struct slot *const slot = &mine->entered[++barriers % 2];
    copy(slot->payload, payload, length);
    atomic_store_explicit(&slot->number, barriers, memory_order_release);
    for (int peer = 0; peer < ranks; peer++)
        while (atomic_load(&areas[peer].entered[barriers % 2].number) < barriers) sched_yield();
}

static void barrier(void) {
    if (ranks > 2) return meet(NULL, 0);
    post(NULL, 0);
    take();
}

/* Gives `target` what has `arrived`, plus `own` if there is that. */
static void deliver(float *target, const float *own, const float *arrived, size_t at,
                    size_t length) {
    if (own) add(target + at, own + at, arrived, length);
    else copy(target + at, arrived, length);
}

/* Both ranks send and receive. Each writes next in the slices that it has just read. */
static void exchange(const float *source, float *target, const float *own, size_t count) {
    static int is_swapped;
    if (count <= INLINE) {
        post(source, count);
        return deliver(target, own, take(), 0, count);
    }
    for (size_t first = 0; first < count; first += IN_FLIGHT * SLICE, is_swapped ^= 1) {
        const size_t end = least(count, first + IN_FLIGHT * SLICE);
        for (size_t at = first, slice = 0; at < end; at += SLICE, slice++) {
            copy(areas[rank ^ is_swapped].slices[slice], source + at, least(SLICE, end - at));
            post(NULL, 0);
        }
        for (size_t at = first, slice = 0; at < end; at += SLICE, slice++) {
            take();
            const float *const arrived = areas[!rank ^ is_swapped].slices[slice];
            deliver(target, own, arrived, at, least(SLICE, end - at));
        }
    }
}

/* One rank sends, through a ring of slices. With a rotating root, a short message has a reply, so
 * it goes in the slice that was just read. A long message overwrites lines that are in no near
 * cache, which `memcpy` does fastest. */
static void stream(bool sends, const float *source, float *target, const float *own, size_t count) {
    static uint64_t written, read;
    if (count <= INLINE)
        return sends ? post(source, count) : deliver(target, own, take(), 0, count);
    for (size_t at = 0; at < count; at += SLICE) {
        const size_t length = least(SLICE, count - at);
        const uint64_t number = written + read;
        if (sends) {
            while (written - atomic_load(&mine->consumed.number) >= RING - 1) {}
            if (count <= SLICE) copy(areas->ring[0], source, length);
            else memcpy(areas->ring[number % RING], source + at, length * sizeof *source);
            written++;
            post(NULL, 0);
        } else {
            take();
            const float *const arrived = areas->ring[count <= SLICE ? 0 : number % RING];
            if (own || count <= SLICE) deliver(target, own, arrived, at, length);
            else memcpy(target + at, arrived, length * sizeof *target);
            atomic_store_explicit(&theirs->consumed.number, ++read, memory_order_release);
        }
    }
}

/* Each rank adds up one half, and returns the sums in the slices that brought their terms. */
static void all_reduce_by_halves(const float *input, float *output, size_t count) {
    const size_t lengths[2] = {count - count / 2, count / 2}, starts[2] = {0, lengths[0]};
    float(*const outbound)[SLICE] = mine->parts, (*const inbound)[SLICE] = theirs->parts;
    for (size_t first = 0; first < lengths[0]; first += IN_FLIGHT * SLICE) {
        const size_t end = least(lengths[0], first + IN_FLIGHT * SLICE);
        for (int phase = 0; phase < 3; phase++) {
            const int half = phase == 1 ? rank : !rank;
            for (size_t at = first, slice = 0; at < end; at += SLICE, slice++) {
                const size_t start = starts[half] + at, length = least(SLICE, lengths[half] - at);
                if (phase > 0) take();
                if (phase == 0) copy(outbound[slice], input + start, length);
                if (phase == 1)
                    add_twice(output + start, inbound[slice], input + start, inbound[slice],
                              length);
                if (phase == 2) copy(output + start, outbound[slice], length);
                if (phase < 2) post(NULL, 0);
            }
        }
    }
}

/* Each rank adds up one half of both inputs, and writes that half of both outputs. */
static void all_reduce_shared(const float *input, float *output, size_t count) {
    const size_t start = rank * (count / 2), length = rank ? count - start : count / 2;
    barrier();
    const float *const peer_input = peer_buffers[0];
    add_twice(output + start, peer_buffers[1] + start, input + start, peer_input + start, length);
    barrier();
}

/* Each rank adds up one part of each round, and writes that sum once for all its readers. */
static void all_reduce_among_many(const float *input, float *output, size_t count) {
    if (count <= INLINE) {
        meet(input, count);
        copy(output, areas[0].entered[barriers % 2].payload, count);
        for (int peer = 1; peer < ranks; peer++)
            add(output, output, areas[peer].entered[barriers % 2].payload, count);
        return;
    }
    for (size_t first = 0; first < count; first += ranks * SLICE) {
        const size_t round = least(ranks * SLICE, count - first);
        const size_t part = (round + ranks - 1) / ranks;
        size_t starts[MAX_CROWD], lengths[MAX_CROWD];
        for (int peer = 0; peer < ranks; peer++) {
            starts[peer] = first + least(round, peer * part);
            lengths[peer] = least(part, first + round - starts[peer]);
            if (peer == rank) continue;
            memcpy(mine->parts[peer], input + starts[peer], lengths[peer] * sizeof *input);
        }
        meet(NULL, 0);
        const float *total = input + starts[rank];
        for (int peer = 1; peer < ranks; peer++, total = mine->sum)
            add(mine->sum, total, areas[(rank + peer) % ranks].parts[rank], lengths[rank]);
        meet(NULL, 0);
        for (int peer = 0; peer < ranks; peer++)
            copy(output + starts[peer], areas[peer].sum, lengths[peer]);
    }
}

static void call_on_floats(const struct bench *b, int root) {
    float *const input = b->input, *const output = b->output;
    const size_t count = b->count, own = rank * count, other = !rank * count;
    if (ranks > 2 && b->work != ALL_REDUCE) refuse(NAMES[b->work]);
    switch (b->work) {
    case ALL_REDUCE:
        if (ranks > 2) all_reduce_among_many(input, output, count);
        else if (peer_buffers[0] && count > SLICE / 2) all_reduce_shared(input, output, count);
        else if (count > SLICE) all_reduce_by_halves(input, output, count);
        else exchange(input, output, input, count);
        break;
    case BROADCAST: stream(rank == root, input, input, NULL, count); break;
    case REDUCE: stream(rank != root, input, output, input, count); break;
    case ALL_GATHER:
        copy(output + own, input, count);
        exchange(input, output + other, NULL, count);
        break;
    case REDUCE_SCATTER: exchange(input + other, output, input + own, count); break;
    case ALL_TO_ALL:
        copy(output + own, input + own, count);
        exchange(input + other, output + other, NULL, count);
        break;
    default: refuse(NAMES[b->work]);
    }
}

static void leave(void) {}
