// The primitives that the kernels need, for NVIDIA and AMD. The tests define the same names for the
// CPU.

#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __attribute__((noinline))
#define SHARED __shared__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// A wait reads the host's abort word once in this many polls, each of which takes about 0.5 us.
constexpr u32 POLLS_PER_CHECK = 256;

#ifdef __HIP__
// Marks memory as not being the block's own, which lets its loads complete in any order.
#define GLOBAL __attribute__((address_space(1)))

// A call would reach the block's shared memory by loads that wait for all earlier stores, so the
// stores to several peers would go one after another.
#define DATA_FUNCTION INLINE

// Inlines a function's calls. Clang leaves a long lambda as a call, with its captures on the stack.
#define FLATTEN __attribute__((flatten))

// Defines a kernel that passes its parameter to a function. The block first copies the parameter to
// its shared memory. Each later read would otherwise be a load from the kernel argument segment,
// which may be in the host's memory, and using it by name would copy it to each thread's stack.
#define KERNEL(name, Parameter, ...)                                            \
    extern "C" __global__ __launch_bounds__(THREADS) void name(Parameter) {     \
        static_assert(sizeof(Parameter) <= THREADS * sizeof(u64));              \
        SHARED Parameter parameter;                                             \
        const u64* words = (const u64*)__builtin_amdgcn_kernarg_segment_ptr();  \
        if (threadIdx.x < sizeof(Parameter) / sizeof(u64)) {                    \
            ((u64*)&parameter)[threadIdx.x] = words[threadIdx.x];               \
        }                                                                       \
        __syncthreads();                                                        \
        __VA_ARGS__(parameter);                                                 \
    }

