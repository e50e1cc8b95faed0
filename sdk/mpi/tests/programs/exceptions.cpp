// An error handler that throws, as C++ programs install.

#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

static void raise(MPI_Comm *, int *code, ...) { throw *code; }

// The class of the error that a reduction of `count` ints throws.
static int thrown_by(int count, MPI_Op op) {
  int in[2] = {}, out[2], error_class = MPI_SUCCESS;
  try {
    MPI_Allreduce(in, out, count, MPI_INT, op, MPI_COMM_WORLD);
  } catch (int code) {
    MPI_Error_class(code, &error_class);
  }
  return error_class;
}

int main(int argc, char **argv) {
  int rank;
  MPI_Errhandler handler;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_create_errhandler(raise, &handler);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
  bool is_right = thrown_by(1, MPI_OP_NULL) == MPI_ERR_OP &&
                  thrown_by(1 + rank, MPI_SUM) == MPI_ERR_NOT_SAME &&
                  thrown_by(2, MPI_SUM) == MPI_SUCCESS;
  MPI_Finalize();
  return !is_right;
}
