/* oneCCL's rank, on Intel MPI. `oneccl_calls.cpp` defines the functions that are declared here. */

#include "rank.c"

void oneccl_join(int *rank, int *ranks);
void oneccl_barrier(void);
void oneccl_all_reduce(const void *input, void *output, size_t count, bool is_bf16);
void oneccl_broadcast(void *data, size_t count, int root);
void oneccl_reduce(const void *input, void *output, size_t count, int root);
void oneccl_all_gather(const void *input, void *output, size_t count);
void oneccl_reduce_scatter(const void *input, void *output, size_t count);
void oneccl_all_to_all(const void *input, void *output, size_t count);
void oneccl_all_to_all_v(const void *input, const int *sent, void *output, const int *received);
void oneccl_leave(void);

static void join(struct bench *b, const char *socket) {
    (void)socket;
    oneccl_join(&b->rank, &b->ranks);
}

static void *allocate_shared(size_t bytes) {
    (void)bytes;
    refuse("on shared buffers");
}

static void barrier(void) { oneccl_barrier(); }

static void call_on_floats(const struct bench *b, int root) {
    switch (b->work) {
    case ALL_REDUCE: oneccl_all_reduce(b->input, b->output, b->count, false); break;
    case ALL_REDUCE_BF16: oneccl_all_reduce(b->input, b->output, 2 * b->count, true); break;
    case BROADCAST: oneccl_broadcast(b->input, b->count, root); break;
    case REDUCE: oneccl_reduce(b->input, b->output, b->count, root); break;
    case ALL_GATHER: oneccl_all_gather(b->input, b->output, b->count); break;
    case REDUCE_SCATTER: oneccl_reduce_scatter(b->input, b->output, b->count); break;
    case ALL_TO_ALL: oneccl_all_to_all(b->input, b->output, b->count); break;
    case CHANGING:
        oneccl_all_to_all_v(b->input, b->sent.counts, b->output, b->received.counts);
        break;
    default: refuse(NAMES[b->work]);
    }
}

static void leave(void) { oneccl_leave(); }
