/* The collectives that only move data. */

#include "harness.h"

#include <sys/mman.h>

enum { MAX_RANKS = 8, UNTOUCHED = -1 };

/* Ways to lay out ints. Each item has two, so ranks with different layouts have one signature. */
enum { PLAIN, CONTIGUOUS, SPACED, SWAPPED, LAYOUTS };

struct layout {
  MPI_Datatype type;
  int per_pair, extent, first, second;
};

static struct layout layouts[LAYOUTS];

static void make_layouts(void) {
  MPI_Datatype contiguous, vector, spaced, swapped;
  MPI_Type_contiguous(2, MPI_INT, &contiguous);
  MPI_Type_vector(2, 1, 2, MPI_INT, &vector);
  MPI_Type_create_resized(vector, 0, 4 * sizeof(int), &spaced);
  /* This has no gap, but is not in order. */
  MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &swapped);
  layouts[PLAIN] = (struct layout){MPI_INT, 2, 2, 0, 1};
  layouts[CONTIGUOUS] = (struct layout){contiguous, 1, 2, 0, 1};
  layouts[SPACED] = (struct layout){spaced, 1, 4, 0, 2};
  layouts[SWAPPED] = (struct layout){swapped, 1, 2, 1, 0};
  for (int index = CONTIGUOUS; index < LAYOUTS; index++) MPI_Type_commit(&layouts[index].type);
  MPI_Type_free(&vector);
}

/* A buffer with a block for each of `blocks` ranks, and what it must hold after the call. */
struct buffer {
  struct layout layout;
  int *ints, *expected, length;
  int counts[MAX_RANKS], displacements[MAX_RANKS];
};

/* If `is_scattered`, the blocks are in reverse order, with a gap after each. */
static struct buffer allocate(struct layout layout, int blocks, const int *pairs,
                              int is_scattered) {
  struct buffer buffer = {.layout = layout};
  int at = 0;
  for (int step = 0; step < blocks; step++) {
    int block = is_scattered ? blocks - 1 - step : step;
    buffer.counts[block] = pairs[block] * layout.per_pair;
    buffer.displacements[block] = at * layout.per_pair;
    at += pairs[block] + is_scattered;
  }
  buffer.length = at * layout.extent + 1;
  buffer.ints = memset(malloc(buffer.length * sizeof(int)), UNTOUCHED, buffer.length * sizeof(int));
  buffer.expected =
      memcpy(malloc(buffer.length * sizeof(int)), buffer.ints, buffer.length * sizeof(int));
  return buffer;
}

/* Writes what rank `from` sends to rank `to` into a block of the buffer's `ints` or `expected`. */
static void fill(const struct buffer *buffer, int *ints, int block, int from, int to) {
  struct layout layout = buffer->layout;
  ints += buffer->displacements[block] / layout.per_pair * layout.extent;
  for (int pair = 0; pair < buffer->counts[block] / layout.per_pair; pair++) {
    int value = (pair * MAX_RANKS + from) * MAX_RANKS + to;
    ints[pair * layout.extent + layout.first] = 2 * value;
    ints[pair * layout.extent + layout.second] = 2 * value + 1;
  }
}

static void check_and_free(struct buffer *buffer) {
  CHECK(memcmp(buffer->ints, buffer->expected, buffer->length * sizeof(int)) == 0);
  free(buffer->ints);
  free(buffer->expected);
}

enum function { BCAST, GATHER, SCATTER, ALLGATHER, ALLTOALL, FUNCTIONS };

struct call {
  MPI_Comm comm;
  enum function function;
  int is_uneven, is_scattered, is_in_place, pairs, root, first_layout;
};

/* The pairs that rank `from` sends to rank `to`. Some uneven blocks are empty. */
static int pairs_between(const struct call *call, int from, int to) {
  if (!call->is_uneven) return call->pairs;
  int owner = call->function == SCATTER ? to : call->function == ALLTOALL ? from + to : from;
  int skew = call->function == ALLTOALL && !call->is_in_place ? from : 0;
  return call->pairs * ((owner + skew + 1) % 3);
}

