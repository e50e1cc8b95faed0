/* librccl on an AMD GPU's memory, through HIP. Needs two GPUs. */

#define _GNU_SOURCE
#include <rccl/rccl.h>

#include "harness.h"

#include <dlfcn.h>

/* Calls a function of HIP, all of whose arguments here fit a register. */
#define HIP(name, ...) CHECK(!call_hip(#name, (size_t[4]){__VA_ARGS__}))

static int call_hip(const char *name, const size_t arguments[4]) {
  int (*function)(size_t, size_t, size_t, size_t);
  *(void **)&function = dlsym(dlopen("libamdhip64.so.7", RTLD_NOW), name);
  CHECK(function);
  return function(arguments[0], arguments[1], arguments[2], arguments[3]);
}

static void exchanging_rank(ncclUniqueId id, int rank, int size) {
  const size_t ones[] = {1, 1}, forwards[] = {0, 1}, backwards[] = {1, 0};
  int host[2] = {10 * rank + 1, 10 * rank + 2}, *in, *out, gpu;
  hipStream_t stream;
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  HIP(hipSetDevice, rank);
  HIP(hipStreamCreateWithFlags, (size_t)&stream, 1);
  HIP(hipEventCreateWithFlags, (size_t)&config.launchCompletionEvent, 2);
  HIP(hipMalloc, (size_t)&in, sizeof host);
  HIP(hipMalloc, (size_t)&out, sizeof host);
  HIP(hipMemcpyHtoDAsync, (size_t)in, (size_t)host, sizeof host, (size_t)stream);

  /* Where CUDA's driver is installed too, the rank still takes HIP's current GPU. */
  ncclComm_t comm = joined(id, rank, size);
  OK(ncclCommCuDevice(comm, &gpu));
  CHECK(gpu == rank);
  OK(ncclAlltoAllv(in, ones, forwards, out, ones, backwards, ncclInt, comm, stream));
  OK(ncclAllReduceConfig(out, out, 2, ncclInt, ncclSum, comm, stream, &config));
  HIP(hipEventSynchronize, (size_t)config.launchCompletionEvent);
  HIP(hipMemcpyDtoHAsync, (size_t)host, (size_t)out, sizeof host, (size_t)stream);
  HIP(hipStreamSynchronize, (size_t)stream);
  CHECK(host[0] == 11 + 12 && host[1] == 1 + 2);
  OK(ncclCommDestroy(comm));
}

static void calls_run_on_hips_gpus(void) { fork_ranks(2, -1, exchanging_rank); }

MAIN(TEST(calls_run_on_hips_gpus))
