/* Programs with mistakes, and ranks that are late. */

#include "harness.h"

static int class_of(int code) {
  int class;
  MPI_Error_class(code, &class);
  return class;
}

static int handled;

static void count_error(MPI_Comm *comm, int *code, ...) {
  handled++;
  (void)comm, (void)code;
}

static void first(void *lower, void *higher, int *count, MPI_Datatype *type) {
  memcpy(higher, lower, *count * sizeof(int));
  (void)type;
}

enum { MISTAKES = 10 };

/* Makes a call in which ranks 0 and 1 differ. */
static int mistake(int number, MPI_Comm comm) {
  double in[8] = {0}, out[8];
  int odd = world_rank % 2;
  MPI_Op op;
  MPI_Op_create(first, odd, &op);
  switch (number) {
  case 0: return odd ? MPI_Barrier(comm) : MPI_Allreduce(in, out, 1, MPI_INT, MPI_SUM, comm);
  case 1: return MPI_Allreduce(in, out, 3 + odd, MPI_INT, MPI_SUM, comm);
  case 2: return MPI_Allreduce(in, out, 1, odd ? MPI_FLOAT : MPI_INT, MPI_SUM, comm);
  case 3: return MPI_Allreduce(in, out, 1, MPI_2INT, odd ? MPI_MINLOC : MPI_MAXLOC, comm);
  case 4: return MPI_Bcast(in, 1, MPI_INT, 1 - odd, comm);
  case 5:
    return MPI_Allgather(in, 2, odd ? MPI_FLOAT : MPI_INT, out, 2, odd ? MPI_FLOAT : MPI_INT, comm);
  case 6:
    return MPI_Alltoallv(in, (int[]){1, 1}, (int[]){0, 1}, MPI_INT, out, (int[]){1 + odd, 1},
                         (int[]){0, 2}, MPI_INT, comm);
  case 7: return MPI_Alltoall(in, 1, MPI_INT, out, 1 + odd, MPI_INT, comm);
  case 8: return MPI_Allreduce(in, out, 1, MPI_INT, op, comm);
  default: return MPI_Bcast(in, odd ? 2 : 1, odd ? MPI_INT : MPI_DOUBLE, 0, comm);
  }
}

/* Each mistake reaches the handler of its communicator, and the program then goes on. */
static void mismatches(void) {
  MPI_Errhandler handler;
  MPI_Comm_create_errhandler(count_error, &handler);
  for (int number = 0; number < MISTAKES; number++) {
    TRYING("mistake %d", number);
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, handler);
    handled = 0;
    int code = mistake(number, comm);

    /* A rank that only sent learns of the mismatch in its next call, which then fails on all. */
    int failures = code != MPI_SUCCESS;
    for (int barrier; (barrier = MPI_Barrier(comm)) != MPI_SUCCESS; code = barrier)
      CHECK(++failures <= 2);
    CHECK(failures > 0 && handled == failures && class_of(code) == MPI_ERR_NOT_SAME);
    char text[MPI_MAX_ERROR_STRING];
    MPI_Error_string(code, text, &(int){0});
    fprintf(stderr, "error string: %s\n", text);
    check_sum(comm, number);
    MPI_Comm_free(&comm);
    check_sum(MPI_COMM_WORLD, number);
  }
}

/* Mistakes in a row on one communicator, which ranks notice at different times. */
static void repeated_mismatches(void) {
  int in[16] = {0}, out[16], failures = 0;
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  for (int round = 0; round < 10; round++)
    CHECK(MPI_Alltoall(in, 1, MPI_INT, out, 1 + !world_rank, MPI_INT, MPI_COMM_WORLD) !=
          MPI_SUCCESS);
  while (MPI_Barrier(MPI_COMM_WORLD) != MPI_SUCCESS) CHECK(++failures < 2);
  check_sum(MPI_COMM_WORLD, 1);
}

/* The root never learns of the mismatch, because it first waits for a message from rank 1. */
static void unnoticed_by_the_root(void) {
  int ints[2] = {0};
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  check_sum(MPI_COMM_WORLD, 1);
  if (world_rank == 1) usleep(500 * 1000);
  for (int call = 0; call < 2; call++) {
    int code = MPI_Bcast(ints, call ? 1 : 1 + world_rank, MPI_INT, 0, MPI_COMM_WORLD);
    CHECK(world_rank == 0 || code != MPI_SUCCESS);
  }
  if (world_rank == 1) MPI_Send(ints, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
  if (world_rank == 0) MPI_Recv(ints, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* Each rank only sends, and no call on the communicator follows. */
static void two_roots_at_the_end(void) {
  MPI_Comm comm;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  check_sum(comm, 1);
  MPI_Bcast(&(int){0}, 1, MPI_INT, world_rank, comm);
  MPI_Comm_free(&comm);
}

/* One rank's items are too large for oxccl, and the other's are not. */
static void large_and_small_items(void) {
  static int in[2000], out[2000];
  MPI_Datatype type;
  MPI_Op op;
  MPI_Type_contiguous(world_rank ? 2000 : 10, MPI_INT, &type);
  MPI_Type_commit(&type);
  MPI_Op_create(first, 1, &op);
  MPI_Allreduce(in, out, 1, type, op, MPI_COMM_WORLD);
}

static void fatal_mismatch(void) {
  mistake(1, MPI_COMM_WORLD);
  puts("survived");
}

/* The library reports these in its usual way, and they leave the communicator usable. */
static void invalid_arguments(void) {
  MPI_Comm comm = MPI_COMM_WORLD;
  float in = 0, out;
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  CHECK(class_of(MPI_Bcast(&in, 1, MPI_FLOAT, world_size, comm)) == MPI_ERR_ROOT);
  CHECK(class_of(MPI_Bcast(&in, -1, MPI_FLOAT, 0, comm)) == MPI_ERR_COUNT);
  CHECK(class_of(MPI_Bcast(&in, 1, MPI_DATATYPE_NULL, 0, comm)) == MPI_ERR_TYPE);
  CHECK(class_of(MPI_Allreduce(&in, &out, 1, MPI_FLOAT, MPI_OP_NULL, comm)) == MPI_ERR_OP);
  CHECK(class_of(MPI_Allreduce(&in, &out, 1, MPI_FLOAT, MPI_BAND, comm)) == MPI_ERR_OP);
  check_sum(comm, 1);
}

static void skipped_call(void) {
  if (world_rank == 0) MPI_Barrier(MPI_COMM_WORLD);
}

/* Rank 1 is late for the first call on a new communicator, until the file `go` exists. */
static void late_rank(void) {
  MPI_Comm comm;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  while (world_rank == 1 && access("go", F_OK) != 0) usleep(10 * 1000);
  check_sum(comm, 1);
}

MAIN(CASE(mismatches), CASE(repeated_mismatches), CASE(unnoticed_by_the_root),
     CASE(two_roots_at_the_end), CASE(large_and_small_items), CASE(fatal_mismatch),
     CASE(invalid_arguments), CASE(skipped_call), CASE(late_rank))
