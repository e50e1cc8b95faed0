/* How communicators begin, divide, fail and end. */

#include "harness.h"

#include <netinet/in.h>
#include <pthread.h>
#include <sys/socket.h>

static void joining_in_a_group(void) {
  ncclUniqueId id;
  ncclComm_t comms[2], halves[2];
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) OK(ncclCommInitRank(&comms[rank], 2, id, rank));
  OK(ncclGroupEnd());
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) OK(ncclCommSplit(comms[rank], rank, 0, &halves[rank], NULL));
  OK(ncclGroupEnd());
  for (int rank = 0; rank < 2; rank++) {
    OK(ncclCommDestroy(comms[rank]));
    check_works(halves[rank], 0, 1);
    OK(ncclCommDestroy(halves[rank]));
  }
}

static void the_spare_ids_of_a_scalable_start_are_closed(void) {
  ncclUniqueId ids[2];
  ncclComm_t comms[2], late;
  for (int at = 0; at < 2; at++) OK(ncclGetUniqueId(&ids[at]));
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++)
    OK(ncclCommInitRankScalable(&comms[rank], 2, rank, 2, ids, NULL));
  OK(ncclGroupEnd());
  CHECK(ncclCommInitRank(&late, 1, ids[1], 0) == ncclSystemError);
  for (int rank = 0; rank < 2; rank++) OK(ncclCommDestroy(comms[rank]));
}

static void joining_without_blocking(void) {
  ncclUniqueId id;
  ncclComm_t comms[2], children[2];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclResult_t state;
  int count;
  config.blocking = 0;
  OK(ncclGetUniqueId(&id));
  CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == ncclInProgress);
  OK(ncclCommGetAsyncError(comms[0], &state));
  CHECK(state == ncclInProgress);
  FAILS(ncclCommCount(comms[0], &count), ncclInvalidArgument, "not ready");
  CHECK(ncclCommInitRankConfig(&comms[1], 2, id, 1, &config) == ncclInProgress);
  for (int rank = 0; rank < 2; rank++) OK(after(ncclInProgress, comms[rank]));

  /* A child is as its parent, which is in progress until the child is made. */
  CHECK(ncclCommSplit(comms[0], 5, 0, &children[0], NULL) == ncclInProgress);
  OK(ncclCommGetAsyncError(comms[0], &state));
  CHECK(state == ncclInProgress);
  CHECK(ncclCommSplit(comms[1], NCCL_SPLIT_NOCOLOR, 0, &children[1], NULL) == ncclInProgress);
  for (int rank = 0; rank < 2; rank++) OK(after(ncclInProgress, comms[rank]));
  CHECK(children[1] == NULL);
  check_works(children[0], 0, 1);
  OK(ncclCommDestroy(children[0]));
  for (int rank = 0; rank < 2; rank++) OK(ncclCommDestroy(comms[rank]));

  /* A start that is given up fails those who come later. */
  OK(ncclGetUniqueId(&id));
  CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == ncclInProgress);
  OK(ncclCommAbort(comms[0]));
  comms[1] = NULL;
  state = ncclCommInitRank(&comms[1], 2, id, 1);
  CHECK((state == ncclSuccess ? after(ncclSuccess, comms[1]) : state) == ncclRemoteError);
  CHECK(strstr(ncclGetLastError(comms[1]), "rank 0"));
  OK(ncclCommAbort(comms[1]));
}

static void a_child_and_its_parent_are_ready_together(void) {
  ncclComm_t comm, child;
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  CHECK(ncclCommInitAll(&comm, 1, NULL) == ncclInProgress);
  OK(after(ncclInProgress, comm));
  for (int turn = 0; turn < 100; turn++) {
    ncclResult_t state = ncclCommSplit(comm, 0, 0, &child, NULL);
    while (state == ncclInProgress) OK(ncclCommGetAsyncError(turn % 2 ? comm : child, &state));
    check_works(turn % 2 ? child : comm, 0, 1);
    OK(ncclCommDestroy(child));
  }
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));
}

static void the_blocking_setting_overrides_a_config(void) {
  ncclUniqueId id;
  ncclComm_t comm;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  for (int blocks = 0; blocks < 2; blocks++) {
    setenv("NCCL_COMM_BLOCKING", blocks ? "1" : "0", 1);
    config.blocking = !blocks;
    OK(ncclGetUniqueId(&id));
    CHECK(ncclCommInitRankConfig(&comm, 1, id, 0, &config) == (blocks ? ncclSuccess : ncclInProgress));
    OK(after(ncclInProgress, comm));
    check_works(comm, 0, 1);
    OK(ncclCommDestroy(comm));
  }
}

/* Each rank makes the id by itself, for one communicator after another. */
static void own_id_rank(ncclUniqueId unused, int rank, int size) {
  for (int turn = 0; turn < 3; turn++) {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    CHECK(!memcmp(&id, &unused, sizeof id));
    ncclComm_t comm = joined(id, rank, size);
    check_works(comm, rank, size);
    OK(ncclCommDestroy(comm));
  }
}

