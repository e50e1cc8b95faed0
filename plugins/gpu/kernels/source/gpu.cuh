// The primitives that the kernels need, for NVIDIA and AMD. The tests define the same names for the
// CPU.

#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __attribute__((noinline))
#define SHARED __shared__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

#ifdef __HIP__
// Defines a kernel that passes its parameter to a function. It reads the parameter directly from
// the kernel argument segment, because using it by name would copy it to each thread's stack.
#define KERNEL(name, ...)                                                   \
    extern "C" __global__ __launch_bounds__(THREADS) void name(Batch) {     \
        __VA_ARGS__(*(const Batch*)__builtin_amdgcn_kernarg_segment_ptr()); \
    }

// Loads a flag. Everything that its writer wrote earlier is then visible.
INLINE u64 acquire(u64 flag) {
    return __hip_atomic_load((u64*)flag, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

// Loads a flag, with no ordering.
INLINE u64 load_relaxed(u64 flag) {
    return __hip_atomic_load((u64*)flag, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// Stores a flag, after everything that this thread has written or observed.
INLINE void release(u64 flag, u64 value) {
    __hip_atomic_store((u64*)flag, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
}

// Stores a flag, with no ordering.
INLINE void store_relaxed(u64 flag, u64 value) {
    __hip_atomic_store((u64*)flag, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// An acquire invalidates the caches, so a plain load after it sees fresh data.
template <class T> INLINE T read(u64 address) { return *(const T*)address; }

// Called by the whole block after `polls` rounds that found nothing.
INLINE void pause(u32) { __builtin_amdgcn_s_sleep(1); }

// Waits for this wave's stores. A barrier does not, and a release covers only its own wave.
INLINE void drain() { __builtin_amdgcn_s_waitcnt(0); }

// Ends all of the process's work on the GPU with an error.
INLINE void trap() { __builtin_trap(); }
#else
#define KERNEL(name, ...)                                 \
    extern "C" __global__ __launch_bounds__(THREADS, 2)   \
    void name(const __grid_constant__ Batch batch) {      \
        __VA_ARGS__(batch);                               \
    }

INLINE u64 acquire(u64 flag) {
    u64 value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

INLINE u64 load_relaxed(u64 flag) {
    u64 value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}

INLINE void release(u64 flag, u64 value) {
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}

INLINE void store_relaxed(u64 flag, u64 value) {
    asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}

// Volatile loads bypass the first-level cache, which is not coherent.
template <class T> INLINE T read(u64 address) {
    if constexpr (sizeof(T) == 16) {
        T word;
        asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(word.half[0]), "=l"(word.half[1])
                     : "l"(address));
        return word;
    } else {
        return *(const volatile T*)address;
    }
}

INLINE void pause(u32 polls) {
    if (polls > 64) __nanosleep(256);
}

// A release already covers what the block wrote before its last barrier.
INLINE void drain() {}

INLINE void trap() { asm volatile("trap;"); }
#endif

template <class T> INLINE void write(u64 address, T value) { *(T*)address = value; }

INLINE u32 block_index() { return blockIdx.x; }
INLINE u32 block_count() { return gridDim.x; }

// Calls `work` with the index of each thread of the block, waits for all threads, and tells each
// whether any returned true. This is the kernels' only barrier.
template <class Work> INLINE bool any_thread(Work work) {
    const bool found = work(u32(threadIdx.x));
    drain();
    return __syncthreads_or(found);
}
