// Runs a kernel's blocks on the calling thread, as many at once as the device has room for.

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <list>
#include <memory>
#include <vector>

// Device addresses from `start` to `end`, and where the first of them is on the host.
struct Range {
    uint64_t start, end;
    char* host;
};

// These are in kernel.rs, and take the launch that it passed.
extern "C" {
bool stand_in_resolve(void* launch, uint64_t address, size_t size, Range* range);
bool stand_in_admit(void* launch);
void stand_in_retire(void* launch);
bool stand_in_rest(void* launch, uint32_t polls);
void stand_in_trap(void* launch);
}

namespace grid {

constexpr size_t STACK = 256 << 10;

struct Block {
    uint32_t index;
    bool finished = false;
    uint32_t polls = 0;
    std::unique_ptr<char[]> stack{new char[STACK]};
    ucontext_t context;
};

struct Grid {
    void* launch;
    uint32_t kernel, blocks;
    const void* parameter;
    bool faulted = false;
    Block* running = nullptr;
    std::vector<Range> ranges = {};
    ucontext_t scheduler = {};
};

thread_local Grid* current;

void pause(uint32_t polls) {
    current->running->polls = polls;
    swapcontext(&current->running->context, &current->scheduler);
}

void trap() {
    stand_in_trap(current->launch);
    current->faulted = true;
    setcontext(&current->scheduler);
}

// A GPU also faults on an access that is not aligned to its size.
void* translate(uint64_t address, size_t size) {
    Grid& grid = *current;
    for (const Range& range : grid.ranges) {
        if (address >= range.start && address + size <= range.end && (address & (size - 1)) == 0) {
            return range.host + (address - range.start);
        }
    }
    Range range;
    if (!stand_in_resolve(grid.launch, address, size, &range)) {
        grid.faulted = true;
        setcontext(&grid.scheduler);
    }
    grid.ranges.push_back(range);
    return range.host + (address - range.start);
}

}  // namespace grid

namespace {
namespace kernels {
#include "kernels.hh"
}  // namespace kernels

static_assert(sizeof(kernels::Batch) <= 4096 - 256, "parameters get 4 KiB, less what HIP adds");

void run_block() {
    grid::Grid& grid = *grid::current;
    kernels::KERNELS[grid.kernel](*static_cast<const kernels::Batch*>(grid.parameter));
    grid.running->finished = true;
}

void start(grid::Grid& grid, grid::Block& block, uint32_t index) {
    block.index = index;
    getcontext(&block.context);
    block.context.uc_stack = {block.stack.get(), 0, grid::STACK};
    block.context.uc_link = &grid.scheduler;
    makecontext(&block.context, run_block, 0);
}

}  // namespace

extern "C" void stand_in_run(void* launch, uint32_t kernel, uint32_t blocks,
                             const void* parameter) {
    grid::Grid grid = {launch, kernel, blocks, parameter};
    grid::current = &grid;
    std::list<grid::Block> resident;
    // Blocks start from the last, and one that never pauses ends before the next starts.
    for (uint32_t waiting = blocks, stalls = 0; !grid.faulted;) {
        const bool admitted = waiting > 0 && stand_in_admit(launch);
        if (admitted) start(grid, resident.emplace_back(), --waiting);
        uint32_t polls = admitted ? 0 : stalls++;
        for (auto block = resident.begin(); block != resident.end() && !grid.faulted;) {
            grid.running = &*block;
            swapcontext(&grid.scheduler, &block->context);
            polls = std::min(polls, block->polls);
            if (block->finished) stand_in_retire(launch);
            block = block->finished ? resident.erase(block) : std::next(block);
        }
        if (waiting == 0 && resident.empty()) break;
        if (admitted) continue;
        // What was mapped may have gone by the next round.
        grid.ranges.clear();
        grid.faulted |= !stand_in_rest(launch, polls);
    }
    for (size_t left = resident.size(); left > 0; left--) stand_in_retire(launch);
}
