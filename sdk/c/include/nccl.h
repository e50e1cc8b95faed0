/* oxccl's C API: binary-compatible with NCCL 2.32, and also for buffers in host memory.
 *
 * On device, managed or pinned buffers a call returns once it is on the stream. On pageable host
 * buffers it waits for the stream, cannot be captured, and outside a group returns when it is done.
 * A call that fails on a GPU holds its stream until its communicator is aborted, revoked, shrunk or
 * destroyed. docs/c.md has the rest. */

#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Programs written for NCCL count on getting CUDA's headers from this one. */
#if defined(__has_include) && !defined(OXCCL_NO_CUDA) && !defined(OXCCL_RCCL)
#if __has_include(<cuda_runtime.h>)
#define OXCCL_HAS_CUDA_HEADERS 1
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#if __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#endif
#if defined(__cplusplus) && __has_include(<cuda_fp8.h>)
#include <cuda_fp8.h>
#endif
#endif
#endif
#if defined(OXCCL_RCCL)
typedef struct ihipStream_t *cudaStream_t;
typedef struct ihipEvent_t *cudaEvent_t;
#elif !defined(OXCCL_HAS_CUDA_HEADERS)
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#endif

/* Defined here, and not by NCCL. */
#define OXCCL 1

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23207
/* Up to 2.8, the minor version had one digit. */
#define NCCL_VERSION(X, Y, Z) ((X) * ((X) <= 2 && (Y) <= 8 ? 1000 : 10000) + (Y) * 100 + (Z))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Results ---- */

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1, /* the GPU's driver failed */
  ncclSystemError = 2,        /* start-up, a plugin or a link failed */
  ncclInternalError = 3,      /* a bug in oxccl */
  ncclInvalidArgument = 4,    /* nothing was done, and the communicator is still usable */
  ncclInvalidUsage = 5,       /* ranks made different calls, or oxccl cannot do this */
  ncclRemoteError = 6,        /* a rank died, aborted, or did not arrive in time */
  ncclInProgress = 7,         /* ask ncclCommGetAsyncError until it says otherwise */
  ncclTimeout = 8,            /* never returned: as in NCCL, it belongs to the device-side API */
  ncclNumResults = 9
} ncclResult_t;

typedef struct ncclComm *ncclComm_t;
#define NCCL_COMM_NULL NULL

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);

/* Why `comm` failed, naming the rank at fault; if it has not, or is NULL, the process's latest
 * error. The text lasts until this thread asks again. */
const char *ncclGetLastError(ncclComm_t comm);

/* Stores ncclSuccess, ncclInProgress, or the error that ended the communicator. A program that gets
 * an error here must release the streams itself: the GPU is then never stopped for it. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError);

/* ---- Making and ending communicators ---- */

/* A job's address and secret. Anyone who has the id, and OXCCL_JOB_KEY if that is set, can join. */
#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* Start from NCCL_CONFIG_INITIALIZER. oxccl reads the three fields that have a comment. */
typedef struct ncclConfig_v23100 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking; /* 0: functions that wait for peers or streams may return ncclInProgress */
  int cgaClusterSize;
  int minCTAs;
  int maxCTAs;
  const char *netName; /* as NCCL_NET */
  int splitShare;
  int trafficClass; /* as NCCL_IB_TC and OXCCL_NET_TRAFFIC_CLASS */
  const char *commName;
  int collnetEnable;
  int CTAPolicy;
  int shrinkShare;
  int nvlsCTAs;
  int nChannelsPerNetPeer;
  int nvlinkCentricSched;
  int graphUsageMode;
  int numRmaCtx;
  int maxP2pPeers;
  int graphStreamOrdering;
  int launchOrderImplicit;
  int numRmaSig;
  int rmaEagerInit;
  int hostCftMode;
  int nvlsHostMode;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                   \
  {                                                                                               \
    sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN,  \
        NULL, INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,       \
        INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN           \
  }

/* Starts a rendezvous server in this process. Send the id to every rank of one job. With
 * NCCL_COMM_ID and OXCCL_JOB_KEY set, starts nothing, and gives the same id in every process. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId);

/* Joins a job, on this thread's current GPU if there is one, and returns when all ranks have. A
 * thread that makes several ranks puts the calls in a group. */
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config);

/* The same, with several ids. The job uses only the first id. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int nranks, int rank, int nId,
                                      ncclUniqueId *commIds, ncclConfig_t *config);

/* Makes all `ndev` ranks of a job: on the GPUs in `devlist`, on the first `ndev` if that is NULL,
 * and in host memory if there is no GPU. */
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int ndev, const int *devlist);

/* A collective that makes a communicator for each color, with ranks in order of key. A rank with
 * no color gets NULL. */
#define NCCL_SPLIT_NOCOLOR -1
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm,
                           ncclConfig_t *config);

