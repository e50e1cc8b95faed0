/* An MPI library's rank. MPI ends the job if a call fails. */

#include <mpi.h>

#include "rank.c"

static void join(struct bench *b, const char *socket) {
    (void)socket;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &b->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &b->ranks);
}

static void *allocate_shared(size_t bytes) {
    void *buffer;
    MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &buffer);
    return buffer;
}

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static void call_on_floats(const struct bench *b, int root) {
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

static int64_t reduce_integer(int64_t number, int root) {
    int64_t total = -1;
    MPI_Reduce(&number, &total, 1, MPI_INT64_T, MPI_SUM, root, MPI_COMM_WORLD);
    return total;
}

static void leave(void) { MPI_Finalize(); }
