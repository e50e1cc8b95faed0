/* Cases in which the program replaces a function that the library exports or calls. */

#include "harness.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>

/* A profiler's wrapper. */
ncclResult_t pncclBroadcast(const void *, void *, size_t, ncclDataType_t, int, ncclComm_t,
                            cudaStream_t);
static int broadcasts;

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  CHECK(++broadcasts == 1);
  return pncclBroadcast(input, output, count, type, root, comm, stream);
}

static void a_profiler_reaches_the_library_through_its_alias(void) {
  ncclComm_t comm;
  int input = 7, output = 0;
  OK(ncclCommInitAll(&comm, 1, NULL));
  OK(ncclBroadcast(&input, &output, 1, ncclInt, 0, comm, NULL));
  OK(ncclBcast(&input, 1, ncclInt, 0, comm, NULL));
  CHECK(output == 7 && broadcasts == 1);
  OK(ncclCommDestroy(comm));
}

static void a_function_with_nothing_behind_it_says_why(void) {
  ncclResult_t (*signal_peer)(void), (*put)(void);
  *(void **)&signal_peer = dlsym(RTLD_DEFAULT, "pncclSignal");
  *(void **)&put = dlsym(RTLD_DEFAULT, "ncclPutSignal");
  FAILS(signal_peer(), ncclInvalidUsage, "ncclSignal: oxccl has no one-sided calls");
  OK(ncclGroupStart());
  FAILS(put(), ncclInvalidUsage, "no one-sided calls");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "ncclPutSignal");
}

/* On a thread that is hurried, the clock gains a second each time that it is read. */
static _Thread_local int is_hurried;
static _Atomic long seconds_gained;

int clock_gettime(clockid_t clock, struct timespec *now) {
  const int status = syscall(SYS_clock_gettime, clock, now);
  if (is_hurried) now->tv_sec += ++seconds_gained;
  return status;
}

/* The library reads the clock a few times for each second that it counts. */
enum { WELL_PAST_TEN_MINUTES = 2400 };

static void *come_late(void *comm) {
  int data = 2;
  while (seconds_gained < WELL_PAST_TEN_MINUTES) usleep(1000);
  OK(ncclAllReduce(&data, &data, 1, ncclInt, ncclSum, comm, NULL));
  return NULL;
}

static void a_late_rank_is_reported_and_waited_for(void) {
  ncclComm_t comms[2];
  pthread_t late;
  FILE *said = tmpfile();
  char text[1024] = "";
  int data = 1, standard_error = dup(2);
  unsetenv("OXCCL_TIMEOUT");
  OK(ncclCommInitAll(comms, 2, NULL));
  CHECK(!pthread_create(&late, NULL, come_late, comms[1]));

  dup2(fileno(said), 2);
  is_hurried = 1;
  const ncclResult_t result = ncclAllReduce(&data, &data, 1, ncclInt, ncclSum, comms[0], NULL);
  is_hurried = 0;
  dup2(standard_error, 2);
  OK(result);
  CHECK(data == 3 && !pthread_join(late, NULL));
  CHECK(pread(fileno(said), text, sizeof text - 1, 0) > 0);
  CHECK(strstr(text, "no progress for 30s") && strstr(text, "waiting for rank 1"));
}

MAIN(TEST(a_profiler_reaches_the_library_through_its_alias),
     TEST(a_function_with_nothing_behind_it_says_why), TEST(a_late_rank_is_reported_and_waited_for))
