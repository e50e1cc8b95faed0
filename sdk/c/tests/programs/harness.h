/* What the test programs share. Each names its cases in a table, and runs the one that it is asked for. */

#define _GNU_SOURCE
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
  do {                                                                                             \
    if (!(condition)) {                                                                            \
      fprintf(stderr, "%s:%d: %s\nlatest error: %s\n", __FILE__, __LINE__, #condition,             \
              ncclGetLastError(NULL));                                                             \
      _exit(1);                                                                                    \
    }                                                                                              \
  } while (0)

#define OK(call) CHECK((call) == ncclSuccess)

/* The call gives that result, and its explanation has those words. */
#define FAILS(call, result, words)                                                                 \
  do {                                                                                             \
    CHECK((call) == (result));                                                                     \
    CHECK(strstr(ncclGetLastError(NULL), words));                                                  \
  } while (0)

/* Runs `body` in a process for each rank. All but the one that is `doomed` must succeed. */
static inline void fork_ranks(int size, int doomed, void (*body)(ncclUniqueId, int, int)) {
  ncclUniqueId id;
  pid_t ranks[16];
  OK(ncclGetUniqueId(&id));
  for (int rank = 0; rank < size; rank++) {
    CHECK((ranks[rank] = fork()) >= 0);
    if (ranks[rank] == 0) {
      body(id, rank, size);
      _exit(0);
    }
  }
  for (int rank = 0, status; rank < size; rank++) {
    CHECK(waitpid(ranks[rank], &status, 0) == ranks[rank]);
    CHECK(status == (rank == doomed ? SIGKILL : 0));
  }
}

static inline ncclComm_t joined(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm;
  OK(ncclCommInitRank(&comm, size, id, rank));
  return comm;
}

/* The first state that the communicator has other than `state`. */
static inline ncclResult_t after(ncclResult_t state, ncclComm_t comm) {
  for (ncclResult_t now;; usleep(1000)) {
    OK(ncclCommGetAsyncError(comm, &now));
    if (now != state) return now;
  }
}

/* Checks a communicator's shape, and that it can add. */
static inline void check_works(ncclComm_t comm, int rank, int size) {
  int found, sum = rank + 1;
  OK(ncclCommUserRank(comm, &found));
  CHECK(found == rank);
  OK(ncclCommCount(comm, &found));
  CHECK(found == size);
  OK(ncclAllReduce(&sum, &sum, 1, ncclInt, ncclSum, comm, NULL));
  CHECK(sum == size * (size + 1) / 2);
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
static inline uint64_t memory_stat(ncclComm_t comm, ncclCommMemStat_t stat) {
  uint64_t value;
  OK(ncclCommMemStats(comm, stat, &value));
  return value;
}
#endif

struct test {
  const char *name;
  void (*run)(void);
};

#define TEST(name) {#name, name}

#define MAIN(...)                                                                                  \
  int main(int argc, char **argv) {                                                                \
    static const struct test tests[] = {__VA_ARGS__};                                              \
    for (size_t at = 0; at < sizeof tests / sizeof *tests; at++) {                                 \
      if (argc < 2) {                                                                              \
        puts(tests[at].name);                                                                      \
      } else if (!strcmp(argv[1], tests[at].name)) {                                               \
        tests[at].run();                                                                           \
        return 0;                                                                                  \
      }                                                                                            \
    }                                                                                              \
    return argc >= 2;                                                                              \
  }