/* Makes a communicator of exactly the ranks that are not listed; those that are need not take part.
 * If another rank is dead, it returns ncclRemoteError and names it. It works after a failure too. */
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1 /* first ends the calls that are under way in `comm` */
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excludeRanksList, int excludeRanksCount,
                            ncclComm_t *newcomm, ncclConfig_t *config, int shrinkFlags);

/* Makes the id with which new ranks join `comm`. One rank calls it, and sends the id to them. A
 * later call, or freeing `comm`, cancels an id that has not been used. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *uniqueId);

/* Makes a communicator of `nRanks`, whose first ranks are those of `comm`. Each of those passes
 * -1 as `rank`, and the id or NULL. A new rank passes NULL as `comm`, the id, and its rank. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId *uniqueId, int rank,
                          ncclComm_t *newcomm, ncclConfig_t *config);

/* Waits for the calls that are on streams, and rejects later calls. NULL is allowed. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Waits for the communicator's calls, and until the peers have received their data, then frees it.
 * Returns the error of a failed GPU call that the program has not seen. NULL is allowed. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);

/* Ends the communicator's calls, even those of other threads, waits for their streams, and frees
 * the communicator. In a group, the wait is deferred to the group's end. NULL is allowed. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* Like ncclCommAbort, but the communicator can still be split, shrunk, grown or destroyed. */
#define NCCL_REVOKE_DEFAULT 0
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);

ncclResult_t ncclCommCount(const ncclComm_t comm, int *count);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank);

/* Stores the number of the rank's GPU, or -1 if it has none. */
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int *device);

/* ---- Properties ----
 *
 * NCCL declares these in nccl_device.h. oxccl has no device-side API, so it supports none of the
 * features below, and each rank is alone in its LSA team. */

typedef enum { NCCL_GIN_TYPE_NONE = 0 } ncclGinType_t;
typedef enum { NCCL_GIN_CONNECTION_NONE = 0 } ncclGinConnectionType_t;

/* Start from NCCL_COMM_PROPERTIES_INITIALIZER. The fields without a comment are set to zero. */
typedef struct ncclCommProperties {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int rank;    /* as ncclCommUserRank */
  int nRanks;  /* as ncclCommCount */
  int cudaDev; /* as ncclCommCuDevice */
  int nvmlDev; /* -1, because oxccl does not use NVML */
  bool deviceApiSupport;
  bool multimemSupport;
  ncclGinType_t ginType;
  int nLsaTeams; /* nRanks */
  bool hostRmaSupport;
  ncclGinType_t railedGinType;
  uint64_t commHash; /* the same on all ranks, and different for another communicator */
  int ginMinStride;
  ncclGinConnectionType_t ginConnectionType;
  bool ginSupport[64];
  size_t devCommRuntimeVersionSize;
  bool cftSupport;
  bool cftMulticastSupport;
  bool cftCountedSupport;
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER                                                          \
  {                                                                                               \
    sizeof(ncclCommProperties_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, 0, 0, 0, 0, false, false,    \
        NCCL_GIN_TYPE_NONE, 0, false, NCCL_GIN_TYPE_NONE, 0, 0, NCCL_GIN_CONNECTION_NONE,         \
        {false}, 0, false, false, false                                                           \
  }

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *props);

/* `nRanks` ranks that are `stride` apart, of which this rank is number `rank`. */
typedef struct ncclTeam {
  int nRanks, rank, stride;
} ncclTeam_t;

/* These return an empty team if `comm` is not ready. */
ncclTeam_t ncclTeamWorld(ncclComm_t comm);
ncclTeam_t ncclTeamLsa(ncclComm_t comm);
ncclTeam_t ncclTeamRail(ncclComm_t comm);

/* The number of the team's `rank` in the world or in the LSA team, or -1 if it is not there. */
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank);

/* ---- Memory ---- */

/* A collective that waits for the calls on streams, frees the communicator's GPU memory, and
 * rejects calls until ncclCommResume. Every send must have been received. If any rank's process has
 * a graph that has captured a call, all ranks keep their memory, and the graph stays valid. */
#define NCCL_SUSPEND_MEM 1
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);

/* A collective that allocates the memory again. After an error, `comm` is still suspended. */
ncclResult_t ncclCommResume(ncclComm_t comm);

typedef enum {
  ncclStatGpuMemSuspend = 0,   /* bytes that suspending would free now */
  ncclStatGpuMemSuspended = 1, /* 1 if the communicator is suspended, and otherwise 0 */
  ncclStatGpuMemPersist = 2,   /* bytes that must stay because of a graph */
  ncclStatGpuMemTotal = 3      /* the sum of both */
} ncclCommMemStat_t;

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value);

/* Allocates on the current GPU. With no GPU, allocates host memory that peers on the host can read
 * without a copy. */
ncclResult_t ncclMemAlloc(void **ptr, size_t size);
ncclResult_t ncclMemFree(void *ptr);

/* Promises that a buffer stays allocated until it is deregistered or the communicator is freed,
 * so that a network need register it only once, and other GPUs can read it in place. Calls work
 * with or without this. */
ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buff, size_t size, void **handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle);

