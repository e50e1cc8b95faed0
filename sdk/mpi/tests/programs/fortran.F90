! Collectives through the Fortran interface that MPIF_H, USE_MPI or USE_MPI_F08 selects. With an
! argument, the program makes only a barrier, for a job whose other ranks are in C.

#define CHECK(condition) if (.not. (condition)) error stop __LINE__

#ifdef USE_MPI_F08
#define HANDLE(kind) type(kind)
#else
#define HANDLE(kind) integer
#endif

module operators
#ifdef USE_MPI_F08
  use mpi_f08
#elif defined(USE_MPI)
  use mpi
#endif
  implicit none
#ifdef MPIF_H
  include 'mpif.h'
#endif
contains
  ! Appends the higher ranks' digits to the lower ranks', which does not commute.
#ifdef USE_MPI_F08
  subroutine append(lower_address, higher_address, count, datatype)
    use, intrinsic :: iso_c_binding, only : c_ptr, c_f_pointer
    type(c_ptr), value :: lower_address, higher_address
    integer :: count
    type(MPI_Datatype) :: datatype
    integer, pointer :: lower(:), higher(:)
    call c_f_pointer(lower_address, lower, [count])
    call c_f_pointer(higher_address, higher, [count])
#else
  subroutine append(lower, higher, count, datatype)
    integer :: count, datatype, lower(count), higher(count)
#endif
    higher = lower * 10**(1 + int(log10(real(higher) + 0.5))) + higher
  end subroutine
end module

program collectives
  use operators
  implicit none
  integer :: rank, size, error, peer, total(1), digits(1), all(0:7), counts(0:7), at(0:7)
  double precision :: reals(100), located(2)
  complex :: product(1)
  logical :: flags(3)
  character(len=5) :: word
  HANDLE(MPI_Comm) :: comm
  HANDLE(MPI_Op) :: op
  HANDLE(MPI_Datatype) :: precise

  call MPI_Init(error)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  if (command_argument_count() > 0) then
    call MPI_Finalize(error)
    stop
  end if
  call MPI_Comm_dup(MPI_COMM_WORLD, comm, error)
  call MPI_Comm_rank(comm, rank, error)
  call MPI_Comm_size(comm, size, error)

  reals = rank + 1
  call MPI_Allreduce(MPI_IN_PLACE, reals, 100, MPI_DOUBLE_PRECISION, MPI_SUM, comm, error)
  CHECK(error == MPI_SUCCESS .and. minval(reals) == size * (size + 1) / 2)
  call MPI_Type_create_f90_real(15, 300, precise, error)
  reals = rank
  call MPI_Allreduce(MPI_IN_PLACE, reals, 100, precise, MPI_MAX, comm, error)
  CHECK(minval(reals) == size - 1)
  located = [dble(abs(rank - 1)), dble(rank)]
  call MPI_Allreduce(MPI_IN_PLACE, located, 1, MPI_2DOUBLE_PRECISION, MPI_MINLOC, comm, error)
  CHECK(located(1) == 0 .and. located(2) == 1)
  product = (0, 2)
  call MPI_Allreduce(MPI_IN_PLACE, product, 1, MPI_COMPLEX, MPI_PROD, comm, error)
  CHECK(product(1) == (0, 2)**size)
  flags = [.true., rank == 1, .false.]
  call MPI_Allreduce(MPI_IN_PLACE, flags, 3, MPI_LOGICAL, MPI_LXOR, comm, error)
  CHECK((flags(1) .eqv. mod(size, 2) == 1) .and. flags(2) .and. .not. flags(3))

  call MPI_Op_create(append, .false., op, error)
  digits = rank + 1
  call MPI_Scan(digits, total, 1, MPI_INTEGER, op, comm, error)
  CHECK(total(1) == 12345678 / 10**(7 - rank))
  call MPI_Op_free(op, error)

  word = merge('hello', '     ', rank == 1)
  call MPI_Bcast(word, 5, MPI_CHARACTER, 1, comm, error)
  CHECK(word == 'hello')
  counts = 1
  at = [(size - 1 - peer, peer = 0, 7)]
  call MPI_Allgatherv(digits, 1, MPI_INTEGER, all, counts, at, MPI_INTEGER, comm, error)
  CHECK(all(0) == size .and. all(size - 1) == 1)

  call MPI_Comm_free(comm, error)
  call MPI_Finalize(error)
end program
