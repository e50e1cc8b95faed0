/* Calls on a GPU's memory, through CUDA's driver. Some cases need two GPUs. */

#include "driver.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static void both_memories_rank(ncclUniqueId id, int rank, int size) {
  cudaStream_t stream = use_gpu(0);
  ncclComm_t comm = joined(id, rank, size), reversed;
  int *in = counting(rank + 1, stream), *out = counting(0, stream), host[COUNT];
  size_t graph, replay;

  OK(ncclAllReduce(in, out, COUNT, ncclInt, ncclSum, comm, stream));
  check_counts(out, 3, stream);
  check_works(comm, rank, size);
  FAILS(ncclAllReduce(in, host, COUNT, ncclInt, ncclSum, comm, stream), ncclInvalidArgument,
        "not memory of");

  OK(ncclCommSplit(comm, 0, -rank, &reversed, NULL));
  OK(ncclGroupStart());
  OK(ncclSend(in, COUNT, ncclInt, rank, reversed, stream));
  OK(ncclRecv(out, COUNT, ncclInt, rank, reversed, stream));
  OK(ncclGroupEnd());
  check_counts(out, 2 - rank, stream);
  OK(ncclCommDestroy(reversed));

  CUDA(cuStreamBeginCapture_v2, (size_t)stream, 0);
  OK(ncclAllReduce(in, in, COUNT, ncclInt, ncclSum, comm, stream));
  CUDA(cuStreamEndCapture, (size_t)stream, (size_t)&graph);
  CUDA(cuGraphInstantiateWithFlags, (size_t)&replay, graph, 0);
  for (int launch = 0; launch < 3; launch++) CUDA(cuGraphLaunch, replay, (size_t)stream);
  check_counts(in, 12, stream);
  CUDA(cuGraphExecDestroy, replay);
  CUDA(cuGraphDestroy, graph);
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));
  OK(ncclMemFree(in));
}

static void both_memories(void) { fork_ranks(2, -1, both_memories_rank); }

static void every_kind_of_memory_rank(ncclUniqueId id, int rank, int size) {
  int *kinds[3], *in_graph, host[COUNT];
  use_gpu(1);
  CUDA(cuMemAllocManaged, (size_t)&kinds[0], BYTES, 1);
  cudaStream_t stream = use_gpu(0);
  CUDA(cuMemAllocAsync, (size_t)&kinds[1], BYTES, (size_t)stream);
  kinds[2] = pinned();
  ncclComm_t comm = joined(id, rank, size);
  int *in = counting(rank + 1, stream), *out = counting(0, stream);

  /* Each pair of kinds. A call that ignored the stream would add what was there before. */
  for (int turn = 0; turn < 9; turn++) {
    int *data = kinds[rank ? turn / 3 : turn % 3];
    _Atomic size_t *flag = hold(stream);
    OK(ncclAllReduce(in, data, COUNT, ncclInt, ncclSum, comm, stream));
    OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream));
    OK(ncclAllReduce(data, out, COUNT, ncclInt, ncclSum, comm, stream));
    *flag = 1;
    check_counts(out, 12, stream);
  }
  CHECK(kinds[0][7] == 42 && kinds[2][7] == 42);

  /* Other ranks would see only the pinned buffer, and so wait on their GPUs for a root on the host. */
  FAILS(ncclReduce(kinds[2], host, COUNT, ncclInt, ncclSum, rank, comm, stream),
        ncclInvalidArgument, "or pinned");

  CUDA(cuStreamBeginCapture_v2, (size_t)stream, 0);
  CUDA(cuMemAllocAsync, (size_t)&in_graph, BYTES, (size_t)stream);
  OK(ncclAllReduce(in, in_graph, COUNT, ncclInt, ncclSum, comm, stream));
  OK(ncclAllReduce(in_graph, in_graph, COUNT, ncclInt, ncclSum, comm, stream));
  FAILS(ncclAllReduce(in_graph, host, COUNT, ncclInt, ncclSum, comm, stream), ncclInvalidArgument,
        "not memory of");
  CUDA(cuGraphLaunch, end_capture(stream), (size_t)stream);
  CUDA(cuStreamSynchronize, (size_t)stream);
  check_counts(in_graph, 6, stream);

  int *elsewhere = counting(0, use_gpu(1));
  FAILS(ncclBcast(elsewhere, 1, ncclInt, 0, comm, stream), ncclInvalidArgument, "but of device 1");
  OK(ncclCommDestroy(comm));
}

static void every_kind_of_memory(void) { fork_ranks(2, -1, every_kind_of_memory_rank); }

