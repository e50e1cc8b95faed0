/* What the test programs share. Each names its cases in a table, and runs those in its arguments.
   Expected values are computed here, and never taken from the MPI library. */

#define _GNU_SOURCE
#include <fenv.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof(array)[0]))

static int world_rank, world_size;

/* What the program is trying, for the message of a failed check. */
static _Thread_local char trying[200];
#define TRYING(...) snprintf(trying, sizeof trying, __VA_ARGS__)

#define CHECK(condition)                                                                           \
  do {                                                                                             \
    if (!(condition)) {                                                                            \
      fprintf(stderr, "rank %d: %s:%d: %s (%s)\n", world_rank, __FILE__, __LINE__, #condition,     \
              trying);                                                                             \
      _exit(1);                                                                                    \
    }                                                                                              \
  } while (0)

static inline int rank_in(MPI_Comm comm) {
  int rank;
  MPI_Comm_rank(comm, &rank);
  return rank;
}

static inline int size_of(MPI_Comm comm) {
  int size;
  MPI_Comm_size(comm, &size);
  return size;
}

/* One all-reduce, whose result depends on `salt`. */
static inline void check_sum(MPI_Comm comm, int salt) {
  int size = size_of(comm), value = salt + rank_in(comm), sum = 0;
  CHECK(MPI_Allreduce(&value, &sum, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS);
  CHECK(sum == size * salt + size * (size - 1) / 2);
}

struct test_case {
  const char *name;
  void (*run)(void);
};

static inline int run_cases(int argc, char **argv, const struct test_case *cases, int count) {
  int provided;
  if (argc > 1 && strcmp(argv[1], "threads") == 0) {
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    CHECK(provided == MPI_THREAD_MULTIPLE);
  } else {
    MPI_Init(&argc, &argv);
  }
  world_rank = rank_in(MPI_COMM_WORLD);
  world_size = size_of(MPI_COMM_WORLD);
  for (int argument = 1; argument < argc; argument++) {
    int index = 0;
    while (index < count && strcmp(cases[index].name, argv[argument]) != 0) index++;
    CHECK(index < count);
    cases[index].run();
  }
  MPI_Finalize();
  return 0;
}

#define CASE(name) {#name, name}
#define MAIN(...)                                                                                  \
  int main(int argc, char **argv) {                                                                \
    static const struct test_case cases[] = {__VA_ARGS__};                                         \
    return run_cases(argc, argv, cases, LENGTH(cases));                                            \
  }
