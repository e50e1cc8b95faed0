/* Suspending, growing, finalizing and launch events, on GPUs. */

#include "driver.h"

/* The largest allocation that the current GPU has room for. */
static size_t free_bytes(void) {
  size_t fits = 0, address;
  for (size_t step = (size_t)1 << 40; step > 0; step /= 2) {
    if (call_driver("cuMemAlloc_v2", (size_t[4]){(size_t)&address, fits + step})) continue;
    CUDA(cuMemFree_v2, address);
    fits += step;
  }
  return fits;
}

static void check_stats(ncclComm_t comm, uint64_t suspendable, uint64_t persistent, int suspended) {
  CHECK(memory_stat(comm, ncclStatGpuMemSuspend) == suspendable);
  CHECK(memory_stat(comm, ncclStatGpuMemPersist) == persistent);
  CHECK(memory_stat(comm, ncclStatGpuMemTotal) == suspendable + persistent);
  CHECK(memory_stat(comm, ncclStatGpuMemSuspended) == (uint64_t)suspended);
}

static void suspending_frees_what_the_statistics_say(void) {
  ncclComm_t comms[2];
  cudaStream_t streams[2];
  int *data[2];
  OK(ncclCommInitAll(comms, 2, NULL));
  for (int rank = 0; rank < 2; rank++) data[rank] = counting(1, streams[rank] = use_gpu(rank));
  const size_t total = memory_stat(comms[1], ncclStatGpuMemTotal), room = free_bytes();
  CHECK(total > 0);
  for (int step = 2; step <= 8; step *= 2) {
    check_stats(comms[1], total, 0, 0);
    CHECK(free_bytes() == room);
    /* Suspending waits for this call. */
    OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++)
      OK(ncclAllReduce(data[rank], data[rank], COUNT, ncclInt, ncclSum, comms[rank], streams[rank]));
    if (step > 2) {
      /* In the first turn it is even in the same group. */
      OK(ncclGroupEnd());
      OK(ncclGroupStart());
    }
    for (int rank = 0; rank < 2; rank++) OK(ncclCommSuspend(comms[rank], NCCL_SUSPEND_MEM));
    OK(ncclGroupEnd());
    check_counts(data[1], step, streams[1]);
    check_stats(comms[1], 0, 0, 1);
    /* The statistics leave out the few words that the GPU's plugin allocates for itself. */
    const size_t freed = free_bytes() - room;
    CHECK(freed >= total && freed < total + total / 100);

    /* With its memory taken, resuming fails on every rank, and can be tried again. */
    size_t taken;
    CUDA(cuMemAlloc_v2, (size_t)&taken, room + freed);
    for (int has_room = 0; has_room < 2; has_room++) {
      OK(ncclGroupStart());
      for (int rank = 0; rank < 2; rank++) OK(ncclCommResume(comms[rank]));
      if (has_room) {
        OK(ncclGroupEnd());
      } else {
        FAILS(ncclGroupEnd(), ncclUnhandledCudaError, "out of memory");
        check_stats(comms[0], 0, 0, 1);
        CUDA(cuMemFree_v2, taken);
      }
    }
  }
  for (int rank = 0; rank < 2; rank++) OK(ncclCommDestroy(comms[rank]));
}

/* Rank 0 has no GPU. */
static void resuming_rank(ncclUniqueId id, int rank, int size) {
  int host[COUNT];
  for (int at = 0; at < COUNT; at++) host[at] = at;
  if (rank == 0) unsetenv("OXCCL_PLUGIN_PATH");
  cudaStream_t stream = rank ? use_gpu(rank) : NULL;
  ncclComm_t comm = joined(id, rank, size);
  int *data = rank ? counting(1, stream) : host;
  for (int turn = 0; turn < 2; turn++) {
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    check_stats(comm, 0, 0, 1);
    FAILS(ncclBcast(data, 1, ncclInt, 0, comm, stream), ncclInvalidUsage, "comm is suspended");
    OK(ncclCommResume(comm));
    OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream));
  }
  if (rank) check_counts(data, 9, stream);
  else CHECK(host[7] == 63);
  OK(ncclCommDestroy(comm));
}

