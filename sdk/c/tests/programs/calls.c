/* Every call on host memory. */

#include "harness.h"

#include <stdint.h>

enum { RANKS = 3 };

static int value(int rank, size_t at) { return rank * 1000003 + (int)at; }

static int total(size_t at) { return value(0, at) + value(1, at) + value(2, at); }

/* Runs each collective on blocks of `n`. In place, `in` is `out`. */
static void each_collective(ncclComm_t comm, int rank, size_t n, int *in, int *out) {
  const int root = 1;
  const size_t all = RANKS * n, own = in == out ? rank * n : 0;
#define FILL(from)                                                                                 \
  memset(out, 0xff, all * sizeof *out);                                                            \
  for (size_t at = 0; at + (from) < all; at++) in[at + (from)] = value(rank, at)
#define EACH(count, condition) for (size_t at = 0; at < (count); at++) CHECK(condition)

  FILL(0);
  OK(ncclAllReduce(in, out, n, ncclInt, ncclSum, comm, NULL));
  EACH(n, out[at] == total(at));
  FILL(0);
  OK(ncclReduce(in, rank == root ? out : NULL, n, ncclInt, ncclSum, root, comm, NULL));
  EACH(rank == root ? n : 0, out[at] == total(at));
  FILL(0);
  OK(ncclReduceScatter(in, out + own, n, ncclInt, ncclSum, comm, NULL));
  EACH(n, out[own + at] == total(rank * n + at));
  FILL(0);
  OK(ncclBroadcast(rank == root ? in : NULL, out, n, ncclInt, root, comm, NULL));
  EACH(n, out[at] == value(root, at));
  FILL(0);
  OK(ncclBcast(in, n, ncclInt, root, comm, NULL));
  EACH(n, in[at] == value(root, at));
  FILL(own);
  OK(ncclAllGather(in + own, out, n, ncclInt, comm, NULL));
  EACH(all, out[at] == value(at / n, at % n));
  FILL(0);
  OK(ncclAlltoAll(in, out, n, ncclInt, comm, NULL));
  EACH(all, out[at] == value(at / n, rank * n + at % n));
  FILL(own);
  OK(ncclGather(in + own, rank == root ? out : NULL, n, ncclInt, root, comm, NULL));
  EACH(rank == root ? all : 0, out[at] == value(at / n, at % n));
  FILL(0);
  OK(ncclScatter(rank == root ? in : NULL, out + own, n, ncclInt, root, comm, NULL));
  EACH(n, out[own + at] == value(root, rank * n + at));
}

static void collectives_rank(ncclUniqueId id, int rank, int size) {
  enum { MOST = 70001, BYTES = RANKS * MOST * sizeof(int) };
  ncclComm_t comm = joined(id, rank, size);
  int *plain = malloc(BYTES), *shared;
  void *handle;
  ncclWindow_t window;
  OK(ncclMemAlloc((void **)&shared, BYTES));
  OK(ncclCommRegister(comm, plain, BYTES, &handle));
  OK(ncclCommWindowRegister(comm, shared, BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
  for (size_t n = 0; n <= MOST; n = n == 1 ? MOST : n + 1) {
    each_collective(comm, rank, n, plain, shared);
    each_collective(comm, rank, n, shared, plain);
    each_collective(comm, rank, n, plain, plain);
  }
  OK(ncclCommWindowDeregister(comm, window));
  OK(ncclCommDeregister(comm, handle));
  FAILS(ncclCommDeregister(comm, handle), ncclInvalidArgument, "not registered");
  OK(ncclCommFinalize(comm));
  FAILS(ncclBcast(plain, 1, ncclInt, 0, comm, NULL), ncclInvalidUsage, "finalized");
  OK(ncclCommDestroy(comm));
  OK(ncclMemFree(shared));
  FAILS(ncclMemFree(shared), ncclInvalidArgument, "not from ncclMemAlloc");
}

static void collectives(void) { fork_ranks(RANKS, -1, collectives_rank); }

/* The bits of a small whole number, which may be negative, in each type. */
static uint64_t encode(ncclDataType_t type, int number) {
  static const int exponent_bits[ncclNumTypes] = {[ncclHalf] = 5, 8, 11, 8, 4, 5};
  static const int width[ncclNumTypes] = {8, 8, 32, 32, 64, 64, 16, 32, 64, 16, 8, 8};
  if (!exponent_bits[type]) return (uint64_t)(int64_t)number & (UINT64_MAX >> (64 - width[type]));
  const int fraction = width[type] - 1 - exponent_bits[type], size = abs(number);
  const int power = 31 - __builtin_clz(size), bias = (1 << (exponent_bits[type] - 1)) - 1;
  const uint64_t rest = (uint64_t)(size - (1 << power)) << fraction >> power;
  return (uint64_t)(number < 0) << (width[type] - 1) | (uint64_t)(power + bias) << fraction | rest;
}

static void operators_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm = joined(id, rank, size);
  for (ncclDataType_t type = 0; type < ncclNumTypes; type++) {
    const int is_unsigned = type == ncclUint8 || type == ncclUint32 || type == ncclUint64;
    const uint64_t in = encode(type, rank ? 6 : -2);
    const int expected[] = {4, -12, is_unsigned ? -2 : 6, is_unsigned ? 6 : -2, 2};
    for (ncclRedOp_t op = 0; op < ncclNumOps; op++) {
      uint64_t out = 0;
      OK(ncclAllReduce(&in, &out, 1, type, op, comm, NULL));
      CHECK(out == encode(type, expected[op]));
    }
    for (int is_late = 0; is_late < 2; is_late++) {
      uint64_t scalar = encode(type, rank ? 2 : 1), out = 0;
      ncclRedOp_t op;
      OK(ncclRedOpCreatePreMulSum(&op, &scalar, type,
                                  is_late ? ncclScalarDevice : ncclScalarHostImmediate, comm));
      scalar = encode(type, 2);
      OK(ncclAllReduce(&in, &out, 1, type, op, comm, NULL));
      CHECK(out == encode(type, is_late ? 8 : 10));
      FAILS(ncclAllReduce(&in, &out, 1, (type + 1) % ncclNumTypes, op, comm, NULL),
            ncclInvalidArgument, "factor");
      OK(ncclRedOpDestroy(op, comm));
      FAILS(ncclAllReduce(&in, &out, 1, type, op, comm, NULL), ncclInvalidArgument, "not created");
    }
  }
  OK(ncclCommDestroy(comm));
}

static void types_and_operators(void) { fork_ranks(2, -1, operators_rank); }

static void skipping_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm = joined(id, rank, size);
  if (rank == 0) {
    OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, NULL));
    OK(ncclGroupStart());
    OK(ncclBroadcast(NULL, NULL, 0, ncclInt, 1, comm, NULL));
    OK(ncclGroupEnd());
    FAILS(ncclGather(NULL, NULL, 0, ncclInt, 2, comm, NULL), ncclInvalidArgument, "root is 2");
    FAILS(ncclAllReduce(NULL, NULL, 0, ncclInt, 9, comm, NULL), ncclInvalidArgument, "op is 9");
  }
  check_works(comm, rank, size);
  OK(ncclCommDestroy(comm));
}