static void a_scalar_is_read_as_the_call_runs_rank(ncclUniqueId id, int rank, int size) {
  cudaStream_t stream = use_gpu(0);
  ncclComm_t comm = joined(id, rank, size);
  int *in = counting(1, stream), *out = counting(0, stream), host = 1;
  int *scalar = rank ? pinned() : counting(0, stream);
  ncclRedOp_t op;
  OK(ncclRedOpCreatePreMulSum(&op, scalar, ncclInt, ncclScalarDevice, comm));
  CUDA(cuStreamBeginCapture_v2, (size_t)stream, 0);
  OK(ncclAllReduce(in, out, COUNT, ncclInt, op, comm, stream));
  size_t replay = end_capture(stream);
  for (int factor = 2; factor < 5; factor++) {
    if (rank) *scalar = 10 * factor;
    else CUDA(cuMemcpyHtoDAsync_v2, (size_t)scalar, (size_t)&factor, sizeof factor, (size_t)stream);
    CUDA(cuGraphLaunch, replay, (size_t)stream);
    check_counts(out, 11 * factor, stream);
  }
  OK(ncclRedOpCreatePreMulSum(&op, in, ncclInt, ncclScalarDevice, comm));
  FAILS(ncclAllReduce(&host, &host, 1, ncclInt, op, comm, stream), ncclInvalidArgument, "on a GPU");
  FAILS(ncclRedOpCreatePreMulSum(&op, in, ncclInt, ncclScalarHostImmediate, comm),
        ncclInvalidArgument, "on a GPU");
  OK(ncclCommDestroy(comm));
}

static void a_scalar_is_read_as_the_call_runs(void) {
  fork_ranks(2, -1, a_scalar_is_read_as_the_call_runs_rank);
}

/* Stands for a kernel that writes pageable memory, as one can on some machines. */
struct late_writer {
  _Atomic size_t *flag;
  volatile int value;
};

static void *write_and_release(void *argument) {
  struct late_writer *writer = argument;
  usleep(200000);
  writer->value = 42;
  *writer->flag = 1;
  return NULL;
}

/* A call on pageable memory, by a communicator's only rank, must see what its stream wrote. */
static void check_follows_its_stream(ncclComm_t comm, cudaStream_t stream, bool in_group) {
  struct late_writer writer = {hold(stream), 0};
  pthread_t thread;
  int sum = 0;
  CHECK(!pthread_create(&thread, NULL, write_and_release, &writer));
  if (in_group) OK(ncclGroupStart());
  OK(ncclAllReduce((int *)&writer.value, &sum, 1, ncclInt, ncclSum, comm, stream));
  if (in_group) OK(ncclGroupEnd());
  CHECK(sum == 42);
  CHECK(!pthread_join(thread, NULL));
}

static void pageable_memory_follows_its_stream_and_cannot_be_captured(void) {
  cudaStream_t stream = use_gpu(0);
  ncclComm_t comm;
  int host = 1;
  OK(ncclCommInitAll(&comm, 1, NULL));
  check_follows_its_stream(comm, stream, false);
  check_follows_its_stream(comm, stream, true);
  check_follows_its_stream(comm, NULL, false);

  CUDA(cuStreamBeginCapture_v2, (size_t)stream, 0);
  FAILS(ncclBcast(&host, 1, ncclInt, 0, comm, stream), ncclInvalidArgument, "cannot capture");
  OK(ncclGroupStart());
  OK(ncclBcast(&host, 1, ncclInt, 0, comm, stream));
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "cannot capture");
  end_capture(stream);
  check_works(comm, 0, 1);
  OK(ncclCommDestroy(comm));
}

/* A container's filter may deny the reading of other processes' memory. */
static void a_graphs_memory_is_known_in_a_sandbox(void) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}));
  cudaStream_t stream = use_gpu(0);
  ncclComm_t comm;
  int *in = counting(1, stream), *in_graph;
  OK(ncclCommInitAll(&comm, 1, NULL));
  CUDA(cuStreamBeginCapture_v2, (size_t)stream, 0);
  CUDA(cuMemAllocAsync, (size_t)&in_graph, BYTES, (size_t)stream);
  OK(ncclAllReduce(in, in_graph, COUNT, ncclInt, ncclSum, comm, stream));
  CUDA(cuGraphLaunch, end_capture(stream), (size_t)stream);
  CUDA(cuStreamSynchronize, (size_t)stream);
  check_counts(in_graph, 1, stream);
}

/* Through this, each other rank tells rank 0 that its call is on its stream. */
static int enqueued[2];