static void every_rank_makes_the_same_id_from_an_address(void) {
  /* Binding the port without listening keeps other tests from taking it. */
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const int holder = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(!setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
  CHECK(!bind(holder, (void *)&address, sizeof address));
  CHECK(!getsockname(holder, (void *)&address, &(socklen_t){sizeof address}));
  char text[32];
  ncclUniqueId id;
  ncclComm_t comm;

  setenv("NCCL_COMM_ID", "127.0.0.1", 1);
  FAILS(ncclGetUniqueId(&id), ncclInvalidArgument, "NCCL_COMM_ID must be a host and a port");
  sprintf(text, "127.0.0.1:%d", ntohs(address.sin_port));
  setenv("NCCL_COMM_ID", text, 1);
  unsetenv("OXCCL_JOB_KEY");
  FAILS(ncclGetUniqueId(&id), ncclInvalidUsage, "same OXCCL_JOB_KEY");
  setenv("OXCCL_JOB_KEY", "a secret that the ranks share", 1);
  fork_ranks(3, -1, own_id_rank);

  OK(ncclGetUniqueId(&id));
  unsetenv("OXCCL_JOB_KEY");
  FAILS(ncclCommInitRank(&comm, 2, id, 1), ncclSystemError, "OXCCL_JOB_KEY is not set");
}

static void the_traffic_class_becomes_the_networks_setting(void) {
  FILE *log = tmpfile();
  char text[8192] = "";
  ncclUniqueId id;
  ncclComm_t comm;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  dup2(fileno(log), 1);
  setenv("NCCL_DEBUG", "INFO", 1);
  OK(ncclGetUniqueId(&id));
  config.trafficClass = 256;
  FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "trafficClass is 256");
  config.trafficClass = 106;
  OK(ncclCommInitRankConfig(&comm, 1, id, 0, &config));
  OK(ncclCommDestroy(comm));
  CHECK(pread(fileno(log), text, sizeof text - 1, 0) > 0);
  CHECK(strstr(text, "IB_TC set by code to 106") && strstr(text, "CLASS set by code to 106"));
}

static void a_start_that_fails(void) {
  ncclUniqueId id;
  ncclComm_t comm;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.netName = "no-such-network";
  OK(ncclGetUniqueId(&id));
  FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclSystemError, "no-such-network");
  CHECK(comm == NULL);

  /* The header of NCCL 2.14 has no field after `blocking`. */
  config.size = 24;
  config.blocking = 0;
  setenv("OXCCL_TIMEOUT", "1", 1);
  OK(ncclGetUniqueId(&id));
  CHECK(ncclCommInitRankConfig(&comm, 2, id, 0, &config) == ncclInProgress);
  CHECK(after(ncclInProgress, comm) == ncclRemoteError);
  CHECK(strstr(ncclGetLastError(comm), "rank 1"));
  OK(ncclCommAbort(comm));
}

static void splitting_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm = joined(id, rank, size), half, rest;
  OK(ncclCommSplit(comm, rank % 2, -rank, &half, NULL));
  check_works(half, 1 - rank / 2, 2);
  int excluded = 1;
  if (rank != excluded) {
    OK(ncclCommShrink(comm, &excluded, 1, &rest, NULL, NCCL_SHRINK_DEFAULT));
    check_works(rest, rank - (rank > excluded), size - 1);
    OK(ncclCommDestroy(rest));
  }
  check_works(comm, rank, size);
  OK(ncclCommDestroy(half));
  OK(ncclCommDestroy(comm));
}

static void splitting_and_shrinking(void) { fork_ranks(4, -1, splitting_rank); }

static void surviving_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm = joined(id, rank, size), rest;
  int dead = 0, data = 0;
  /* It dies only once the others have both said that they are past their last call. */
  if (rank == dead) {
    for (int peer = 1; peer < size; peer++) OK(ncclRecv(&data, 1, ncclInt, peer, comm, NULL));
    raise(SIGKILL);
  }
  const ncclResult_t sent = ncclSend(&data, 1, ncclInt, dead, comm, NULL);
  CHECK(sent == ncclSuccess || sent == ncclRemoteError);
  FAILS(ncclAllReduce(&data, &data, 1, ncclInt, ncclSum, comm, NULL), ncclRemoteError, "rank 0");
  CHECK(after(ncclSuccess, comm) == ncclRemoteError);
  CHECK(strstr(ncclGetLastError(comm), "rank 0"));
  OK(ncclCommShrink(comm, &dead, 1, &rest, NULL, NCCL_SHRINK_ABORT));
  OK(ncclCommAbort(comm));
  check_works(rest, rank - 1, size - 1);
  OK(ncclCommDestroy(rest));
}

