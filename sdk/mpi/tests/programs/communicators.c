/* Communicators of every kind, and the start and end of a job. */

#include "harness.h"

#include <dirent.h>
#include <pthread.h>

/* Makes 9 all-reduces that are taken. */
static void constructors(void) {
  MPI_Comm world = MPI_COMM_WORLD, comms[9];
  MPI_Group group;
  MPI_Request request;
  int zeros[8] = {0};
  MPI_Comm_group(world, &group);
  MPI_Comm_dup(world, &comms[0]);
  MPI_Comm_split(world, 0, -world_rank, &comms[1]);
  MPI_Comm_create(world, group, &comms[2]);
  MPI_Comm_create_group(world, group, 0, &comms[3]);
  MPI_Cart_create(world, 2, (int[]){world_size, 1}, zeros, 0, &comms[4]);
  MPI_Cart_sub(comms[4], (int[]){1, 0}, &comms[5]);
  MPI_Dist_graph_create_adjacent(world, 0, zeros, zeros, 0, zeros, zeros, MPI_INFO_NULL, 0,
                                 &comms[6]);
  MPI_Comm_idup(world, &comms[7], &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);

  /* The library serves an inter-communicator, and here makes 1 barrier. */
  MPI_Comm side, inter;
  MPI_Comm_split(world, world_rank > 0, 0, &side);
  MPI_Intercomm_create(side, 0, world, world_rank == 0, 0, &inter);
  MPI_Barrier(inter);
  MPI_Intercomm_merge(inter, world_rank == 0, &comms[8]);
  MPI_Comm_free(&inter);
  MPI_Comm_free(&side);

  MPI_Comm_split(world, MPI_UNDEFINED, 0, &side);
  CHECK(side == MPI_COMM_NULL);
  for (int index = 0; index < LENGTH(comms); index++) {
    check_sum(comms[index], index);
    MPI_Comm_free(&comms[index]);
  }
  MPI_Group_free(&group);
}

/* Each communicator's messages are its own, even if ranks use two in different orders. */
static void independence(void) {
  MPI_Comm comms[2];
  for (int round = 0; round < 3; round++) {
    int values[2] = {world_rank ? 0 : 10 + round, world_rank ? 0 : 20 + round};
    for (int index = 0; index < 2; index++) MPI_Comm_dup(MPI_COMM_WORLD, &comms[index]);
    for (int step = 0; step < 2; step++) {
      int index = world_rank ? 1 - step : step;
      MPI_Bcast(&values[index], 1, MPI_INT, 0, comms[index]);
    }
    CHECK(values[0] == 10 + round && values[1] == 20 + round);
    for (int step = 0; step < 2; step++) MPI_Comm_free(&comms[(step + world_rank) % 2]);
  }
}

/* A broadcast that only its root made must not reach the next communicator. */
static void abandoned_broadcast(void) {
  for (int round = 1; round < 3; round++) {
    MPI_Comm comm;
    int value = world_rank ? 0 : round;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    if (world_rank == 0 || round == 2) MPI_Bcast(&value, 1, MPI_INT, 0, comm);
    if (world_rank == 1) printf("round %d gave %d\n", round, value);
    MPI_Comm_free(&comm);
  }
  fflush(stdout);
}

static int open_descriptors(void) {
  DIR *directory = opendir("/proc/self/fd");
  int count = 0;
  while (readdir(directory)) count++;
  closedir(directory);
  return count;
}

/* Handles come back with other ranks, and more backings fall idle than are kept. */
static void many(void) {
  MPI_Comm comms[150];
  int descriptors = 0;
  for (int round = 0; round < 4; round++) {
    int lowest = round % world_size, key = (world_rank - lowest + world_size) % world_size;
    for (int index = 0; index < LENGTH(comms); index++) {
      MPI_Comm_split(MPI_COMM_WORLD, 0, key, &comms[index]);
      int root = world_rank;
      MPI_Bcast(&root, 1, MPI_INT, 0, comms[index]);
      CHECK(root == lowest);
    }
    for (int index = 0; index < LENGTH(comms); index++) {
      check_sum(comms[index], index);
      MPI_Comm_free(&comms[index]);
    }
    if (round == 0) descriptors = open_descriptors();
  }
  CHECK(open_descriptors() <= descriptors + 8);
}

