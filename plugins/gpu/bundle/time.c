/* Times a checked all-reduce of floats in any library with NCCL's API, eagerly and in a graph.
 *
 *   time LIBRARY RANKS threads|processes LARGEST_BYTES
 *   time version LIBRARY
 *   time gpus
 *
 * The ranks take the GPUs in turn. A figure is the slowest rank's time for a run of calls, from the
 * first launch until the stream is idle, divided by the number of calls. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_RANKS = 64, MAX_CALLS = 200, CHUNK_FLOATS = 1 << 18 };
/* A run has as many calls as take about this long. */
static const double RUN_SECONDS = 0.02;

#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), _exit(1))

/* Calls a function of the driver, all of whose arguments here fit a register. */
#define CUDA(name, ...) call_driver(#name, (size_t[4]){__VA_ARGS__})

/* Calls a function of the library. Each place looks it up once, so that no lookup is timed. */
#define NCCL(name, ...)                                                                            \
  do {                                                                                             \
    static _Thread_local __typeof__(name) *function;                                               \
    if (!function) *(void **)&function = find(library, #name);                                     \
    ncclResult_t result = function(__VA_ARGS__);                                                   \
    if (result != ncclSuccess) fail_in_library(#name, result);                                     \
  } while (0)

static void *driver, *library;
static int ranks;
static size_t largest;

/* What the ranks share, whether they are threads or processes. */
static struct {
  pthread_barrier_t barrier;
  ncclUniqueId id;
  double seconds[MAX_RANKS];
} *shared;

struct rank {
  int number;
  ncclComm_t comm;
  size_t stream, input, output;
};

static void *open_library(const char *path) {
  void *opened = dlopen(path, RTLD_NOW);
  if (!opened) FAIL("%s", dlerror());
  return opened;
}

static void *find(void *in, const char *name) {
  void *symbol = dlsym(in, name);
  if (!symbol) FAIL("%s", dlerror());
  return symbol;
}

static void call_driver(const char *name, const size_t arguments[4]) {
  int (*function)(size_t, size_t, size_t, size_t);
  *(void **)&function = find(driver, name);
  int status = function(arguments[0], arguments[1], arguments[2], arguments[3]);
  if (status) FAIL("%s failed with error %d", name, status);
}

static void fail_in_library(const char *name, ncclResult_t result) {
  __typeof__(ncclGetLastError) *last_error;
  *(void **)&last_error = find(library, "ncclGetLastError");
  FAIL("%s failed with error %d: %s", name, result, last_error(NULL));
}

static int count_gpus(void) {
  int count;
  CUDA(cuInit, 0);
  CUDA(cuDeviceGetCount, (size_t)&count);
  return count;
}

static int version(void) {
  int code;
  NCCL(ncclGetVersion, &code);
  return code;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static void barrier(void) { pthread_barrier_wait(&shared->barrier); }

/* Allocates everything before any call, because allocating waits for other threads' kernels. */
static struct rank join(int number) {
  struct rank rank = {.number = number};
  size_t context;
  CUDA(cuDevicePrimaryCtxRetain, (size_t)&context, number % count_gpus());
  CUDA(cuCtxSetCurrent, context);
  CUDA(cuStreamCreate, (size_t)&rank.stream, 1);
  CUDA(cuMemAlloc_v2, (size_t)&rank.input, largest);
  CUDA(cuMemAlloc_v2, (size_t)&rank.output, largest);

  size_t chunk = CHUNK_FLOATS * sizeof(float);
  float *values = malloc(chunk);
  if (!values) FAIL("out of memory");
  for (int at = 0; at < CHUNK_FLOATS; at++) values[at] = number + 1;
  for (size_t at = 0; at < largest; at += chunk) {
    size_t bytes = largest - at < chunk ? largest - at : chunk;
    CUDA(cuMemcpyHtoDAsync_v2, rank.input + at, (size_t)values, bytes, rank.stream);
  }
  CUDA(cuStreamSynchronize, rank.stream);
  free(values);

  if (number == 0) NCCL(ncclGetUniqueId, &shared->id);
  barrier();
  NCCL(ncclCommInitRank, &rank.comm, ranks, shared->id, number);
  barrier();
  return rank;
}

static void enqueue(const struct rank *rank, size_t bytes, int calls) {
  for (int call = 0; call < calls; call++)
    NCCL(ncclAllReduce, (void *)rank->input, (void *)rank->output, bytes / sizeof(float), ncclFloat,
         ncclSum, rank->comm, (cudaStream_t)rank->stream);
}

/* Fails unless the output's first, middle and last elements are the sum. */
static void check_output(const struct rank *rank, size_t bytes) {
  size_t count = bytes / sizeof(float), places[] = {0, count / 2, count - 1};
  for (int index = 0; index < 3; index++) {
    float found;
    size_t address = rank->output + places[index] * sizeof found;
    CUDA(cuMemcpyDtoHAsync_v2, (size_t)&found, address, sizeof found, rank->stream);
    CUDA(cuStreamSynchronize, rank->stream);
    if (found != ranks * (ranks + 1) / 2)
      FAIL("element %zu of %zu on rank %d is %g", places[index], count, rank->number, found);
  }
}

/* The seconds for each of `calls` calls, which are those of `graph` unless that is 0. */
static double measure(const struct rank *rank, size_t bytes, int calls, size_t graph) {
  CUDA(cuMemsetD8Async, rank->output, 0, bytes, rank->stream);
  CUDA(cuStreamSynchronize, rank->stream);
  barrier();
  double start = now(), slowest = 0;
  if (graph) CUDA(cuGraphLaunch, graph, rank->stream);
  else enqueue(rank, bytes, calls);
  CUDA(cuStreamSynchronize, rank->stream);
  shared->seconds[rank->number] = now() - start;
  barrier();
  for (int other = 0; other < ranks; other++)
    if (shared->seconds[other] > slowest) slowest = shared->seconds[other];
  check_output(rank, bytes);
  barrier();
  return slowest / calls;
}

/* The second of two launches counts, because the first also uploads the graph. */
static double measure_graph(const struct rank *rank, size_t bytes, int calls) {
  enum { CAPTURE_MODE_THREAD_LOCAL = 1 };
  size_t graph, executable;
  CUDA(cuStreamBeginCapture_v2, rank->stream, CAPTURE_MODE_THREAD_LOCAL);
  enqueue(rank, bytes, calls);
  CUDA(cuStreamEndCapture, rank->stream, (size_t)&graph);
  CUDA(cuGraphInstantiateWithFlags, (size_t)&executable, graph, 0);
  measure(rank, bytes, calls, executable);
  double seconds = measure(rank, bytes, calls, executable);
  CUDA(cuGraphExecDestroy, executable);
  CUDA(cuGraphDestroy, graph);
  return seconds;
}

static void *run_rank(void *number) {
  struct rank rank = join((size_t)number);
  if (rank.number == 0) {
    printf("version %d, %d ranks, %d GPUs\n", version(), ranks, count_gpus());
    printf("%10s %6s %11s %9s %11s %9s\n", "bytes", "calls", "eager us", "bus GB/s", "graph us",
           "bus GB/s");
  }
  for (size_t bytes = 8;; bytes = 8 * bytes < largest ? 8 * bytes : largest) {
    /* The first call of a size may plan or connect. The next two choose the number of calls. */
    measure(&rank, bytes, 1, 0);
    double fit = RUN_SECONDS / measure(&rank, bytes, 2, 0);
    int calls = fit < 2 ? 2 : fit > MAX_CALLS ? MAX_CALLS : fit;
    double eager = measure(&rank, bytes, calls, 0), graph = measure_graph(&rank, bytes, calls);
    double gigabytes = 1e-9 * bytes * 2 * (ranks - 1) / ranks;
    if (rank.number == 0)
      printf("%10zu %6d %11.2f %9.2f %11.2f %9.2f\n", bytes, calls, eager * 1e6, gigabytes / eager,
             graph * 1e6, gigabytes / graph);
    if (bytes == largest) break;
  }
  barrier();
  NCCL(ncclCommDestroy, rank.comm);
  barrier();
  return NULL;
}

static void run_threads(void) {
  pthread_t threads[MAX_RANKS];
  for (size_t rank = 0; rank < (size_t)ranks; rank++)
    if (pthread_create(&threads[rank], NULL, run_rank, (void *)rank)) FAIL("cannot start a thread");
  for (int rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
}

/* The first rank to fail ends this process, and with it the other ranks. */
static void run_processes(void) {
  for (size_t rank = 0; rank < (size_t)ranks; rank++) {
    pid_t child = fork();
    if (child < 0) FAIL("cannot start a process");
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      run_rank((void *)rank);
      _exit(0);
    }
  }
  for (int status; wait(&status) > 0;)
    if (status) FAIL("a rank ended with wait status %d", status);
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  driver = open_library("libcuda.so.1");
  if (argc == 2 && !strcmp(argv[1], "gpus")) return printf("%d\n", count_gpus()) < 0;
  if (argc == 3 && !strcmp(argv[1], "version")) {
    library = open_library(argv[2]);
    return printf("%d\n", version()) < 0;
  }

  bool in_threads = argc == 5 && !strcmp(argv[3], "threads");
  if (!in_threads && (argc != 5 || strcmp(argv[3], "processes")))
    FAIL("usage: time LIBRARY RANKS threads|processes LARGEST_BYTES | version LIBRARY | gpus");
  ranks = atoi(argv[2]);
  largest = strtoull(argv[4], NULL, 10);
  if (ranks < 1 || ranks > MAX_RANKS) FAIL("the ranks must be 1 to %d, not %s", MAX_RANKS, argv[2]);
  if (largest < 8 || largest % 4) FAIL("the size must be a multiple of 4 from 8, not %s", argv[4]);
  library = open_library(argv[1]);

  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) FAIL("out of memory");
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->barrier, &attributes, ranks);
  if (in_threads) run_threads();
  else run_processes();
  return 0;
}
