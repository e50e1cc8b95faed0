/* ncclSetEncryption. */

#include "harness.h"

static const char *const KEY = " a key of $OVER thirty-two bytes, \xff and not plain text ";

static ncclResult_t set_key(const char *psk) {
  ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  config.mode = NCCL_ENCRYPTION_MODE_PSK;
  config.psk = psk;
  return ncclSetEncryption(&config);
}

/* Whether the link of two ranks over loopback TCP is encrypted, as the log says. */
static int link_is_encrypted(const char *log) {
  ncclComm_t comms[2];
  CHECK(truncate(log, 0) == 0);
  OK(ncclCommInitAll(comms, 2, NULL));
  int sums[2] = {1, 2};
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++)
    OK(ncclAllReduce(&sums[rank], &sums[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
  OK(ncclGroupEnd());
  CHECK(sums[0] == 3 && sums[1] == 3);
  for (int rank = 0; rank < 2; rank++) OK(ncclCommDestroy(comms[rank]));

  static char text[1 << 16];
  FILE *file = fopen(log, "r");
  text[fread(text, 1, sizeof text - 1, file)] = 0;
  fclose(file);
  CHECK(!strstr(text, "thirty-two") && !strstr(text, "7468697274792d74776f"));
  CHECK(!strstr(text, "encrypted: true") != !strstr(text, "encrypted: false"));
  return strstr(text, "encrypted: true") != NULL;
}

static void a_key_demands_encryption_until_it_is_cleared(void) {
  char log[] = "/tmp/oxccl-encryption-XXXXXX";
  CHECK(mkstemp(log) >= 0);
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_FILE", log, 1);
  setenv("NCCL_SHM_DISABLE", "1", 1);
  setenv("NCCL_P2P_DISABLE", "1", 1);
  setenv("OXCCL_ENCRYPT", "0", 1);
  OK(set_key(KEY));
  CHECK(link_is_encrypted(log));
  OK(ncclSetEncryption(NULL));
  CHECK(!link_is_encrypted(log));
  unlink(log);
}

static void an_id_admits_only_ranks_with_its_key(void) {
  ncclUniqueId id;
  ncclComm_t comm;
  OK(set_key(KEY));
  OK(ncclGetUniqueId(&id));
  OK(set_key("another key, of at least thirty-two bytes"));
  CHECK(ncclCommInitRank(&comm, 1, id, 0) != ncclSuccess && strstr(ncclGetLastError(NULL), "key"));
  OK(set_key(KEY));
  comm = joined(id, 0, 1);
  OK(ncclCommDestroy(comm));
}

static void a_bad_config_is_refused(void) {
  ncclEncryptionConfig_t blank = {0}, odd = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  FAILS(ncclSetEncryption(&blank), ncclInvalidArgument, "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
  odd.mode = 2;
  FAILS(ncclSetEncryption(&odd), ncclInvalidArgument, "mode is 2");
  FAILS(set_key(NULL), ncclInvalidArgument, "has 0 bytes");
  FAILS(set_key("short"), ncclInvalidArgument, "has 5 bytes, and needs at least 32");
}

MAIN(TEST(a_key_demands_encryption_until_it_is_cleared), TEST(an_id_admits_only_ranks_with_its_key),
     TEST(a_bad_config_is_refused))
