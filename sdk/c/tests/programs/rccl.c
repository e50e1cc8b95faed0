/* The calls that only RCCL has, on host memory. */

#define _GNU_SOURCE
#include <rccl/rccl.h>

#include "harness.h"

enum { RANKS = 3, ROOM = 4 };

/* Rank `a` sends `a + b` elements to rank `b`. The received blocks lie in reverse order. */
static void uneven_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm = joined(id, rank, size);
  size_t counts[RANKS], sent_at[RANKS], received_at[RANKS];
  int in[RANKS * ROOM], out[RANKS * ROOM];
  for (int at = 0; at < RANKS * ROOM; at++) in[at] = 100 * rank + at;
  for (int peer = 0; peer < RANKS; peer++) {
    counts[peer] = rank + peer;
    sent_at[peer] = peer * ROOM;
    received_at[peer] = (RANKS - 1 - peer) * ROOM;
  }
  for (int in_group = 0; in_group < 2; in_group++) {
    memset(out, 0xff, sizeof out);
    if (in_group) {
      OK(ncclGroupStart());
      OK(ncclAlltoAllv(in, counts, sent_at, out, counts, received_at, ncclInt, comm, NULL));
      OK(ncclGroupEnd());
    } else {
      OK(ncclAllToAllv(in, counts, sent_at, out, counts, received_at, ncclInt, comm, NULL));
    }
    for (int peer = 0; peer < RANKS; peer++)
      for (int at = 0; at < ROOM; at++)
        CHECK(out[received_at[peer] + at] == (at < rank + peer ? 100 * peer + rank * ROOM + at : -1));
  }
  OK(ncclAllToAll(in, out, 1, ncclInt, comm, NULL));
  for (int peer = 0; peer < RANKS; peer++) CHECK(out[peer] == 100 * peer + rank);
  OK(ncclCommDestroy(comm));
}

static void all_to_all(void) { fork_ranks(RANKS, -1, uneven_rank); }

static void bad_arguments(void) {
  ncclComm_t comm;
  const size_t zero[] = {0}, one[] = {1}, huge[] = {SIZE_MAX / 2};
  int in = 1, out = 0;
#define REFUSED(call, words) FAILS(call, ncclInvalidArgument, words)
  OK(ncclCommInitAll(&comm, 1, NULL));
  REFUSED(ncclAlltoAllv(&in, NULL, zero, &out, one, zero, ncclInt, comm, NULL), "sendcounts is NULL");
  REFUSED(ncclAlltoAllv(&in, one, zero, &out, one, NULL, ncclInt, comm, NULL), "rdispls is NULL");
  REFUSED(ncclAlltoAllv(NULL, one, one, &out, one, zero, ncclInt, comm, NULL), "sendbuff is NULL");
  REFUSED(ncclAlltoAllv(&in, one, huge, &out, one, zero, ncclInt, comm, NULL), "displacement");
  REFUSED(ncclAllReduce(&in, &out, 1, ncclFloat8e4m3, ncclSum, comm, NULL), "8-bit floats");
  CHECK(out == 0);
  OK(ncclAllGather(&in, &out, sizeof in, ncclFloat8e4m3, comm, NULL));
  CHECK(out == 1);
  OK(ncclCommDestroy(comm));
}

MAIN(TEST(all_to_all), TEST(bad_arguments))
