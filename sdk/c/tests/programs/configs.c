/* Collectives with a config, properties, and suspending, on host memory. */

#include "harness.h"

#include <stddef.h>

#ifndef OXCCL
#include <nccl_device.h>
#endif

static void configured_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm = joined(id, rank, size);
  ncclCollConfig_t tuned = NCCL_COLLCONFIG_INITIALIZER;
  ncclConfigExt_t extension = {NULL, {77, 1}, {5}};
  tuned.ext = &extension;
  tuned.maxCTAs = 4;
  tuned.userProfilerTag = 9;
  const int in[2] = {10 * rank + 1, 10 * rank + 2};
  int out[2];
#define GIVES(call, first, second)                                                                 \
  out[0] = out[1] = 0;                                                                             \
  OK(call);                                                                                        \
  CHECK(out[0] == (first) && out[1] == (second))

  /* A call with a config matches a call without one. */
  const ncclCollConfig_t *config = rank ? &tuned : NULL;
  GIVES(ncclAllReduceConfig(in, out, 2, ncclInt, ncclSum, comm, NULL, config), 12, 14);
  GIVES(ncclReduceConfig(in, out, 2, ncclInt, ncclMin, 1, comm, NULL, config), rank, 2 * rank);
  GIVES(ncclReduceScatterConfig(in, out, 1, ncclInt, ncclMax, comm, NULL, config), 11 + rank, 0);
  GIVES(ncclBroadcastConfig(in, out, 2, ncclInt, 1, comm, NULL, config), 11, 12);
  GIVES(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, config), 1, 11);
  GIVES(ncclAlltoAllConfig(in, out, 1, ncclInt, comm, NULL, config), 1 + rank, 11 + rank);
  GIVES(ncclGatherConfig(in, out, 1, ncclInt, 1, comm, NULL, config), rank, 11 * rank);
  GIVES(ncclScatterConfig(in, out, 1, ncclInt, 1, comm, NULL, config), 11 + rank, 0);
  OK(ncclCommDestroy(comm));
}

static void every_collective_takes_a_config(void) { fork_ranks(2, -1, configured_rank); }

static ncclResult_t copy_with(ncclComm_t comm, const ncclCollConfig_t *config) {
  int in = 7, out = 0;
  const ncclResult_t result = ncclAllReduceConfig(&in, &out, 1, ncclInt, ncclSum, comm, NULL, config);
  CHECK(out == (result == ncclSuccess ? 7 : 0));
  return result;
}

static ncclResult_t selecting(ncclComm_t comm, const char *selection, int is_forced) {
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.algSelection = selection;
  config.forceAlgSelection = is_forced;
  return copy_with(comm, &config);
}

static void a_forced_selection_is_kept_or_refused(void) {
  ncclComm_t any, rings;
  OK(ncclCommInitAll(&any, 1, NULL));
  setenv("NCCL_ALGO", "allreduce:ring", 1);
  OK(ncclCommInitAll(&rings, 1, NULL));
  OK(selecting(any, "", 1));
  OK(selecting(any, "^symk,NVLS", 1));
  OK(selecting(any, "ring", 0));
  OK(selecting(any, "rign", 0));
  OK(selecting(rings, "tree,ring", 1));
  FAILS(selecting(any, "ring", 1), ncclInvalidArgument, "Select them with NCCL_ALGO");
  FAILS(selecting(rings, "^ring", 1), ncclInvalidArgument, "Select them with NCCL_ALGO");
  FAILS(selecting(any, "^rign", 1), ncclInvalidArgument, "\"rign\" is none of");
  FAILS(selecting(any, NULL, 2), ncclInvalidArgument, "forceAlgSelection is 2");
}

static void a_config_is_read_up_to_its_size(void) {
  ncclComm_t comm;
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  OK(ncclCommInitAll(&comm, 1, NULL));
  config.launchCompletionEvent = (cudaEvent_t)8;
  FAILS(copy_with(comm, &config), ncclInvalidArgument, "no GPU");
  config.size = offsetof(ncclCollConfig_t, launchCompletionEvent);
  OK(copy_with(comm, &config));
  config.magic = 0;
  OK(ncclGroupStart());
  FAILS(copy_with(comm, &config), ncclInvalidArgument, "NCCL_COLLCONFIG_INITIALIZER");
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "ncclAllReduceConfig");
}

/* NCCL's initialiser names only the first fields. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

/* Starts from garbage, and says that the structure has `size` bytes. */
static ncclCommProperties_t properties_of(ncclComm_t comm, size_t size) {
  ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  memset(&properties.rank, 1, sizeof properties - offsetof(ncclCommProperties_t, rank));
  properties.size = size;
  OK(ncclCommQueryProperties(comm, &properties));
  return properties;
}

static uint64_t hash_of(ncclComm_t comm) {
  return properties_of(comm, sizeof(ncclCommProperties_t)).commHash;
}