static void *churn(void *parent) {
  for (int round = 0; round < 25; round++) {
    MPI_Comm comm;
    MPI_Comm_dup(*(MPI_Comm *)parent, &comm);
    int salt;
    MPI_Cartdim_get(comm, &salt);
    for (int call = 0; call < 8; call++) check_sum(comm, 1000 * salt + call);
    MPI_Comm_free(&comm);
  }
  return NULL;
}

/* Threads make, use and free communicators with the same ranks, all at once. */
static void threads(void) {
  MPI_Comm parents[4];
  pthread_t workers[4];
  for (int index = 0; index < 4; index++)
    MPI_Cart_create(MPI_COMM_WORLD, index + 1, (int[]){world_size, 1, 1, 1}, (int[4]){0}, 0,
                    &parents[index]);
  for (int index = 0; index < 4; index++)
    CHECK(pthread_create(&workers[index], NULL, churn, &parents[(index + world_rank) % 4]) == 0);
  for (int index = 0; index < 4; index++) pthread_join(workers[index], NULL);
}

static int sum_when_deleted(MPI_Comm comm, int keyval, void *value, void *extra) {
  check_sum(comm == MPI_COMM_SELF ? MPI_COMM_WORLD : comm, 5);
  (void)keyval, (void)value, (void)extra;
  return MPI_SUCCESS;
}

/* Libraries make collectives as a communicator is freed, and as MPI is finalised. Here only rank 0
   makes the last in a callback. */
static void callbacks(void) {
  int keyval;
  MPI_Comm comm;
  MPI_Comm_create_keyval(MPI_COMM_DUP_FN, sum_when_deleted, &keyval, NULL);
  /* The attribute is newer than the interposer's on `comm`, and older on each duplicate. */
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Comm_set_attr(comm, keyval, NULL);
  for (int round = 0; round < 200; round++) {
    MPI_Comm duplicate;
    MPI_Comm_dup(comm, &duplicate);
    MPI_Comm_free(&duplicate);
  }
  MPI_Comm_free(&comm);
  if (world_rank == 0)
    MPI_Comm_set_attr(MPI_COMM_SELF, keyval, NULL);
  else
    check_sum(MPI_COMM_WORLD, 5);
}

/* The root has finalised before its peers make their first call on the communicator. */
static void early_root(void) {
  MPI_Comm comm;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  int value = world_rank ? 0 : 42;
  if (world_rank) usleep(1200 * 1000);
  MPI_Bcast(&value, 1, MPI_INT, 0, comm);
  CHECK(value == 42);
}

/* The library's own I/O code makes collectives through the same names as the program. */
static void file_io(void) {
  MPI_File file;
  int back = -1, mode = MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE;
  CHECK(MPI_File_open(MPI_COMM_WORLD, "ranks.bin", mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
  MPI_File_write_at_all(file, world_rank * sizeof(int), &world_rank, 1, MPI_INT, MPI_STATUS_IGNORE);
  MPI_File_sync(file);
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_File_sync(file);
  MPI_File_read_at_all(file, 0, &back, 1, MPI_INT, MPI_STATUS_IGNORE);
  CHECK(back == 0 && MPI_File_close(&file) == MPI_SUCCESS);
}

/* A program may trap on these exceptions, so oxccl's cost models must raise none. */
static void float_traps(void) {
  feclearexcept(FE_ALL_EXCEPT);
  feenableexcept(FE_DIVBYZERO | FE_INVALID | FE_OVERFLOW);
  int all[64] = {0}, counts[8] = {0};
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Bcast(all, 0, MPI_INT, 0, MPI_COMM_WORLD);
  MPI_Alltoall(MPI_IN_PLACE, 1, MPI_INT, all, 1, MPI_INT, MPI_COMM_WORLD);
  MPI_Alltoallv(MPI_IN_PLACE, counts, counts, MPI_INT, all, counts, counts, MPI_INT,
                MPI_COMM_WORLD);
  check_sum(MPI_COMM_WORLD, 1);
  CHECK(!fetestexcept(FE_DIVBYZERO | FE_INVALID | FE_OVERFLOW));
  fedisableexcept(FE_ALL_EXCEPT);
}

static void one_sum(void) { check_sum(MPI_COMM_WORLD, 1); }

static void one_barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

MAIN(CASE(constructors), CASE(independence), CASE(abandoned_broadcast), CASE(many), CASE(threads),
     CASE(callbacks), CASE(early_root), CASE(file_io), CASE(float_traps), CASE(one_sum),
     CASE(one_barrier))
