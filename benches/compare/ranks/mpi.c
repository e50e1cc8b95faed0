/* An MPI library's rank. MPI ends the job if a call fails. */

#include <mpi.h>

#define HAS_TRANSFERS
#include "rank.c"

/* MPI has no bf16. A library's own extension is used if it has one, and otherwise `add_bf16`. */
#if defined(MPIX_BFLOAT16)
#define BF16_TYPE_AND_SUM MPIX_BFLOAT16, MPI_SUM
#else
#define BF16_TYPE_AND_SUM MPI_UINT16_T, bf16_operator
#endif
static MPI_Op bf16_operator;

/* Adds in f32, and rounds to the nearest even value. */
#ifdef __x86_64__
__attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#endif
static void add_bf16(void *terms, void *totals, int *count, MPI_Datatype *type) {
    (void)type;
    const uint16_t *restrict const term = terms;
    uint16_t *restrict const total = totals;
    for (int at = 0, end = *count; at < end; at++) {
        union { uint32_t bits; float number; } a = {term[at] << 16}, b = {total[at] << 16};
        a.number += b.number;
        total[at] = (a.bits + 0x7fff + (a.bits >> 16 & 1)) >> 16;
    }
}

static void join(struct bench *b, const char *socket) {
    (void)socket;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &b->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &b->ranks);
    MPI_Op_create(add_bf16, 1, &bf16_operator);
}

static void *allocate_shared(size_t bytes) {
    void *buffer;
    MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &buffer);
    return buffer;
}

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static void all_reduce_on_duplicate(const struct bench *b) {
    MPI_Comm duplicate;
    MPI_Comm_dup(MPI_COMM_WORLD, &duplicate);
    MPI_Allreduce(b->input, b->output, (int)b->count, MPI_FLOAT, MPI_SUM, duplicate);
    MPI_Comm_free(&duplicate);
}

static void call_on_floats(const struct bench *b, int root) {
    const MPI_Comm world = MPI_COMM_WORLD;
    const MPI_Datatype type = MPI_FLOAT;
    float *const input = b->input, *const output = b->output;
    const int count = (int)b->count, *const counts = b->counts, *const offsets = b->offsets;
    switch (b->work) {
    case ALL_REDUCE: MPI_Allreduce(input, output, count, type, MPI_SUM, world); break;
    case ALL_REDUCE_BF16: MPI_Allreduce(input, output, 2 * count, BF16_TYPE_AND_SUM, world); break;
    case CHANGING:
        MPI_Alltoallv(input, b->sent.counts, b->sent.offsets, type, output, b->received.counts,
                      b->received.offsets, type, world);
        break;
    case BROADCAST: MPI_Bcast(input, count, type, root, world); break;
    case REDUCE: MPI_Reduce(input, output, count, type, MPI_SUM, root, world); break;
    case ALL_GATHER: MPI_Allgather(input, count, type, output, count, type, world); break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(input, output, count, type, MPI_SUM, world);
        break;
    case ALL_TO_ALL: MPI_Alltoall(input, count, type, output, count, type, world); break;
    case GATHER: MPI_Gather(input, count, type, output, count, type, root, world); break;
    case SCATTER: MPI_Scatter(input, count, type, output, count, type, root, world); break;
    case SCAN: MPI_Scan(input, output, count, type, MPI_SUM, world); break;
    case EXSCAN: MPI_Exscan(input, output, count, type, MPI_SUM, world); break;
    case GATHER_V:
        MPI_Gatherv(input, counts[b->rank], type, output, counts, offsets, type, root, world);
        break;
    case SCATTER_V:
        MPI_Scatterv(input, counts, offsets, type, output, counts[b->rank], type, root, world);
        break;
    case ALL_GATHER_V:
        MPI_Allgatherv(input, counts[b->rank], type, output, counts, offsets, type, world);
        break;
    case REDUCE_SCATTER_V: MPI_Reduce_scatter(input, output, counts, type, MPI_SUM, world); break;
    case ALL_TO_ALL_V:
        MPI_Alltoallv(input, counts, offsets, type, output, counts, offsets, type, world);
        break;
    case COMMUNICATOR: all_reduce_on_duplicate(b); break;
    default: refuse(NAMES[b->work]);
    }
}

static int64_t reduce_integer(int64_t number, int root) {
    int64_t total = -1;
    MPI_Reduce(&number, &total, 1, MPI_INT64_T, MPI_SUM, root, MPI_COMM_WORLD);
    return total;
}

static void send_floats(const float *data, size_t count, int to) {
    MPI_Send(data, (int)count, MPI_FLOAT, to, 0, MPI_COMM_WORLD);
}

static void receive_floats(float *data, size_t count, int from) {
    MPI_Recv(data, (int)count, MPI_FLOAT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void transfer_window(const struct bench *b) {
    const MPI_Comm world = MPI_COMM_WORLD;
    const int count = (int)b->count;
    MPI_Request requests[MAX_WINDOW];
    for (int at = 0; at < b->window; at++) {
        const size_t start = at * b->count;
        if (b->rank == 0) MPI_Isend(b->input + start, count, MPI_FLOAT, 1, 0, world, &requests[at]);
        else MPI_Irecv(b->output + start, count, MPI_FLOAT, 0, 0, world, &requests[at]);
    }
    MPI_Waitall(b->window, requests, MPI_STATUSES_IGNORE);
}

static void leave(void) { MPI_Finalize(); }