static void make_call(const struct call *call) {
  enum function function = call->function;
  MPI_Comm comm = call->comm;
  int rank = rank_in(comm), size = size_of(comm), root = call->root, is_root = rank == root;
  int sends_blocks = function == ALLTOALL || (function == SCATTER && is_root);
  int receives_blocks = function >= ALLGATHER || (function == GATHER && is_root);
  int is_in_place = call->is_in_place && (is_root || function >= ALLGATHER);

  /* Every rank's two buffers have layouts of their own. */
  int sent[MAX_RANKS], received[MAX_RANKS];
  for (int peer = 0; peer < size; peer++) {
    sent[peer] = pairs_between(call, rank, peer);
    received[peer] = pairs_between(call, receives_blocks ? peer : root, rank);
  }
  struct buffer send = allocate(layouts[(call->first_layout + rank) % LAYOUTS],
                                sends_blocks ? size : 1, sent, sends_blocks && call->is_scattered);
  struct buffer receive =
      allocate(layouts[(call->first_layout + 2 * rank) % LAYOUTS], receives_blocks ? size : 1,
               received, receives_blocks && call->is_scattered);
  int addressee = sends_blocks || function == SCATTER ? rank : 0;
  for (int block = 0; block < (sends_blocks ? size : 1); block++) {
    fill(&send, send.ints, block, rank, block);
    fill(&send, send.expected, block, rank, block);
  }
  if (receives_blocks) {
    for (int peer = 0; peer < size; peer++) {
      fill(&receive, receive.expected, peer, peer, addressee);
      if (is_in_place && (function == ALLTOALL || peer == rank))
        fill(&receive, receive.ints, peer, rank, sends_blocks ? peer : 0);
    }
  } else if (function != GATHER && !(is_root && (function == BCAST || is_in_place))) {
    fill(&receive, receive.expected, 0, root, addressee);
  }

  /* Arguments that a rank must ignore are rubbish. */
  void *from = send.ints, *to = receive.ints;
  int from_count = send.counts[0], to_count = receive.counts[0];
  int *from_counts = send.counts, *from_at = send.displacements;
  int *to_counts = receive.counts, *to_at = receive.displacements;
  MPI_Datatype from_type = send.layout.type, to_type = receive.layout.type;
  if (function == SCATTER ? !is_root : is_in_place && function != BCAST) {
    from = function == SCATTER ? NULL : MPI_IN_PLACE;
    from_count = -7, from_counts = from_at = NULL, from_type = MPI_DATATYPE_NULL;
  }
  if (function == SCATTER ? is_in_place : function == GATHER && !is_root) {
    to = function == GATHER ? NULL : MPI_IN_PLACE;
    to_count = -7, to_counts = to_at = NULL, to_type = MPI_DATATYPE_NULL;
  }

  if (function == BCAST && is_root)
    MPI_Bcast(from, from_count, from_type, root, comm);
  else if (function == BCAST)
    MPI_Bcast(to, to_count, to_type, root, comm);
  else if (function == GATHER && call->is_uneven)
    MPI_Gatherv(from, from_count, from_type, to, to_counts, to_at, to_type, root, comm);
  else if (function == GATHER)
    MPI_Gather(from, from_count, from_type, to, to_count, to_type, root, comm);
  else if (function == SCATTER && call->is_uneven)
    MPI_Scatterv(from, from_counts, from_at, from_type, to, to_count, to_type, root, comm);
  else if (function == SCATTER)
    MPI_Scatter(from, from_count, from_type, to, to_count, to_type, root, comm);
  else if (function == ALLGATHER && call->is_uneven)
    MPI_Allgatherv(from, from_count, from_type, to, to_counts, to_at, to_type, comm);
  else if (function == ALLGATHER)
    MPI_Allgather(from, from_count, from_type, to, to_count, to_type, comm);
  else if (call->is_uneven)
    MPI_Alltoallv(from, from_counts, from_at, from_type, to, to_counts, to_at, to_type, comm);
  else
    MPI_Alltoall(from, from_count, from_type, to, to_count, to_type, comm);
  check_and_free(&send);
  check_and_free(&receive);
}

