/* What the programs that use CUDA's driver share. */

#include "harness.h"

#include <dlfcn.h>
#include <sys/mman.h>

/* Calls a function of the driver, all of whose arguments here fit a register. */
#define CUDA(name, ...) CHECK(!call_driver(#name, (size_t[4]){__VA_ARGS__}))

static inline int call_driver(const char *name, const size_t arguments[4]) {
  int (*function)(size_t, size_t, size_t, size_t);
  *(void **)&function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  CHECK(function);
  return function(arguments[0], arguments[1], arguments[2], arguments[3]);
}

enum { COUNT = 5000, BYTES = COUNT * sizeof(int) };

/* Makes a GPU current, and returns a stream on it. */
static inline cudaStream_t use_gpu(int number) {
  size_t context;
  cudaStream_t stream;
  CUDA(cuInit, 0);
  CUDA(cuDevicePrimaryCtxRetain, (size_t)&context, number);
  CUDA(cuCtxSetCurrent, context);
  CUDA(cuStreamCreate, (size_t)&stream, 1);
  return stream;
}

/* A buffer on the current GPU that counts up in steps of `step`. */
static inline int *counting(int step, cudaStream_t stream) {
  int *buffer, host[COUNT];
  for (int at = 0; at < COUNT; at++) host[at] = at * step;
  OK(ncclMemAlloc((void **)&buffer, BYTES));
  CUDA(cuMemcpyHtoDAsync_v2, (size_t)buffer, (size_t)host, BYTES, (size_t)stream);
  CUDA(cuStreamSynchronize, (size_t)stream);
  return buffer;
}

static inline void check_counts(const int *buffer, int step, cudaStream_t stream) {
  int host[COUNT];
  CUDA(cuMemcpyDtoHAsync_v2, (size_t)host, (size_t)buffer, BYTES, (size_t)stream);
  CUDA(cuStreamSynchronize, (size_t)stream);
  for (int at = 0; at < COUNT; at++) CHECK(host[at] == at * step);
}

/* Host memory that starts as zeros. */
static inline void *pinned(void) {
  void *host = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CUDA(cuMemHostRegister_v2, (size_t)host, BYTES, 3);
  return host;
}

/* Holds the stream's later work until the result is set to 1. */
static inline _Atomic size_t *hold(cudaStream_t stream) {
  size_t address;
  _Atomic size_t *flag = pinned();
  CUDA(cuMemHostGetDevicePointer_v2, (size_t)&address, (size_t)flag, 0);
  CUDA(cuStreamWaitValue64_v2, (size_t)stream, address, 1, 1);
  return flag;
}

static inline size_t end_capture(cudaStream_t stream) {
  size_t graph, replay;
  CUDA(cuStreamEndCapture, (size_t)stream, (size_t)&graph);
  CUDA(cuGraphInstantiateWithFlags, (size_t)&replay, graph, 0);
  return replay;
}

enum { NOT_READY = 600, LAUNCH_FAILED = 719 };

static inline int query(cudaStream_t stream) {
  return call_driver("cuStreamQuery", (size_t[4]){(size_t)stream});
}

static inline size_t captured_all_reduce(ncclComm_t comm, cudaStream_t stream) {
  int *data = counting(1, stream);
  CUDA(cuStreamBeginCapture_v2, (size_t)stream, 0);
  OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream));
  return end_capture(stream);
}