static void processes_resume_with_and_without_gpus(void) { fork_ranks(3, -1, resuming_rank); }

/* Only rank 0 has a graph. Rank 1 makes the matching calls directly. */
static void replaying_rank(ncclUniqueId id, int rank, int size) {
  cudaStream_t stream = use_gpu(rank);
  ncclComm_t comm = joined(id, rank, size), other;
  OK(ncclCommSplit(comm, 0, 0, &other, NULL));
  int *in = counting(rank + 1, stream), *out = counting(0, stream);
  const uint64_t total = memory_stat(comm, ncclStatGpuMemTotal);
  size_t graph, replay;
  if (rank == 0) {
    CUDA(cuStreamBeginCapture_v2, (size_t)stream, 0);
    OK(ncclAllReduce(in, out, COUNT, ncclInt, ncclSum, comm, stream));
    CUDA(cuStreamEndCapture, (size_t)stream, (size_t)&graph);
    CUDA(cuGraphInstantiateWithFlags, (size_t)&replay, graph, 0);
    check_stats(comm, 0, total, 0);
  }

  /* The graph also keeps another communicator's memory from being freed. */
  const size_t room = free_bytes();
  const ncclComm_t both[] = {comm, other};
  for (int at = 0; at < 2; at++) {
    OK(ncclCommSuspend(both[at], NCCL_SUSPEND_MEM));
    check_stats(both[at], 0, total, 1);
    OK(ncclCommResume(both[at]));
  }
  CHECK(free_bytes() == room);
  if (rank == 0) CUDA(cuGraphLaunch, replay, (size_t)stream);
  else OK(ncclAllReduce(in, out, COUNT, ncclInt, ncclSum, comm, stream));
  check_counts(out, 3, stream);

  if (rank == 0) {
    CUDA(cuGraphExecDestroy, replay);
    CUDA(cuGraphDestroy, graph);
    /* A driver releases a graph's objects on a thread of its own. */
    while (memory_stat(comm, ncclStatGpuMemPersist)) usleep(1000);
  }
  OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
  check_stats(comm, 0, 0, 1);
  OK(ncclCommDestroy(other));
  OK(ncclCommDestroy(comm));
}

static void a_graph_keeps_the_memory_and_replays_after_a_resume(void) {
  fork_ranks(2, -1, replaying_rank);
}

static void a_grown_communicator_keeps_its_gpus(void) {
  ncclComm_t comm, grown[2];
  ncclUniqueId id;
  cudaStream_t streams[2];
  int *data[2];
  OK(ncclCommInitAll(&comm, 1, (int[]){2}));
  for (int rank = 0; rank < 2; rank++) data[rank] = counting(1, streams[rank] = use_gpu(2 - rank));
  OK(ncclCommGetUniqueId(comm, &id));
  OK(ncclGroupStart());
  OK(ncclCommGrow(comm, 2, &id, -1, &grown[0], NULL));
  OK(ncclCommGrow(NULL, 2, &id, 1, &grown[1], NULL));
  OK(ncclGroupEnd());
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) {
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    OK(ncclCommQueryProperties(grown[rank], &properties));
    CHECK(properties.cudaDev == 2 - rank);
    OK(ncclAllReduce(data[rank], data[rank], COUNT, ncclInt, ncclSum, grown[rank], streams[rank]));
  }
  OK(ncclGroupEnd());
  check_counts(data[1], 2, streams[1]);
}