static void every_form(void) {
  static const int PAIRS[] = {0, 1, 37, 20000};
  MPI_Comm reversed;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -world_rank, &reversed);
  make_layouts();
  int number = 0;
  for (enum function function = BCAST; function < FUNCTIONS; function++)
    for (int shape = 0; shape < (function == BCAST ? 1 : 3); shape++)
      for (int is_in_place = 0; is_in_place < 2; is_in_place++)
        for (int size = 0; size < LENGTH(PAIRS); size++, number++)
          for (int layout = 0; layout < LAYOUTS; layout++) {
            TRYING("function %d, shape %d, in place %d, %d pairs, layout %d", function, shape,
                   is_in_place, PAIRS[size], layout);
            make_call(&(struct call){(number + layout) % 2 ? reversed : MPI_COMM_WORLD, function,
                                     shape > 0, shape == 2, is_in_place, PAIRS[size],
                                     (number + layout / 2) % world_size, layout});
          }
  MPI_Barrier(reversed);
  MPI_Comm_free(&reversed);
}

/* Datatypes that look different, but that the standard lets match. */
static void matching_types(void) {
  /* The root's struct is scattered over memory, and has a member of no elements. */
  double real = world_rank == 0 ? 2.5 : 0;
  static int integer;
  integer = world_rank == 0 ? 7 : 0;
  struct {
    double real;
    int integer;
  } pair = {0, 0};
  MPI_Aint at[3] = {0};
  MPI_Get_address(&real, &at[0]);
  MPI_Get_address(&integer, &at[1]);
  at[2] = at[1];
  MPI_Datatype absolute;
  MPI_Type_create_struct(3, (int[]){1, 1, 0}, at, (MPI_Datatype[]){MPI_DOUBLE, MPI_INT, MPI_BYTE},
                         &absolute);
  MPI_Type_commit(&absolute);
  if (world_rank == 1)
    MPI_Bcast(&pair, 1, MPI_DOUBLE_INT, 0, MPI_COMM_WORLD);
  else
    MPI_Bcast(MPI_BOTTOM, 1, absolute, 0, MPI_COMM_WORLD);
  CHECK(world_rank == 1 ? pair.real == 2.5 && pair.integer == 7 : real == 2.5 && integer == 7);

  /* Packed data matches any type, and a pair of ints matches two ints. */
  int ints[2] = {0, 0}, position = 0;
  if (world_rank == 0) {
    MPI_Pack((int[]){3, 4}, 2, MPI_INT, ints, sizeof ints, &position, MPI_COMM_WORLD);
    MPI_Bcast(ints, position, MPI_PACKED, 0, MPI_COMM_WORLD);
  } else {
    MPI_Bcast(ints, world_rank == 1 ? 1 : 2, world_rank == 1 ? MPI_2INT : MPI_INT, 0,
              MPI_COMM_WORLD);
  }
  CHECK(ints[0] == 3 && ints[1] == 4);

  /* No elements of one type match none of another. */
  MPI_Bcast(NULL, 0, world_rank ? MPI_INT : MPI_DOUBLE, 0, MPI_COMM_WORLD);

  /* Ranks that exchange nothing may use different types, also while the watchdog compares them. */
  int counts[MAX_RANKS] = {0}, zeros[MAX_RANKS] = {0}, input = world_rank, output = -1;
  counts[world_rank] = 1;
  MPI_Datatype own = world_rank % 2 ? MPI_INT : MPI_FLOAT;
  if (world_rank == 0) usleep(700 * 1000);
  MPI_Alltoallv(&input, counts, zeros, own, &output, counts, zeros, own, MPI_COMM_WORLD);
  CHECK(output == world_rank);
}

