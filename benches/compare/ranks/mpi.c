/* An MPI library's rank in the comparison: `PROGRAM SOCKET CAPACITY`.
 *
 * `oxccl.rs` is the same program for oxccl, function by function; change them together.
 * `src/job.rs` describes the requests that they serve. MPI ends the job if a call fails. */

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

/* From this many bytes up, the input is rewritten before every call. */
enum { REWRITE_FROM = 32 * 1024, PAGE = 4096 };

enum collective { ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, UNKNOWN };

static const char *const NAMES[] = {
    "all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "alltoall",
};

struct bench {
    int rank, ranks;
    enum collective collective;
    /* The elements in a block, in the input and in the output. */
    size_t count, inputs, outputs;
    float *input, *output;
};

static void fail(const char *what) {
    perror(what);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* A whole number under 1024, so that sums are exact. */
static float value(size_t rank, size_t index, size_t call) {
    uint32_t position = (uint32_t)index + (uint32_t)(rank * 7919 + call);
    return (float)(int32_t)(position * 2654435761u >> 22);
}

static void fill(const struct bench *b, size_t call) {
    for (size_t index = 0; index < b->inputs; index++) b->input[index] = value(b->rank, index, call);
}

static void call(const struct bench *b, int root) {
    const MPI_Comm world = MPI_COMM_WORLD;
    const int count = (int)b->count;
    switch (b->collective) {
    case ALL_REDUCE: MPI_Allreduce(b->input, b->output, count, MPI_FLOAT, MPI_SUM, world); break;
    case BROADCAST: MPI_Bcast(b->input, count, MPI_FLOAT, root, world); break;
    case REDUCE: MPI_Reduce(b->input, b->output, count, MPI_FLOAT, MPI_SUM, root, world); break;
    case ALL_GATHER:
        MPI_Allgather(b->input, count, MPI_FLOAT, b->output, count, MPI_FLOAT, world);
        break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(b->input, b->output, count, MPI_FLOAT, MPI_SUM, world);
        break;
    default: MPI_Alltoall(b->input, count, MPI_FLOAT, b->output, count, MPI_FLOAT, world);
    }
}

static float sum(const struct bench *b, size_t index, int root) {
    float total = 0;
    for (int rank = 0; rank < b->ranks; rank++) total += value(rank, index, root);
    return total;
}

static float expected(const struct bench *b, size_t index, int root) {
    const size_t own = b->rank * b->count, count = b->count;
    switch (b->collective) {
    case ALL_REDUCE:
    case REDUCE: return sum(b, index, root);
    case BROADCAST: return value(root, index, root);
    case ALL_GATHER: return value(index / count, index % count, root);
    case REDUCE_SCATTER: return sum(b, own + index, root);
    default: return value(index / count, own + index % count, root);
    }
}

/* Counts wrong elements, in a call with the first rank as root and in one with the last. */
static uint64_t check(const struct bench *b) {
    uint64_t wrong = 0;
    for (int last = 0; last < 2; last++) {
        const int root = last ? b->ranks - 1 : 0;
        fill(b, root);
        for (size_t index = 0; index < b->outputs; index++) b->output[index] = -1;
        call(b, root);
        if (b->collective != REDUCE || b->rank == root) {
            const float *result = b->collective == BROADCAST ? b->input : b->output;
            for (size_t index = 0; index < b->outputs; index++)
                wrong += result[index] != expected(b, index, root);
        }
    }
    return wrong;
}

/* The nanoseconds that this rank spends in `calls` calls. */
static uint64_t time_calls(const struct bench *b, size_t calls) {
    const size_t longer = b->inputs > b->outputs ? b->inputs : b->outputs;
    const size_t batch = longer * sizeof(float) >= REWRITE_FROM ? 1 : calls;
    uint64_t spent = 0;
    int root = 0;
    for (size_t first = 0; first < calls; first += batch) {
        fill(b, first);
        MPI_Barrier(MPI_COMM_WORLD);
        const uint64_t start = now();
        for (size_t done = 0; done < batch; done++) {
            call(b, root);
            root = root + 1 == b->ranks ? 0 : root + 1;
        }
        spent += now() - start;
    }
    return spent;
}

static float *allocate(size_t capacity) {
    void *buffer;
    if (posix_memalign(&buffer, PAGE, capacity * sizeof(float))) fail("allocating a buffer");
    return buffer;
}

static int connect_to(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    const int driver = socket(AF_UNIX, SOCK_STREAM, 0);
    if (driver < 0 || connect(driver, (struct sockaddr *)&address, sizeof address)) fail(path);
    return driver;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("this program is started by oxccl-compare\n", stderr);
        return 2;
    }
    struct bench b;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &b.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &b.ranks);
    b.input = allocate(strtoull(argv[2], NULL, 10));
    b.output = allocate(strtoull(argv[2], NULL, 10));
    const int driver = connect_to(argv[1]);
    dprintf(driver, "%d %d\n", b.rank, b.ranks);

    FILE *requests = fdopen(driver, "r");
    if (!requests) fail("reading requests");
    char name[32];
    size_t calls;
    while (fscanf(requests, "%31s %zu %zu", name, &b.count, &calls) == 3) {
        b.collective = 0;
        while (b.collective < UNKNOWN && strcmp(name, NAMES[b.collective])) b.collective++;
        if (b.collective == UNKNOWN) fail("unknown collective");
        const size_t all = b.count * b.ranks;
        b.inputs = b.collective == REDUCE_SCATTER || b.collective == ALL_TO_ALL ? all : b.count;
        b.outputs = b.collective == ALL_GATHER || b.collective == ALL_TO_ALL ? all : b.count;
        uint64_t answer;
        if (calls == 0) {
            answer = check(&b);
        } else {
            /* Other libraries have had the cores and their caches since the last turn. */
            time_calls(&b, calls / 4 + 1);
            answer = time_calls(&b, calls);
        }
        /* A library may still owe its peers data, and cannot send it while blocked. */
        MPI_Barrier(MPI_COMM_WORLD);
        dprintf(driver, "%llu\n", (unsigned long long)answer);
    }
    MPI_Finalize();
    return 0;
}