/* The same. A window is not symmetric memory, and a kernel cannot use it. */
typedef struct ncclWindow_vidmem *ncclWindow_t;
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win,
                                    int winFlags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win);

/* Stores the `buff` that the window was registered with. */
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void **outUserPtr);

/* ---- Types and operators ---- */

typedef enum {
  ncclInt8 = 0,
  ncclUint8 = 1,
  ncclInt32 = 2,
  ncclUint32 = 3,
  ncclInt64 = 4,
  ncclUint64 = 5,
  ncclFloat16 = 6,
  ncclFloat32 = 7,
  ncclFloat64 = 8,
  ncclBfloat16 = 9,
  ncclFloat8e4m3 = 10,
  ncclFloat8e5m2 = 11,
  ncclNumTypes = 12,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum {
  ncclSum = 0,
  ncclProd = 1,
  ncclMax = 2,
  ncclMin = 3,
  ncclAvg = 4,
  ncclNumOps = 5, /* those that a program creates start here */
  ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum {
  ncclScalarDevice = 0,       /* read as each call runs; if pageable, as it is made */
  ncclScalarHostImmediate = 1 /* read now */
} ncclScalarResidence_t;

/* Makes an operator, for one type and communicator, that sums each rank's input times its scalar. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Collectives ----
 *
 * A count is of one rank's block, in elements. A call is in place if its buffers are the same, or
 * the smaller is this rank's block of the larger. A buffer that a rank does not use may be NULL.
 * A call with a count of 0 does nothing, and the other ranks need not make it. */

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream);
ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream);
ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream);
ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream);

/* An option for another vendor's library. oxccl ignores it. */
typedef struct ncclConfigExt {
  struct ncclConfigExt *next;
  struct {
    int vendorId;
    int optionId;
  } key;
  union {
    int i;
    const char *s;
    void *raw;
  } val;
} ncclConfigExt_t;

/* Start from NCCL_COLLCONFIG_INITIALIZER. oxccl reads the three fields that have a comment. */
typedef struct ncclCollConfig_v23200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  ncclConfigExt_t *ext;
  int minCTAs;
  int maxCTAs;
  int nvlsCTAs;
  int cgaClusterSize;
  const char *algSelection; /* NULL, or a list that allows all that NCCL_ALGO allows */
  int forceAlgSelection;    /* 0: algSelection is ignored */
  int CTAPolicy;
  uint64_t userProfilerTag;
  cudaEvent_t launchCompletionEvent; /* NULL, or recorded on the stream before the call */
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                               \
  {                                                                                               \
    sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NULL, INT_MIN, INT_MIN, INT_MIN, \
        INT_MIN, NULL, 1, INT_MIN, 0, NULL                                                        \
  }

/* The same collectives, each with a config or NULL. */
ncclResult_t ncclAllReduceConfig(const void *sendbuff, void *recvbuff, size_t count,
                                 ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclReduceConfig(const void *sendbuff, void *recvbuff, size_t count,
                              ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclReduceScatterConfig(const void *sendbuff, void *recvbuff, size_t recvcount,
                                     ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclBroadcastConfig(const void *sendbuff, void *recvbuff, size_t count,
                                 ncclDataType_t datatype, int root, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclAllGatherConfig(const void *sendbuff, void *recvbuff, size_t sendcount,
                                 ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config);
ncclResult_t ncclAlltoAllConfig(const void *sendbuff, void *recvbuff, size_t count,
                                ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t *config);
ncclResult_t ncclGatherConfig(const void *sendbuff, void *recvbuff, size_t count,
                              ncclDataType_t datatype, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclScatterConfig(const void *sendbuff, void *recvbuff, size_t count,
                               ncclDataType_t datatype, int root, ncclComm_t comm,
                               cudaStream_t stream, const ncclCollConfig_t *config);

/* Messages between two ranks match in order. A send may wait for its receive, so put those that
 * depend on each other in a group. */
ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream);

/* ---- Groups ----
 *
 * A thread's calls between ncclGroupStart and ncclGroupEnd, on any communicators, start together at
 * the outermost ncclGroupEnd. If any call was rejected, none starts, and the end returns that error. */

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

#define NCCL_UNDEF_FLOAT -1.0f
typedef struct ncclSimInfo_v22200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime; /* microseconds */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER                                                                 \
  { sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT }

/* Ends a group without making its calls, and predicts their time in host memory. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *simInfo);

typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int mode;
  const char *psk; /* a string of at least 32 bytes, which is copied */
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER                                                        \
  { sizeof(ncclEncryptionConfig_t), 0xcafebeef, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE, NULL }

/* With a key, the process's later ids and jobs encrypt their data on every network, and admit only
 * ranks that have the same key. NULL or NCCL_ENCRYPTION_MODE_NONE restores the default, under which
 * TCP between hosts is still encrypted. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config);

#ifdef __cplusplus
}
#endif

#endif