/* The standard forbids this, but some libraries accept it, and so programs do it. */
static void aliased_buffers(void) {
  int all[MAX_RANKS] = {world_rank};
  MPI_Allgather(all, 1, MPI_INT, all, 1, MPI_INT, MPI_COMM_WORLD);
  for (int rank = 0; rank < world_size; rank++) CHECK(all[rank] == rank);
  MPI_Allreduce(all, all + 1, world_size, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  for (int rank = 0; rank < world_size; rank++) CHECK(all[rank + 1] == rank * world_size);
}

/* In place, the root's own block stays where it is, in memory that it may only read. */
static void read_only_input(void) {
  int *ints = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  int ones[MAX_RANKS], at[MAX_RANKS], own = -1;
  for (int gap = 0; gap < 2; gap++) {
    mprotect(ints, 4096, PROT_READ | PROT_WRITE);
    for (int rank = 0; rank < world_size; rank++)
      ones[rank] = 1, at[rank] = rank * (1 + gap), ints[at[rank]] = rank;
    mprotect(ints, 4096, PROT_READ);
    MPI_Scatterv(ints, ones, at, MPI_INT, world_rank ? &own : MPI_IN_PLACE, 1, MPI_INT, 0,
                 MPI_COMM_WORLD);
    CHECK(own == (world_rank ? world_rank : -1));
  }
}

/* The `_c` forms, found as mpi4py finds them, so they are called even if the library has none. */
#if MPI_VERSION < 4
int MPI_Allreduce_c(const void *, void *, MPI_Count, MPI_Datatype, MPI_Op, MPI_Comm)
    __attribute__((weak));
int MPI_Gatherv_c(const void *, MPI_Count, MPI_Datatype, void *, const MPI_Count *,
                  const MPI_Aint *, MPI_Datatype, int, MPI_Comm) __attribute__((weak));
#endif

static void large_count_forms(void) {
  MPI_Comm comms[] = {MPI_COMM_WORLD, MPI_COMM_SELF};
  for (int index = 0; index < LENGTH(comms); index++) {
    MPI_Comm comm = comms[index];
    int rank = rank_in(comm), size = size_of(comm), one = 1, sum = 0, all[MAX_RANKS];
    MPI_Allreduce_c(&one, &sum, 1, MPI_INT, MPI_SUM, comm);
    CHECK(sum == size);
    MPI_Count counts[MAX_RANKS];
    MPI_Aint at[MAX_RANKS];
    for (int peer = 0; peer < size; peer++) counts[peer] = 1, at[peer] = size - 1 - peer;
    MPI_Gatherv_c(&rank, 1, MPI_INT, all, rank ? NULL : counts, rank ? NULL : at, MPI_INT, 0, comm);
    for (int peer = 0; rank == 0 && peer < size; peer++) CHECK(all[size - 1 - peer] == peer);
  }
#if MPI_VERSION >= 4
  MPI_Datatype large;
  int ints[3] = {world_rank, -1, world_rank};
  MPI_Type_vector_c(2, 1, 2, MPI_INT, &large);
  MPI_Type_commit(&large);
  MPI_Bcast_c(ints, 1, large, 1, MPI_COMM_WORLD);
  CHECK(ints[0] == 1 && ints[1] == -1 && ints[2] == 1);
  MPI_Type_free(&large);
#endif
}

/* One item of more than 2 GiB, with a gap in it. */
static void huge_item(void) {
  size_t half = 300 << 20, length = 2 * half + 1;
  uint32_t *words = malloc(length * sizeof *words);
  for (size_t at = 0; at < length; at++) words[at] = world_rank == 0 ? at : 0;
  MPI_Datatype item;
  MPI_Type_vector(2, half, half + 1, MPI_UINT32_T, &item);
  MPI_Type_commit(&item);
  MPI_Bcast(words, 1, item, 0, MPI_COMM_WORLD);
  for (size_t at = 0; at < length; at++) CHECK(words[at] == (at == half && world_rank ? 0 : at));
}

MAIN(CASE(every_form), CASE(matching_types), CASE(aliased_buffers), CASE(read_only_input),
     CASE(large_count_forms), CASE(huge_item))