static void a_rank_may_skip_an_empty_collective(void) { fork_ranks(2, -1, skipping_rank); }

static void one_thread_drives_all_ranks(void) {
  enum { COUNT = 1 << 18 };
  static int sent[RANKS][COUNT], received[RANKS][COUNT], sums[RANKS];
  ncclComm_t comms[RANKS];
  OK(ncclCommInitAll(comms, RANKS, NULL));
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    for (size_t at = 0; at < COUNT; at++) sent[rank][at] = value(rank, at);
    OK(ncclGroupStart());
    OK(ncclSend(sent[rank], COUNT, ncclInt, (rank + 1) % RANKS, comms[rank], NULL));
    OK(ncclRecv(received[rank], COUNT, ncclInt, (rank + RANKS - 1) % RANKS, comms[rank], NULL));
    OK(ncclSend(NULL, 0, ncclInt, (rank + 1) % RANKS, comms[rank], NULL));
    OK(ncclRecv(NULL, 0, ncclInt, (rank + RANKS - 1) % RANKS, comms[rank], NULL));
    OK(ncclAllReduce(sent[rank], &sums[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
    OK(ncclGroupEnd());
  }
  CHECK(sums[0] == 0);
  OK(ncclGroupEnd());
  for (int rank = 0; rank < RANKS; rank++) {
    CHECK(sums[rank] == total(0));
    CHECK(!memcmp(received[(rank + 1) % RANKS], sent[rank], sizeof sent[rank]));
  }

  float predicted[2];
  for (int is_large = 0; is_large < 2; is_large++) {
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    OK(ncclAllReduce(sent[0], sent[0], is_large ? COUNT : 1, ncclInt, ncclSum, comms[0], NULL));
    OK(ncclGroupSimulateEnd(&info));
    predicted[is_large] = info.estimatedTime;
  }
  CHECK(predicted[0] > 0 && predicted[1] > predicted[0] && sent[0][0] == value(0, 0));
  for (int rank = 0; rank < RANKS; rank++) OK(ncclCommDestroy(comms[rank]));
}

static void bad_arguments(void) {
  int data[4] = {7, 7, 7, 7}, zeros[16] = {0}, number;
  ncclComm_t comm, other = (ncclComm_t)zeros;
  ncclUniqueId id = {{0}};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclResult_t state;
  ncclRedOp_t op;
  void *pointer;
#define REFUSED(call, words) FAILS(call, ncclInvalidArgument, words)
  OK(ncclGetVersion(&number));
  CHECK(number == NCCL_VERSION(2, 32, 7));
#ifdef OXCCL
  CHECK(number == NCCL_VERSION_CODE && number == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
#endif
  CHECK(strstr(ncclGetErrorString(ncclInvalidUsage), "usage") && ncclGetErrorString(99));
  REFUSED(ncclGetVersion(NULL), "version is NULL");
  REFUSED(ncclGetUniqueId(NULL), "uniqueId is NULL");
  REFUSED(ncclCommCount(other, &number), "not a communicator");
  REFUSED(ncclCommInitRank(&other, 1, id, 0), "not an oxccl job id");
  CHECK(other == NULL);
  OK(ncclGetUniqueId(&id));
  REFUSED(ncclCommInitRank(NULL, 1, id, 0), "comm is NULL");
  REFUSED(ncclCommInitRank(&comm, 1, id, 1), "rank is 1");
  REFUSED(ncclCommInitRank(&comm, -1, id, 0), "nranks is -1");
  REFUSED(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), "nId is 0");
  REFUSED(ncclCommInitRankScalable(&comm, 1, 0, 1, NULL, NULL), "commIds is NULL");
  REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, (ncclConfig_t *)zeros), "INITIALIZER");
  config.blocking = 2;
  REFUSED(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "blocking is 2");
  REFUSED(ncclCommInitAll(NULL, 1, NULL), "comms is NULL");
  REFUSED(ncclCommInitAll(&comm, 0, NULL), "0");
  OK(ncclCommInitRankScalable(&comm, 1, 0, 1, &id, NULL));

  REFUSED(ncclAllReduce(data, data, 1, ncclInt, ncclSum, NULL, NULL), "comm is NULL");
  REFUSED(ncclAllReduce(NULL, data, 1, ncclInt, ncclSum, comm, NULL), "sendbuff is NULL");
  REFUSED(ncclAllGather(data, NULL, 1, ncclInt, comm, NULL), "recvbuff is NULL");
  REFUSED(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, NULL), "datatype is 12");
  REFUSED(ncclAllReduce(data, data, 1, -1, ncclSum, comm, NULL), "datatype is -1");
  REFUSED(ncclAllReduce(data, data, 1, ncclInt, -1, comm, NULL), "op is -1");
  REFUSED(ncclAllReduce(data, data, SIZE_MAX / 2, ncclInt, ncclSum, comm, NULL), "end of the address space");
  REFUSED(ncclAllReduce(data, data + 1, 2, ncclInt, ncclSum, comm, NULL), "overlaps");
  REFUSED(ncclBcast(data, 1, ncclInt, 1, comm, NULL), "root is 1");
  REFUSED(ncclReduce(data, data, 1, ncclInt, ncclSum, -1, comm, NULL), "root is -1");
  REFUSED(ncclSend(data, 1, ncclInt, 1, comm, NULL), "peer is 1");
  REFUSED(ncclRecv(NULL, 1, ncclInt, 0, comm, NULL), "recvbuff is NULL");
  REFUSED(ncclCommUserRank(comm, NULL), "NULL");
  REFUSED(ncclCommGetAsyncError(comm, NULL), "asyncError is NULL");
  REFUSED(ncclCommSplit(comm, 0, 0, NULL, NULL), "newcomm is NULL");
  REFUSED(ncclCommShrink(comm, NULL, 1, &other, NULL, 0), "no list");
  REFUSED(ncclCommShrink(comm, NULL, 0, &other, NULL, 2), "shrinkFlags is 2");
  REFUSED(ncclRedOpCreatePreMulSum(&op, NULL, ncclInt, ncclScalarDevice, comm), "scalar is NULL");
  REFUSED(ncclRedOpDestroy(ncclSum, comm), "not created");
  REFUSED(ncclCommRegister(comm, NULL, 4, &pointer), "buff is NULL");
  REFUSED(ncclMemAlloc(NULL, 4), "ptr is NULL");
  REFUSED(ncclMemAlloc(&pointer, SIZE_MAX), "too large");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
  extern ncclResult_t ncclDevCommCreate(ncclComm_t, const void *, void *);
  FAILS(ncclDevCommCreate(comm, zeros, zeros), ncclInvalidUsage, "no device-side API");

  /* One refused call keeps its whole group from starting. */
  OK(ncclGroupStart());
  OK(ncclBroadcast(zeros, data, 4, ncclInt, 0, comm, NULL));
  REFUSED(ncclSend(NULL, 1, ncclInt, 0, comm, NULL), "sendbuff");
  REFUSED(ncclGroupEnd(), "ncclSend: sendbuff");
  CHECK(data[0] == 7);

  OK(ncclCommGetAsyncError(comm, &state));
  OK(state);
  OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, NULL));
  check_works(comm, 0, 1);
  OK(ncclCommCuDevice(comm, &number));
  CHECK(number == -1);
  OK(ncclCommDestroy(comm));
  REFUSED(ncclCommDestroy(comm), "was destroyed");
  OK(ncclCommFinalize(NULL));
  OK(ncclCommDestroy(NULL));
  OK(ncclCommAbort(NULL));
}

MAIN(TEST(collectives), TEST(types_and_operators), TEST(one_thread_drives_all_ranks),
     TEST(a_rank_may_skip_an_empty_collective), TEST(bad_arguments))
