/* A profiling tool, which must still see the calls that the interposer takes. */

#include <mpi.h>
#include <stdio.h>

int MPI_Allreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
  fputs("profiled MPI_Allreduce\n", stderr);
  return PMPI_Allreduce(from, to, count, type, op, comm);
}