/* Rank 0 dies, and each survivor ends its failed call in another way. */
static void a_failed_call_holds_its_stream_rank(ncclUniqueId id, int rank, int size) {
  cudaStream_t stream = use_gpu(rank % 4);
  ncclComm_t comm = joined(id, rank, size), rest;
  ncclResult_t state = ncclSuccess;
  int *data = counting(1, stream), others[] = {0, 1, 2, 4};
  char byte = 0;
  if (rank == 0) {
    for (int peer = 1; peer < size; peer++) CHECK(read(enqueued[0], &byte, 1) == 1);
    raise(SIGKILL);
  }
  OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream));
  CHECK(write(enqueued[1], &byte, 1) == 1);
  if (rank == 4) {
    FAILS(ncclCommDestroy(comm), ncclRemoteError, "rank 0");
    CUDA(cuStreamSynchronize, (size_t)stream);
    return;
  }

  /* NCCL's guide takes a stream that has finished for success, before it asks for an error. */
  for (; state == ncclSuccess; usleep(1000)) {
    CHECK(query(stream) == NOT_READY);
    OK(ncclCommGetAsyncError(comm, &state));
  }
  CHECK(state == ncclRemoteError);
  usleep(700000);
  CHECK(query(stream) == NOT_READY);
  if (rank == 1) OK(ncclCommAbort(comm));
  if (rank == 2) OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  if (rank == 3) OK(ncclCommShrink(comm, others, 4, &rest, NULL, NCCL_SHRINK_DEFAULT));
  CUDA(cuStreamSynchronize, (size_t)stream);
  if (rank != 1) OK(ncclCommDestroy(comm));
}

static void a_failed_call_holds_its_stream(void) {
  CHECK(!pipe(enqueued));
  fork_ranks(5, 0, a_failed_call_holds_its_stream_rank);
}

static void a_program_that_never_asks_gets_a_device_error(void) {
  ncclComm_t comms[2];
  setenv("OXCCL_FAILURE_GRACE", "200ms", 1);
  OK(ncclCommInitAll(comms, 2, NULL));
  cudaStream_t stream = use_gpu(0);
  size_t replay = captured_all_reduce(comms[0], stream);
  OK(ncclCommAbort(comms[1]));
  CUDA(cuGraphLaunch, replay, (size_t)stream);
  CHECK(call_driver("cuStreamSynchronize", (size_t[4]){(size_t)stream}) == LAUNCH_FAILED);
}

/* The first to be aborted has its call behind one of the other's, which will never finish. */
static void aborts_in_a_group_do_not_wait_for_each_other(void) {
  ncclComm_t stuck[2], behind[2];
  unsetenv("OXCCL_TIMEOUT");
  OK(ncclCommInitAll(stuck, 2, NULL));
  OK(ncclCommInitAll(behind, 2, NULL));
  cudaStream_t stream = use_gpu(0);
  int *data = counting(1, stream);
  OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, stuck[0], stream));
  OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, behind[0], stream));
  OK(ncclGroupStart());
  OK(ncclCommAbort(behind[0]));
  CHECK(query(stream) == NOT_READY);
  OK(ncclCommAbort(stuck[0]));
  OK(ncclGroupEnd());
  CUDA(cuStreamSynchronize, (size_t)stream);
  OK(ncclCommAbort(stuck[1]));
  OK(ncclCommAbort(behind[1]));
}

/* Both have failed, and the program has asked why, so no grace period would end a deadlock. */
static void failed_communicators_on_one_stream_can_be_ended_in_any_order(void) {
  ncclResult_t (*const endings[])(ncclComm_t) = {ncclCommAbort, ncclCommDestroy};
  for (int way = 0; way < 2; way++) {
    ncclComm_t first[2], behind[2];
    OK(ncclCommInitAll(first, 2, NULL));
    OK(ncclCommInitAll(behind, 2, NULL));
    cudaStream_t stream = use_gpu(0);
    int *data = counting(1, stream);
    OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, first[0], stream));
    OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, behind[0], stream));
    OK(ncclCommAbort(first[1]));
    OK(ncclCommAbort(behind[1]));
    CHECK(after(ncclSuccess, first[0]) == ncclRemoteError);
    CHECK(after(ncclSuccess, behind[0]) == ncclRemoteError);
    OK(endings[way](behind[0]));
    CHECK(query(stream) == NOT_READY);
    OK(endings[way](first[0]));
    CUDA(cuStreamSynchronize, (size_t)stream);
  }
}

static void *release_soon(void *flag) {
  usleep(500000);
  *(_Atomic size_t *)flag = 1;
  return NULL;
}

static void destroy_reports_a_graphs_call_that_failed_before_it_began(void) {
  ncclComm_t comms[2];
  pthread_t thread;
  OK(ncclCommInitAll(comms, 2, NULL));
  cudaStream_t stream = use_gpu(0);
  size_t replay = captured_all_reduce(comms[0], stream);
  _Atomic size_t *flag = hold(stream);
  CUDA(cuGraphLaunch, replay, (size_t)stream);
  CHECK(!pthread_create(&thread, NULL, release_soon, flag));
  OK(ncclCommRevoke(comms[1], NCCL_REVOKE_DEFAULT));
  usleep(200000);
  FAILS(ncclCommDestroy(comms[0]), ncclRemoteError, "rank 1");
  CHECK(!pthread_join(thread, NULL));
  OK(ncclCommDestroy(comms[1]));
}

