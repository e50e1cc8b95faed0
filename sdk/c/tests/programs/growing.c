/* Adding ranks to a communicator. */

#include "harness.h"

/* Through this, the new ranks get the id. */
static int id_pipe[2];

static void publish_id(ncclComm_t comm, ncclUniqueId *id, int new_ranks) {
  OK(ncclCommGetUniqueId(comm, id));
  while (new_ranks--) CHECK(write(id_pipe[1], id, sizeof *id) == sizeof *id);
}

static ncclComm_t join_as_new(int rank, int size) {
  ncclUniqueId id;
  ncclComm_t grown;
  CHECK(read(id_pipe[0], &id, sizeof id) == sizeof id);
  OK(ncclCommGrow(NULL, size, &id, rank, &grown, NULL));
  return grown;
}

/* Ranks 0 to 2 are old, and rank 1 makes the id. */
static void growing_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t grown;
  if (rank < 3) {
    ncclComm_t comm = joined(id, rank, 3);
    if (rank == 1) publish_id(comm, &id, size - 3);
    OK(ncclCommGrow(comm, size, rank == 1 ? &id : NULL, -1, &grown, NULL));
    check_works(comm, rank, 3);
    OK(ncclCommDestroy(comm));
  } else {
    grown = join_as_new(rank, size);
  }
  check_works(grown, rank, size);
  OK(ncclCommDestroy(grown));
}

static void new_ranks_follow_the_old(void) {
  CHECK(!pipe(id_pipe));
  fork_ranks(5, -1, growing_rank);
}

static int joined_pipe[2];

/* As in PyTorch: the old ranks revoke, none passes the id, nothing blocks, and they then abort. */
static void reconfiguring_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t grown;
  if (rank < 2) {
    ncclComm_t comm = joined(id, rank, 2);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    int data = 0;
    config.blocking = 0;
    /* Rank 0 revokes only once rank 1 is past its start-up, which that would fail. */
    if (rank == 0) {
      CHECK(read(joined_pipe[0], &data, 1) == 1);
    } else {
      CHECK(write(joined_pipe[1], &data, 1) == 1);
      FAILS(ncclRecv(&data, 1, ncclInt, 0, comm, NULL), ncclRemoteError, "rank 0");
    }
    OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    if (rank == 0) publish_id(comm, &id, 1);
    CHECK(ncclCommGrow(comm, size, NULL, -1, &grown, &config) == ncclInProgress);
    OK(after(ncclInProgress, comm));
    OK(ncclCommAbort(comm));
  } else {
    grown = join_as_new(rank, size);
  }
  check_works(grown, rank, size);
  OK(ncclCommDestroy(grown));
}

static void a_revoked_communicator_grows(void) {
  CHECK(!pipe(id_pipe) && !pipe(joined_pipe));
  fork_ranks(3, -1, reconfiguring_rank);
}

static void one_thread_grows_again_and_again(void) {
  ncclComm_t comms[4], grown[4];
  OK(ncclCommInitAll(comms, 1, NULL));
  for (int old = 1; old < 4; old++) {
    ncclUniqueId id;
    int sums[4] = {1, 1, 1, 1};
    OK(ncclCommGetUniqueId(comms[old - 1], &id));
    OK(ncclGroupStart());
    for (int rank = 0; rank < old; rank++)
      OK(ncclCommGrow(comms[rank], old + 1, &id, -1, &grown[rank], NULL));
    OK(ncclCommGrow(NULL, old + 1, &id, old, &grown[old], NULL));
    OK(ncclGroupEnd());
    for (int rank = 0; rank < old; rank++) OK(ncclCommDestroy(comms[rank]));
    memcpy(comms, grown, sizeof comms);

    OK(ncclGroupStart());
    for (int rank = 0; rank <= old; rank++)
      OK(ncclAllReduce(&sums[rank], &sums[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
    OK(ncclGroupEnd());
    CHECK(sums[0] == old + 1 && sums[old] == old + 1);
  }
}

static void an_id_that_is_not_used_is_cancelled(void) {
  ncclComm_t comm, waiting[2];
  ncclUniqueId id;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  unsetenv("OXCCL_TIMEOUT");
  OK(ncclCommInitAll(&comm, 1, NULL));
  for (int turn = 0; turn < 2; turn++) {
    OK(ncclCommGetUniqueId(comm, &id));
    CHECK(ncclCommGrow(NULL, 2, &id, 1, &waiting[turn], &config) == ncclInProgress);
  }
  CHECK(after(ncclInProgress, waiting[0]) == ncclSystemError);
  OK(ncclCommDestroy(comm));
  CHECK(after(ncclInProgress, waiting[1]) == ncclSystemError);
}

static void bad_arguments(void) {
  ncclComm_t comm, grown;
  ncclUniqueId id = {{0}};
#define REFUSED(call, words) FAILS(call, ncclInvalidArgument, words)
  OK(ncclCommInitAll(&comm, 1, NULL));
  REFUSED(ncclCommGetUniqueId(NULL, &id), "comm is NULL");
  REFUSED(ncclCommGetUniqueId(comm, NULL), "uniqueId is NULL");
  REFUSED(ncclCommGrow(comm, 2, NULL, -1, NULL, NULL), "newcomm is NULL");
  REFUSED(ncclCommGrow(comm, 1, NULL, -1, &grown, NULL), "more than the 1 ranks");
  REFUSED(ncclCommGrow(comm, 2, NULL, 0, &grown, NULL), "must be -1");
  REFUSED(ncclCommGrow(comm, 2, &id, -1, &grown, NULL), "not an oxccl job id");
  REFUSED(ncclCommGrow(comm, 2, NULL, -1, &grown, NULL), "no rank gave an id");
  REFUSED(ncclCommGrow(NULL, 2, NULL, 1, &grown, NULL), "uniqueId is NULL");
  REFUSED(ncclCommGrow(NULL, 2, &id, -1, &grown, NULL), "rank is -1");
  CHECK(grown == NULL);
  check_works(comm, 0, 1);
  OK(ncclCommDestroy(comm));
}

MAIN(TEST(new_ranks_follow_the_old), TEST(a_revoked_communicator_grows),
     TEST(one_thread_grows_again_and_again), TEST(an_id_that_is_not_used_is_cancelled),
     TEST(bad_arguments))