static void properties_deny_the_device_api(void) {
  ncclComm_t comms[3], other, child;
  OK(ncclCommInitAll(comms, 3, NULL));
  ncclCommProperties_t found = properties_of(comms[2], sizeof found);
  CHECK(found.rank == 2 && found.nRanks == 3 && found.cudaDev == -1 && found.nvmlDev == -1);
  CHECK(!found.deviceApiSupport && !found.multimemSupport && !found.hostRmaSupport);
  CHECK(found.ginType == NCCL_GIN_TYPE_NONE && found.railedGinType == NCCL_GIN_TYPE_NONE);
  CHECK(found.nLsaTeams == 3 && !found.ginSupport[63] && !found.cftCountedSupport);

  OK(ncclCommInitAll(&other, 1, NULL));
  OK(ncclCommSplit(other, 0, 0, &child, NULL));
  CHECK(hash_of(comms[0]) == found.commHash);
  CHECK(hash_of(other) != found.commHash && hash_of(child) != hash_of(other));

  found = properties_of(comms[1], offsetof(ncclCommProperties_t, nLsaTeams));
  CHECK(found.rank == 1 && found.nLsaTeams == 0x01010101 && found.cftSupport);
  found.magic = 0;
  FAILS(ncclCommQueryProperties(other, &found), ncclInvalidUsage, "INITIALIZER");
  FAILS(ncclCommQueryProperties(other, NULL), ncclInvalidArgument, "props is NULL");

  const ncclTeam_t world = ncclTeamWorld(comms[1]), lsa = ncclTeamLsa(comms[1]);
  const ncclTeam_t rail = ncclTeamRail(comms[1]);
  CHECK(world.nRanks == 3 && world.rank == 1 && world.stride == 1);
  CHECK(lsa.nRanks == 1 && lsa.rank == 0 && rail.nRanks == 3 && rail.rank == 1);
  CHECK(ncclTeamRankToWorld(comms[1], lsa, 0) == 1 && ncclTeamRankToWorld(comms[1], rail, 2) == 2);
  CHECK(ncclTeamRankToLsa(comms[1], world, 1) == 0 && ncclTeamRankToLsa(comms[1], world, 2) == -1);
  CHECK(ncclTeamWorld(NULL).nRanks == 0 && strstr(ncclGetLastError(NULL), "comm is NULL"));
}

static void a_window_gives_its_buffer(void) {
  ncclComm_t comm;
  ncclWindow_t window;
  void *buffer, *found;
  OK(ncclCommInitAll(&comm, 1, NULL));
  OK(ncclMemAlloc(&buffer, NCCL_WIN_REQUIRED_ALIGNMENT));
  OK(ncclCommWindowRegister(comm, buffer, NCCL_WIN_REQUIRED_ALIGNMENT, &window, NCCL_WIN_DEFAULT));
  OK(ncclWinGetUserPtr(comm, window, &found));
  CHECK(found == buffer);
  OK(ncclCommWindowDeregister(comm, window));
  FAILS(ncclWinGetUserPtr(comm, window, &found), ncclInvalidArgument, "not registered");
}

static void suspending_rank(ncclUniqueId id, int rank, int size) {
  ncclComm_t comm = joined(id, rank, size);
  uint64_t value;
  FAILS(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
  FAILS(ncclCommSuspend(comm, 2), ncclInvalidArgument, "flags is 2");
  FAILS(ncclCommMemStats(comm, 4, &value), ncclInvalidArgument, "stat is 4");
  FAILS(ncclCommMemStats(comm, ncclStatGpuMemTotal, NULL), ncclInvalidArgument, "value is NULL");
  OK(ncclCommSuspend(comm, 0));
  CHECK(!memory_stat(comm, ncclStatGpuMemSuspended) && !memory_stat(comm, ncclStatGpuMemTotal));

  OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
  CHECK(memory_stat(comm, ncclStatGpuMemSuspended) == 1);
  FAILS(ncclBcast(&value, 1, ncclUint64, 0, comm, NULL), ncclInvalidUsage, "comm is suspended");
  FAILS(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "comm is suspended");
  OK(ncclCommResume(comm));
  check_works(comm, rank, size);
  OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));
}

static void a_suspended_communicator_takes_no_calls(void) { fork_ranks(2, -1, suspending_rank); }

static void suspending_without_blocking_reports_a_lost_peer(void) {
  ncclComm_t comms[2];
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  CHECK(ncclCommInitAll(comms, 2, NULL) == ncclInProgress);
  for (int rank = 0; rank < 2; rank++) OK(after(ncclInProgress, comms[rank]));
  CHECK(ncclCommSuspend(comms[0], NCCL_SUSPEND_MEM) == ncclInProgress);
  FAILS(ncclCommResume(comms[0]), ncclInvalidArgument, "not ready");
  OK(ncclCommAbort(comms[1]));
  CHECK(after(ncclInProgress, comms[0]) == ncclRemoteError);
  CHECK(strstr(ncclGetLastError(comms[0]), "rank 1"));
  OK(ncclCommAbort(comms[0]));
}

MAIN(TEST(every_collective_takes_a_config), TEST(a_forced_selection_is_kept_or_refused),
     TEST(a_config_is_read_up_to_its_size), TEST(properties_deny_the_device_api),
     TEST(a_window_gives_its_buffer), TEST(a_suspended_communicator_takes_no_calls),
     TEST(suspending_without_blocking_reports_a_lost_peer))
