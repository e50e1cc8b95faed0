// C functions around oneCCL's C++ API, for `oneccl.c`. An exception ends the job.

#include <mpi.h>

#include <oneapi/ccl.hpp>
#include <optional>

static std::optional<ccl::communicator> world;

static const auto FLOAT = ccl::datatype::float32;
static const auto SUM = ccl::reduction::sum;

extern "C" {

void oneccl_join(int *rank, int *ranks) {
    ccl::init();
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, ranks);
    auto store = *rank == 0 ? ccl::create_main_kvs() : nullptr;
    auto address = *rank == 0 ? store->get_address() : ccl::kvs::address_type();
    MPI_Bcast(address.data(), address.size(), MPI_BYTE, 0, MPI_COMM_WORLD);
    world = ccl::create_communicator(*ranks, *rank, *rank == 0 ? store : ccl::create_kvs(address));
}

void oneccl_barrier() { ccl::barrier(*world).wait(); }

void oneccl_all_reduce(const void *input, void *output, size_t count, bool is_bf16) {
    ccl::allreduce(input, output, count, is_bf16 ? ccl::datatype::bfloat16 : FLOAT, SUM, *world).wait();
}

void oneccl_broadcast(void *data, size_t count, int root) {
    ccl::broadcast(data, count, FLOAT, root, *world).wait();
}

void oneccl_reduce(const void *input, void *output, size_t count, int root) {
    ccl::reduce(input, output, count, FLOAT, SUM, root, *world).wait();
}

void oneccl_all_gather(const void *input, void *output, size_t count) {
    ccl::allgather(input, output, count, FLOAT, *world).wait();
}

void oneccl_reduce_scatter(const void *input, void *output, size_t count) {
    ccl::reduce_scatter(input, output, count, FLOAT, SUM, *world).wait();
}

void oneccl_all_to_all(const void *input, void *output, size_t count) {
    ccl::alltoall(input, output, count, FLOAT, *world).wait();
}

void oneccl_all_to_all_v(const void *input, const int *sent, void *output, const int *received) {
    const std::vector<size_t> sends(sent, sent + world->size());
    const std::vector<size_t> receives(received, received + world->size());
    ccl::alltoallv(input, sends, output, receives, FLOAT, *world).wait();
}

void oneccl_leave() {
    world.reset();
    MPI_Finalize();
}
}