static void the_plugin_is_missing(void) {
  const char *why = "there is no device plugin \"cuda\"";
  int *data, host = 1;
  ncclComm_t comm;
  ncclRedOp_t op;
  unsetenv("OXCCL_PLUGIN_PATH");
  OK(ncclCommInitAll(&comm, 1, NULL));
  cudaStream_t stream = use_gpu(0);
  CUDA(cuMemAlloc_v2, (size_t)&data, BYTES);
  check_works(comm, 0, 1);
  FAILS(ncclAllReduce(&host, data, 1, ncclInt, ncclSum, comm, NULL), ncclInvalidUsage, why);
  FAILS(ncclAllReduce(data, &host, 1, ncclInt, ncclSum, comm, NULL), ncclInvalidUsage, why);
  FAILS(ncclBcast(pinned(), 1, ncclInt, 0, comm, stream), ncclInvalidUsage, why);
  FAILS(ncclRedOpCreatePreMulSum(&op, data, ncclInt, ncclScalarDevice, comm), ncclInvalidUsage, why);

  /* The host can read these, and would race with the default stream's kernels. */
  CUDA(cuMemAllocManaged, (size_t)&data, BYTES, 1);
  FAILS(ncclBcast(data, 1, ncclInt, 0, comm, NULL), ncclInvalidUsage, why);
  FAILS(ncclBcast(pinned(), 1, ncclInt, 0, comm, NULL), ncclInvalidUsage, why);
  check_follows_its_stream(comm, NULL, false);
  check_works(comm, 0, 1);
  OK(ncclCommDestroy(comm));
}

static void one_thread_drives_two_gpus(void) {
  const int gpus[] = {1, 0};
  ncclComm_t comms[2];
  cudaStream_t streams[2];
  int *data[2], gpu;
  FAILS(ncclCommInitAll(comms, 1, (int[]){99}), ncclInvalidArgument, "no GPU 99");
  OK(ncclCommInitAll(comms, 2, gpus));
  for (int rank = 0; rank < 2; rank++) {
    OK(ncclCommCuDevice(comms[rank], &gpu));
    CHECK(gpu == gpus[rank]);
    data[rank] = counting(rank + 1, streams[rank] = use_gpu(gpu));
  }
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++)
    OK(ncclAllReduce(data[rank], data[rank], COUNT, ncclInt, ncclSum, comms[rank], streams[rank]));
  OK(ncclGroupEnd());
  check_counts(data[1], 3, streams[1]);

  /* The call returns though its peer never comes, and an abort releases its stream. */
  OK(ncclAllReduce(data[1], data[1], COUNT, ncclInt, ncclSum, comms[1], streams[1]));
  OK(ncclCommAbort(comms[1]));
  CUDA(cuStreamSynchronize, (size_t)streams[1]);
  CHECK(after(ncclSuccess, comms[0]) == ncclRemoteError);
  OK(ncclCommAbort(comms[0]));
}

static void one_has_no_gpu_rank(ncclUniqueId id, int rank, int size) {
  int host[COUNT];
  for (int at = 0; at < COUNT; at++) host[at] = at;
  if (rank == 0) unsetenv("OXCCL_PLUGIN_PATH");
  cudaStream_t stream = rank ? use_gpu(1) : NULL;
  ncclComm_t comm = joined(id, rank, size);
  int *data = rank ? counting(2, stream) : host;
  OK(ncclAllReduce(data, data, COUNT, ncclInt, ncclSum, comm, stream));
  if (rank == 0) {
    for (int at = 0; at < COUNT; at++) CHECK(host[at] == 3 * at);
  } else {
    check_counts(data, 3, stream);
    FAILS(ncclBcast(host, 1, ncclInt, 0, comm, NULL), ncclInvalidUsage, "some ranks have no GPU");
  }
  OK(ncclCommDestroy(comm));
}

static void one_has_no_gpu(void) { fork_ranks(2, -1, one_has_no_gpu_rank); }

MAIN(TEST(both_memories), TEST(every_kind_of_memory), TEST(a_scalar_is_read_as_the_call_runs),
     TEST(the_plugin_is_missing), TEST(one_thread_drives_two_gpus), TEST(one_has_no_gpu),
     TEST(pageable_memory_follows_its_stream_and_cannot_be_captured),
     TEST(a_graphs_memory_is_known_in_a_sandbox), TEST(a_failed_call_holds_its_stream),
     TEST(a_program_that_never_asks_gets_a_device_error),
     TEST(aborts_in_a_group_do_not_wait_for_each_other),
     TEST(failed_communicators_on_one_stream_can_be_ended_in_any_order),
     TEST(destroy_reports_a_graphs_call_that_failed_before_it_began))
