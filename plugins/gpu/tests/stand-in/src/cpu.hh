// What the kernels ask of a GPU, on the CPU. A block is a fiber, which runs its threads one after
// another, and every access to memory is checked and translated.

#define INLINE inline
#define OUTLINE inline
#define SHARED
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED
#define KERNEL(name, ...) \
    void name(const Batch& batch) { __VA_ARGS__(batch); }

template <class T> T* at(u64 address) {
    return static_cast<T*>(grid::translate(address, sizeof(T)));
}

inline u64 acquire(u64 flag) { return __atomic_load_n(at<u64>(flag), __ATOMIC_ACQUIRE); }
inline u64 peek(u64 flag) { return __atomic_load_n(at<u64>(flag), __ATOMIC_RELAXED); }
inline void poke(u64 flag, u64 value) { __atomic_store_n(at<u64>(flag), value, __ATOMIC_RELAXED); }
inline void release(u64 flag, u64 value) {
    __atomic_store_n(at<u64>(flag), value, __ATOMIC_RELEASE);
}
inline void pause(u32 polls) { grid::pause(polls); }
inline void trap() { grid::trap(); }

template <class T> T read(u64 address) {
    T value;
    __builtin_memcpy(&value, at<T>(address), sizeof(T));
    return value;
}

template <class T> void write(u64 address, T value) {
    __builtin_memcpy(at<T>(address), &value, sizeof(T));
}

inline u32 block_index() { return grid::current->running->index; }
inline u32 block_count() { return grid::current->blocks; }

// Backwards, so that no kernel gets by on the order in which threads are numbered.
template <class Work> bool any_thread(Work work) {
    bool found = false;
    for (u32 thread = THREADS; thread-- > 0;) found |= work(thread);
    return found;
}