static void finalizing_and_revoking_need_not_block(void) {
  cudaStream_t stream = use_gpu(0);
  int *in = counting(1, stream), *out = counting(0, stream);
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  for (int revokes = 0; revokes < 2; revokes++) {
    ncclComm_t comm;
    ncclResult_t state;
    CHECK(ncclCommInitAll(&comm, 1, NULL) == ncclInProgress);
    OK(after(ncclInProgress, comm));
    _Atomic size_t *flag = hold(stream);
    OK(ncclAllReduce(in, out, COUNT, ncclInt, ncclSum, comm, stream));
    CHECK((revokes ? ncclCommRevoke(comm, 0) : ncclCommFinalize(comm)) == ncclInProgress);
    OK(ncclCommGetAsyncError(comm, &state));
    CHECK(state == ncclInProgress);
    *flag = 1;
    OK(after(ncclInProgress, comm));
    if (!revokes) check_counts(out, 1, stream);
    OK(ncclCommDestroy(comm));
  }
}

static void a_launch_event_follows_the_stream_and_not_the_peers(void) {
  ncclComm_t comms[2];
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  size_t before, current;
  OK(ncclCommInitAll(comms, 2, NULL));
  int *data[2] = {counting(1, use_gpu(0))};
  CUDA(cuEventCreate, (size_t)&config.launchCompletionEvent, 2);
  const size_t event = (size_t)config.launchCompletionEvent;
  _Atomic size_t *flag = hold(NULL);

  /* The call is on the default stream of a GPU that is not current. */
  cudaStream_t stream = use_gpu(1);
  data[1] = counting(2, stream);
  CUDA(cuCtxGetCurrent, (size_t)&before);
  OK(ncclAllReduceConfig(data[0], data[0], COUNT, ncclInt, ncclSum, comms[0], NULL, &config));
  CUDA(cuCtxGetCurrent, (size_t)&current);
  CHECK(current == before);
  CHECK(call_driver("cuEventQuery", (size_t[4]){event}) == NOT_READY);
  *flag = 1;
  CUDA(cuEventSynchronize, event);
  OK(ncclAllReduce(data[1], data[1], COUNT, ncclInt, ncclSum, comms[1], stream));
  check_counts(data[1], 3, stream);
}

/* The bytes that a broadcast from rank 0 makes this rank's GPU load from its peer's. */
static uint64_t peer_loads(int *data, size_t bytes, ncclComm_t comm, int gpu, cudaStream_t stream) {
  uint64_t before[6], after[6];
  call_driver("oxccl_test_traffic", (size_t[4]){gpu, (size_t)before});
  OK(ncclBroadcast(data, data, bytes, ncclChar, 0, comm, stream));
  CUDA(cuStreamSynchronize, (size_t)stream);
  call_driver("oxccl_test_traffic", (size_t[4]){gpu, (size_t)after});
  return after[2] - before[2];
}

static void registering_rank(ncclUniqueId id, int rank, int size) {
  enum { LARGE = 1 << 20 };
  cudaStream_t stream = use_gpu(rank);
  ncclComm_t comm = joined(id, rank, size);
  int *data;
  void *handle;
  OK(ncclMemAlloc((void **)&data, LARGE));
  CHECK(peer_loads(data, LARGE, comm, rank, stream) == 0);
  OK(ncclCommRegister(comm, data, LARGE, &handle));
  for (int turn = 0; turn < 2; turn++) {
    CHECK(peer_loads(data, LARGE, comm, rank, stream) == (rank ? LARGE : 0));
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    OK(ncclCommResume(comm));
  }
  CHECK(peer_loads(data, LARGE, comm, rank, stream) == (rank ? LARGE : 0));
  /* The mock driver aborts if the peer still maps the buffer. */
  OK(ncclCommDeregister(comm, handle));
  OK(ncclMemFree(data));
  OK(ncclCommDestroy(comm));
}

static void a_registered_buffer_is_read_in_place_even_after_a_resume(void) {
  fork_ranks(2, -1, registering_rank);
}

MAIN(TEST(suspending_frees_what_the_statistics_say), TEST(processes_resume_with_and_without_gpus),
     TEST(a_graph_keeps_the_memory_and_replays_after_a_resume),
     TEST(a_grown_communicator_keeps_its_gpus), TEST(finalizing_and_revoking_need_not_block),
     TEST(a_registered_buffer_is_read_in_place_even_after_a_resume),
     TEST(a_launch_event_follows_the_stream_and_not_the_peers))
