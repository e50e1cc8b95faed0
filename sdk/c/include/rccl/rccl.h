/* oxccl's C API for programs that were written for RCCL: all of nccl.h, on HIP's streams, and the
 * calls that only RCCL has. Link with librccl. It does not reduce 8-bit floats. */

#ifndef RCCL_H_
#define RCCL_H_

/* Programs written for RCCL count on getting HIP's headers from this one. Those compile only if a
 * platform has been chosen. */
#if defined(__has_include) && defined(__HIP_PLATFORM_AMD__)
#if __has_include(<hip/hip_runtime.h>)
#define OXCCL_HAS_HIP_HEADERS 1
#include <hip/hip_runtime.h>
#include <hip/hip_fp16.h>
#endif
#endif
#ifndef OXCCL_HAS_HIP_HEADERS
typedef struct ihipStream_t *hipStream_t;
#endif

#define OXCCL_RCCL 1
#include "../nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sends `sendcounts[r]` elements from `sdispls[r]` in `sendbuff` to each rank `r`, and receives
 * `recvcounts[r]` elements from it at `rdispls[r]` in `recvbuff`. The buffers must not overlap. */
ncclResult_t ncclAlltoAllv(const void *sendbuff, const size_t sendcounts[], const size_t sdispls[],
                           void *recvbuff, const size_t recvcounts[], const size_t rdispls[],
                           ncclDataType_t datatype, ncclComm_t comm, hipStream_t stream);

/* RCCL's older names for ncclAlltoAll and ncclAlltoAllv. */
ncclResult_t ncclAllToAll(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, hipStream_t stream);
ncclResult_t ncclAllToAllv(const void *sendbuff, const size_t sendcounts[], const size_t sdispls[],
                           void *recvbuff, const size_t recvcounts[], const size_t rdispls[],
                           ncclDataType_t datatype, ncclComm_t comm, hipStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