// Loads a flag. Everything that its writer wrote earlier is then visible.
INLINE u64 acquire(u64 flag) {
    return __hip_atomic_load((GLOBAL u64*)flag, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

// Loads a flag, with no ordering.
INLINE u64 load_relaxed(u64 flag) {
    return __hip_atomic_load((GLOBAL u64*)flag, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// Stores a flag, with no ordering.
INLINE void store_relaxed(u64 flag, u64 value) {
    __hip_atomic_store((GLOBAL u64*)flag, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// Orders all that the block did before its last barrier ahead of this thread's later stores. The
// fence starts a write-back of the cache, and the compiler sometimes leaves out the wait for that.
INLINE void fence() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
    asm volatile("s_waitcnt vmcnt(0)" : : : "memory");
}

// Stores a flag, after everything that this thread has written or observed.
INLINE void release(u64 flag, u64 value) {
    fence();
    store_relaxed(flag, value);
}

// Adds 1 to a counter of the GPU's own that returns to 0 at `count`. Returns whether it did so.
INLINE bool is_last_of(u64 counter, u32 count) {
    return __builtin_amdgcn_atomic_inc32((u32*)counter, count - 1, __ATOMIC_RELAXED, "agent") ==
           count - 1;
}

// An acquire invalidates the caches, so a plain load after it sees fresh data. Packets have no
// acquire, and their data is loaded 4 bytes at a time, so those loads bypass the caches.
template <class T> INLINE T read(u64 address) {
    if constexpr (sizeof(T) == 16) {
        using Vector = u32 __attribute__((ext_vector_type(4)));
        const Vector word = *(const GLOBAL Vector*)address;
        return {{word.x, word.y, word.z, word.w}};
    } else if constexpr (sizeof(T) == 4) {
        return __hip_atomic_load((GLOBAL T*)address, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
    } else {
        return *(const GLOBAL T*)address;
    }
}

// Loads 4 or 16 bytes if `condition` holds, and otherwise gives zeros.
template <class T> INLINE T read_if(bool condition, u64 address) {
    return condition ? read<T>(address) : T{};
}

template <class T> INLINE void write(u64 address, T value) {
    if constexpr (sizeof(T) == 16) {
        using Vector = u32 __attribute__((ext_vector_type(4)));
        const auto& [a, b, c, d] = value.parts;
        *(GLOBAL Vector*)address = Vector{a, b, c, d};
    } else {
        *(GLOBAL T*)address = value;
    }
}

// Loads two adjacent packets. Each is loaded at once.
INLINE void load_packets(u64 address, u64& first, u64& second) {
    first = load_relaxed(address);
    second = load_relaxed(address + 8);
}

// Stores two adjacent packets. Each is stored at once.
INLINE void store_packets(u64 address, u64 first, u64 second) {
    store_relaxed(address, first);
    store_relaxed(address + 8, second);
}

INLINE u32 lowest_bit(u64 bits) { return __builtin_ctzll(bits); }
INLINE u32 bit_count(u64 bits) { return __builtin_popcountll(bits); }

// Called by the whole block after `polls` rounds that found nothing.
INLINE void pause(u32) { __builtin_amdgcn_s_sleep(1); }

// Waits for this wave's stores. A barrier does not, and a release covers only its own wave.
INLINE void drain() { __builtin_amdgcn_s_waitcnt(0); }

// Ends all of the process's work on the GPU with an error.
INLINE void trap() { __builtin_trap(); }
#else
// NVRTC takes many minutes to optimise such a function's loops inside those of a kernel plan.
#define DATA_FUNCTION OUTLINE
#define FLATTEN

// A block gets all of a multiprocessor's registers. With half of them, the kernels spill.
#define KERNEL(name, Parameter, ...)                         \
    extern "C" __global__ __launch_bounds__(THREADS, 1)      \
    void name(const __grid_constant__ Parameter parameter) { \
        __VA_ARGS__(parameter);                              \
    }

INLINE u64 acquire(u64 flag) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

INLINE u64 load_relaxed(u64 flag) {
    u64 value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

INLINE void release(u64 flag, u64 value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}

INLINE void store_relaxed(u64 flag, u64 value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}

INLINE void fence() { asm volatile("fence.acq_rel.sys;" : : : "memory"); }

INLINE bool is_last_of(u64 counter, u32 count) {
    u32 before;
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
    return before == count - 1;
}

// Volatile loads bypass the first-level cache, which is not coherent. The condition is a predicate,
// because at a branch the assembler may wait for the loads that are in flight.
template <class T> INLINE T read_if(bool condition, u64 address) {
    T value = {};
    if constexpr (sizeof(T) == 16) {
        u32* parts = value.parts;
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
                     "@p ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                     : "+r"(parts[0]), "+r"(parts[1]), "+r"(parts[2]), "+r"(parts[3])
                     : "l"(address), "r"(u32(condition)));
    } else {
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.volatile.global.u32 %0, [%1]; }"
                     : "+r"(value)
                     : "l"(address), "r"(u32(condition)));
    }
    return value;
}

template <class T> INLINE T read(u64 address) {
    if constexpr (sizeof(T) < 4) {
        return *(const volatile T*)__cvta_global_to_generic(address);
    } else {
        return read_if<T>(true, address);
    }
}

template <class T> INLINE void write(u64 address, T value) {
    *(T*)__cvta_global_to_generic(address) = value;
}

INLINE void load_packets(u64 address, u64& first, u64& second) {
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(first), "=l"(second)
                 : "l"(address));
}

INLINE void store_packets(u64 address, u64 first, u64 second) {
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(address), "l"(first), "l"(second));
}

INLINE u32 lowest_bit(u64 bits) { return __ffsll(bits) - 1; }
INLINE u32 bit_count(u64 bits) { return __popcll(bits); }

INLINE void pause(u32 polls) {
    if (polls > 64) __nanosleep(256);
}

// A release already covers what the block wrote before its last barrier.
INLINE void drain() {}

INLINE void trap() { asm volatile("trap;"); }
#endif

INLINE u32 block_index() { return blockIdx.x; }
INLINE u32 block_count() { return gridDim.x; }

// Calls `work` with the index of each thread of the block, waits for all threads, and tells each
// whether any returned true. This is the kernels' only barrier.
template <class Work> INLINE FLATTEN bool any_thread(Work work) {
    const bool found = work(u32(threadIdx.x));
    drain();
    return __syncthreads_or(found);
}