static void a_death_is_named_and_survived(void) { fork_ranks(3, 0, surviving_rank); }

/* Rank 3 is listed. Rank 1 is not, and is gone too. */
static void shrinking_exactly_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm = joined(id, rank, size), rest;
  int listed[] = {3, 1};
  if (rank % 2) {
    OK(ncclCommDestroy(comm));
    return;
  }
  FAILS(ncclCommShrink(comm, listed, 1, &rest, NULL, NCCL_SHRINK_DEFAULT), ncclRemoteError,
        "also lack rank 1,");
  CHECK(rest == NULL);
  OK(ncclCommShrink(comm, listed, 2, &rest, NULL, NCCL_SHRINK_DEFAULT));
  check_works(rest, rank / 2, 3);
  OK(ncclCommDestroy(rest));
  OK(ncclCommDestroy(comm));
}

static void shrinking_gives_the_ranks_asked_for_or_fails(void) {
  fork_ranks(5, -1, shrinking_exactly_rank);
}

static int joined_pipe[2];

static void revoking_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm = joined(id, rank, size), reversed, rest;
  ncclResult_t state;
  int data = 0, last = size - 1;
  FAILS(ncclCommRevoke(comm, 1), ncclInvalidArgument, "revokeFlags");
  /* Rank 0 revokes only once the others are past their start-up, which that would fail. */
  if (rank == 0) {
    for (int peer = 1; peer < size; peer++) CHECK(read(joined_pipe[0], &data, 1) == 1);
  } else {
    CHECK(write(joined_pipe[1], &data, 1) == 1);
    FAILS(ncclRecv(&data, 1, ncclInt, 0, comm, NULL), ncclRemoteError, "rank 0");
  }
  OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  OK(ncclCommGetAsyncError(comm, &state));
  CHECK(state == ncclSuccess);
  FAILS(ncclBcast(&data, 1, ncclInt, 0, comm, NULL), ncclInvalidUsage, "revoked");
  FAILS(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT), ncclInvalidArgument, "already");
  OK(ncclCommSplit(comm, 0, -rank, &reversed, NULL));
  check_works(reversed, last - rank, size);
  OK(ncclCommDestroy(reversed));
  if (rank != last) {
    OK(ncclCommShrink(comm, &last, 1, &rest, NULL, NCCL_SHRINK_DEFAULT));
    check_works(rest, rank, last);
    OK(ncclCommDestroy(rest));
  }
  OK(ncclCommDestroy(comm));
}

static void a_revoked_communicator_can_be_split_and_shrunk(void) {
  CHECK(!pipe(joined_pipe));
  fork_ranks(3, -1, revoking_rank);
}

static void differing_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm = joined(id, rank, size);
  float data = 1;
  FAILS(ncclAllReduce(&data, &data, 1, ncclFloat, rank ? ncclMax : ncclSum, comm, NULL),
        ncclInvalidUsage, "max");
  CHECK(strstr(ncclGetLastError(comm), "sum"));
  OK(ncclCommDestroy(comm));
}

static void calls_that_differ(void) { fork_ranks(2, -1, differing_rank); }

/* Tells rank 1 that it has begun, and waits for what never comes. */
static void *wait_in_vain(void *comm) {
  int data[2] = {0};
  OK(ncclGroupStart());
  OK(ncclSend(&data[0], 1, ncclInt, 1, comm, NULL));
  OK(ncclRecv(&data[1], 1, ncclInt, 1, comm, NULL));
  FAILS(ncclGroupEnd(), ncclRemoteError, "aborted");
  return NULL;
}

static void abort_ends_another_threads_call(void) {
  ncclComm_t comms[2];
  pthread_t waiter;
  int data;
  OK(ncclCommInitAll(comms, 2, NULL));
  CHECK(!pthread_create(&waiter, NULL, wait_in_vain, comms[0]));
  OK(ncclRecv(&data, 1, ncclInt, 0, comms[1], NULL));
  OK(ncclCommAbort(comms[0]));
  CHECK(!pthread_join(waiter, NULL));
  CHECK(after(ncclSuccess, comms[1]) == ncclRemoteError);
  OK(ncclCommAbort(comms[1]));
}

MAIN(TEST(joining_in_a_group), TEST(joining_without_blocking), TEST(a_start_that_fails),
     TEST(splitting_and_shrinking), TEST(a_death_is_named_and_survived), TEST(calls_that_differ),
     TEST(abort_ends_another_threads_call), TEST(shrinking_gives_the_ranks_asked_for_or_fails),
     TEST(a_revoked_communicator_can_be_split_and_shrunk),
     TEST(a_child_and_its_parent_are_ready_together), TEST(the_blocking_setting_overrides_a_config),
     TEST(every_rank_makes_the_same_id_from_an_address),
     TEST(the_traffic_class_becomes_the_networks_setting),
     TEST(the_spare_ids_of_a_scalable_start_are_closed))
