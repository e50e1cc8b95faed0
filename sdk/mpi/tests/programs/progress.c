/* Programs that hang unless a rank drives the MPI library while it is in a collective. */

#include "harness.h"

enum { BYTES = 8 << 20 };

/* With gaps in the message, the receiver cannot fetch it without the sender's help. */
static MPI_Datatype every_other_int(void) {
  MPI_Datatype type;
  MPI_Type_vector(BYTES / 8, 1, 2, MPI_INT, &type);
  MPI_Type_commit(&type);
  return type;
}

static int *numbers(void) {
  int *ints = calloc(BYTES, 1);
  for (int at = 0; world_rank == 0 && at < BYTES / 4; at++) ints[at] = at;
  return ints;
}

static void pending_send(void) {
  int *ints = numbers();
  MPI_Request request = MPI_REQUEST_NULL;
  if (world_rank == 0) MPI_Isend(ints, 1, every_other_int(), 1, 0, MPI_COMM_WORLD, &request);
  if (world_rank == 1)
    MPI_Recv(ints, 1, every_other_int(), 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(world_rank > 1 || ints[BYTES / 4 - 2] == BYTES / 4 - 2);
}

/* The root of a broadcast never waits if its peer is ahead of it, but the send must still finish.
 */
static void pending_send_among_quick_calls(void) {
  int *ints = numbers(), is_done = 0;
  MPI_Request request;
  if (world_rank == 0) MPI_Isend(ints, 1, every_other_int(), 1, 0, MPI_COMM_WORLD, &request);
  if (world_rank == 1) MPI_Irecv(ints, 1, every_other_int(), 0, 0, MPI_COMM_WORLD, &request);
  while (!is_done) {
    if (world_rank == 1) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    if (world_rank == 0) usleep(5);
    MPI_Bcast(&is_done, 1, MPI_INT, 1, MPI_COMM_WORLD);
  }
  if (world_rank == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(world_rank > 1 || ints[BYTES / 4 - 2] == BYTES / 4 - 2);
}

static void window_lock(void) {
  static _Alignas(64) int total[16];
  int one = 1;
  MPI_Win window;
  MPI_Win_create(total, sizeof total, sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  for (int turn = 0; world_rank == 1 && turn < 20; turn++) {
    /* By now rank 0 has waited long enough to fall asleep, if it ever would. */
    usleep(5000);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    MPI_Accumulate(&one, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, window);
    MPI_Win_unlock(0, window);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Win_free(&window);
  CHECK(total[0] == (world_rank == 0 ? 20 : 0));
}

MAIN(CASE(pending_send), CASE(pending_send_among_quick_calls), CASE(window_lock))
