/* oxccl's rank through its C API, with `RANK` and `WORLD_SIZE` from its launcher. */

#include <fcntl.h>
#include <unistd.h>

#define HAS_TRANSFERS
#define OXCCL_NO_CUDA
#include "nccl.h"
#include "rank.c"

static ncclComm_t world;

static void must(ncclResult_t result) {
    if (result != ncclSuccess) {
        fprintf(stderr, "%s\n", ncclGetLastError(NULL));
        exit(1);
    }
}

/* The first rank leaves the job's id in a file, and the others read until it is whole. */
static void join(struct bench *b, const char *socket) {
    b->rank = atoi(getenv("RANK"));
    b->ranks = atoi(getenv("WORLD_SIZE"));
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.id", socket);
    const int file = open(path, O_RDWR | O_CREAT, 0600);
    if (file < 0) fail(path);
    ncclUniqueId id;
    if (b->rank == 0) {
        must(ncclGetUniqueId(&id));
        if (write(file, &id, sizeof id) != sizeof id) fail(path);
    }
    while (pread(file, &id, sizeof id, 0) != sizeof id) usleep(1000);
    close(file);
    must(ncclCommInitRank(&world, b->ranks, id, b->rank));
}

static void *allocate_shared(size_t bytes) {
    void *buffer;
    must(ncclMemAlloc(&buffer, bytes));
    return buffer;
}

/* NCCL's API has none. */
static void barrier(void) {
    int32_t nothing = 0;
    must(ncclAllReduce(&nothing, &nothing, 1, ncclInt32, ncclSum, world, NULL));
}

static void call_on_floats(const struct bench *b, int root) {
    float *const input = b->input, *const output = b->output;
    const size_t count = b->count;
    switch (b->work) {
    case ALL_REDUCE:
        must(ncclAllReduce(input, output, count, ncclFloat, ncclSum, world, NULL));
        break;
    case ALL_REDUCE_BF16:
        must(ncclAllReduce(input, output, 2 * count, ncclBfloat16, ncclSum, world, NULL));
        break;
    case BROADCAST: must(ncclBcast(input, count, ncclFloat, root, world, NULL)); break;
    case REDUCE:
        must(ncclReduce(input, output, count, ncclFloat, ncclSum, root, world, NULL));
        break;
    case ALL_GATHER: must(ncclAllGather(input, output, count, ncclFloat, world, NULL)); break;
    case REDUCE_SCATTER:
        must(ncclReduceScatter(input, output, count, ncclFloat, ncclSum, world, NULL));
        break;
    case ALL_TO_ALL: must(ncclAlltoAll(input, output, count, ncclFloat, world, NULL)); break;
    default: refuse(NAMES[b->work]);
    }
}

static int64_t reduce_integer(int64_t number, int root) {
    int64_t total = -1;
    must(ncclReduce(&number, &total, 1, ncclInt64, ncclSum, root, world, NULL));
    return total;
}

static void send_floats(const float *data, size_t count, int to) {
    must(ncclSend(data, count, ncclFloat, to, world, NULL));
}

static void receive_floats(float *data, size_t count, int from) {
    must(ncclRecv(data, count, ncclFloat, from, world, NULL));
}

static void transfer_window(const struct bench *b) {
    must(ncclGroupStart());
    for (int at = 0; at < b->window; at++) {
        if (b->rank == 0) send_floats(b->input + at * b->count, b->count, 1);
        else receive_floats(b->output + at * b->count, b->count, 0);
    }
    must(ncclGroupEnd());
}

static void leave(void) { must(ncclCommDestroy(world)); }
