/* A C library's rank in the comparison: `PROGRAM SOCKET CAPACITY private|shared`. Each
 * library's file includes it, and defines the functions that it declares.
 *
 * `oxccl.rs` is the same program in Rust, without the work that only the MPI libraries are asked
 * for; change them together. `src/job.rs` describes the requests that they serve. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "work.c"

/* From this many bytes up, the input is rewritten before every call. */
enum { REWRITE_FROM = 32 * 1024, PAGE = 4096 };

/* With this before the name of the work, the buffers start this many floats into a page. */
#define UNALIGNED "unaligned_"
enum { INPUT_SHIFT = 5, OUTPUT_SHIFT = 11 };

/* Sets `rank` and `ranks`. A job has `socket` to itself, and any longer path that starts so. */
static void join(struct bench *b, const char *socket);
static void *allocate_shared(size_t bytes);
static void barrier(void);
static void call_on_floats(const struct bench *b, int root);
static void leave(void);

static _Noreturn void fail(const char *what) {
    perror(what);
    exit(1);
}

static _Noreturn void refuse(const char *work) {
    fprintf(stderr, "this rank cannot do the work %s\n", work);
    exit(1);
}

/* A library that is timed on more than collectives of floats defines `HAS_TRANSFERS` and these. */
#ifdef HAS_TRANSFERS
/* Gives `root` the sum of the ranks' numbers. */
static int64_t reduce_integer(int64_t number, int root);
static void send_floats(const float *data, size_t count, int to);
static void receive_floats(float *data, size_t count, int from);
/* Starts a window's sends on rank 0, or its receives on rank 1, and waits for all of them. */
static void transfer_window(const struct bench *b);
#else
#define reduce_integer(number, root) (refuse(NAMES[INTEGER]), (void)(number), 0)
#define send_floats(data, count, to) refuse(NAMES[PING_PONG])
#define receive_floats(data, count, from) refuse(NAMES[PING_PONG])
#define transfer_window(b) refuse(NAMES[WINDOW])
#endif

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void fill(const struct bench *b, size_t call) {
    const bool is_bf16 = b->work == ALL_REDUCE_BF16;
    for (size_t index = 0; index < b->inputs; index++)
        b->input[index] =
            is_bf16 ? bf16_sum(b->rank, b->rank + 1, index, call) : value(b->rank, index, call);
}

/* Overwrites the input at the speed of memory, whatever the compiler's options. A slower loop would
 * give other programs on the host more time to evict the buffers. The value is two bf16 too. */
static void rewrite(const struct bench *b, size_t call) {
    float *const input = b->input;
    const float number = (float)(1 + call % 16);
    for (size_t index = 0, end = b->inputs; index < end; index++) input[index] = number;
}

static void call(struct bench *b, int root) {
    switch (b->work) {
    case INTEGER: b->output[0] = (float)reduce_integer((int64_t)b->input[0], root); break;
    case BARRIER: barrier(); break;
    case PING_PONG:
        if (b->rank == 0) send_floats(b->input, b->count, 1);
        receive_floats(b->output, b->count, 1 - b->rank);
        if (b->rank == 1) send_floats(b->output, b->count, 0);
        break;
    case WINDOW:
        transfer_window(b);
        if (b->rank == 0) receive_floats(b->output, 1, 1);
        else send_floats(b->output, 1, 0);
        break;
    case CHANGING:
        change_counts(b);
        call_on_floats(b, root);
        break;
    default: call_on_floats(b, root);
    }
}

/* Whether this rank leaves a barrier before the rank `late` enters it. The ranks share a clock. */
static bool leaves_barrier_early(const struct bench *b, int late) {
    if (b->rank == late) usleep(10 * 1000);
    const uint64_t entered = b->rank == late ? now() : 0;
    barrier();
    const uint64_t left = now();
    bool is_early = false;
    for (int root = 0; root < b->ranks; root++) {
        const uint64_t late_entry = reduce_integer((int64_t)entered, root);
        is_early |= root == b->rank && left < late_entry;
    }
    return is_early;
}

/* Counts wrong elements, in a call with the first rank as root and in one with the last. */
static uint64_t check(struct bench *b) {
    uint64_t wrong = 0;
    for (int last = 0; last < 2; last++) {
        const int root = last ? b->ranks - 1 : 0;
        if (b->work == BARRIER) {
            wrong += leaves_barrier_early(b, root);
            continue;
        }
        fill(b, root);
        for (size_t index = 0; index < b->outputs; index++) b->output[index] = -1;
        call(b, root);
        if (has_result(b, root)) {
            const float *result = b->work == BROADCAST ? b->input : b->output;
            for (size_t index = 0; index < b->outputs; index++)
                wrong += result[index] != expected(b, index, root);
        }
    }
    return wrong;
}

/* Makes `calls` calls. Gives `answer` the calls in a batch, then the nanoseconds that this rank
 * spent in each batch, and returns how many numbers that is. */
static size_t time_calls(struct bench *b, size_t calls, uint64_t *answer) {
    const size_t longer = b->inputs > b->outputs ? b->inputs : b->outputs;
    const size_t batch = longer * sizeof(float) >= REWRITE_FROM ? 1 : calls;
    size_t length = 0;
    answer[length++] = batch;
    int root = 0;
    for (size_t first = 0; first < calls; first += batch) {
        /* A rank that is done must not take a core, or the memory bus, from one that is timed. */
        barrier();
        rewrite(b, first);
        barrier();
        const uint64_t start = now();
        for (size_t done = 0; done < batch; done++) {
            call(b, root);
            root = root + 1 == b->ranks ? 0 : root + 1;
        }
        answer[length++] = now() - start;
    }
    return length;
}

static float *allocate(size_t capacity, int shared) {
    if (shared) return allocate_shared(capacity * sizeof(float) + PAGE);
    void *buffer;
    if (posix_memalign(&buffer, PAGE, capacity * sizeof(float) + PAGE)) fail("allocating a buffer");
    return buffer;
}

static int connect_to(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    const int controller = socket(AF_UNIX, SOCK_STREAM, 0);
    if (controller < 0 || connect(controller, (struct sockaddr *)&address, sizeof address))
        fail(path);
    return controller;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("this program is started by oxccl-compare\n", stderr);
        return 2;
    }
    static struct bench b;
    join(&b, argv[1]);
    float *const input = allocate(strtoull(argv[2], NULL, 10), !strcmp(argv[3], "shared"));
    float *const output = allocate(strtoull(argv[2], NULL, 10), !strcmp(argv[3], "shared"));
    const int controller = connect_to(argv[1]);
    dprintf(controller, "%d %d\n", b.rank, b.ranks);

    FILE *requests = fdopen(controller, "r"), *answers = fdopen(dup(controller), "w");
    if (!requests || !answers) fail("opening the controller's socket");
    char name[64];
    size_t calls;
    while (fscanf(requests, "%63s %zu %zu", name, &b.count, &calls) == 3) {
        const size_t prefix = strncmp(name, UNALIGNED, strlen(UNALIGNED)) ? 0 : strlen(UNALIGNED);
        b.input = input + (prefix ? INPUT_SHIFT : 0);
        b.output = output + (prefix ? OUTPUT_SHIFT : 0);
        if (!choose_work(&b, name + prefix)) refuse(name);
        uint64_t *const answer = malloc((calls + 1) * sizeof *answer);
        if (!answer) fail("allocating an answer");
        size_t length = 1;
        if (calls == 0) {
            answer[0] = check(&b);
        } else {
            /* Other libraries have had the cores and their caches since the last turn. */
            time_calls(&b, calls / 4 + 1, answer);
            length = time_calls(&b, calls, answer);
        }
        /* A library may still owe its peers data, and cannot send it while blocked. */
        barrier();
        for (size_t at = 0; at < length; at++)
            fprintf(answers, "%llu%c", (unsigned long long)answer[at],
                    at + 1 < length ? ' ' : '\n');
        fflush(answers);
        free(answer);
    }
    leave();
    return 0;
}
