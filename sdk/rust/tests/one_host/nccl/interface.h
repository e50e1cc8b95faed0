/* NCCL's interface for network plugins at VERSION, declared apart from the SDK's Rust so that
 * each checks the other. */

#include <stddef.h>
#include <stdint.h>

#if VERSION >= 7
#define FROM_7(...) __VA_ARGS__
#else
#define FROM_7(...)
#endif
#if VERSION >= 8
#define FROM_8(...) __VA_ARGS__
typedef size_t region_size;
#else
#define FROM_8(...)
typedef int region_size;
#endif
#if VERSION >= 9
#define FROM_9(...) __VA_ARGS__
typedef size_t message_size;
#else
#define FROM_9(...)
typedef int message_size;
#endif
#if VERSION >= 10
#define FROM_10(...) __VA_ARGS__
#else
#define FROM_10(...)
#endif
#if VERSION == 10
#define ONLY_10(...) __VA_ARGS__
#else
#define ONLY_10(...)
#endif
#if VERSION >= 11
#define FROM_11(...) __VA_ARGS__
#else
#define FROM_11(...)
#endif

#define PASTE(a, b) a##b
#define NUMBERED(a, b) PASTE(a, b)
#define SYMBOL NUMBERED(ncclNetPlugin_v, VERSION)

enum { SYSTEM_ERROR = 2 };
enum { WARN = 2, INFO = 3, TRACE = 5 };
enum { HOST = 1, DEVICE = 2, DMA_BUF = 4 };

typedef void (*logger)(int, unsigned long, const char *, int, const char *, ...);

struct properties {
    char *name, *pci_path;
    uint64_t guid;
    int memory;
    FROM_8(int registrations_are_global;)
    FROM_9(int must_flush;)
    int speed, port;
    float latency;
    int connection_limit, group_limit;
    FROM_7(int offload, offload_version;)
    FROM_9(int member_count, members[VERSION >= 12 ? 8 : 4];)
    FROM_9(size_t message_limit, collective_limit;)
    FROM_11(int batch_limit;)
#if VERSION >= 12
    int16_t rail, plane;
#endif
};

struct table {
    const char *name;
    int (*init)(FROM_11(void **, uint64_t, int *, ) logger FROM_10(, void *));
    int (*devices)(int *);
    int (*properties)(int, struct properties *);
    int (*listen)(FROM_11(void *, ) int, void *, void **);
    int (*connect)(FROM_11(void *, ) int, ONLY_10(int *, ) void *, void ** FROM_7(, void **));
    int (*accept)(void *, void ** FROM_7(, void **));
    int (*register_memory)(void *, void *, region_size, int, void **);
    int (*register_dma_buf)(void *, void *, size_t, int, uint64_t, int, void **);
    int (*deregister)(void *, void *);
    int (*send)(void *, void *, message_size, int, void *, FROM_10(void *, ) void **);
    int (*receive)(void *, int, void **, message_size *, int *, void **,
                   FROM_10(void **, ) void **);
    int (*flush)(void *, int, void **, int *, void **, void **);
    int (*test)(void *, int *, int *);
    int (*close_send)(void *), (*close_receive)(void *), (*close_listen)(void *);
    FROM_7(void *offload[2];)
    FROM_9(void *fuse;)
    FROM_11(int (*finalize)(void *); void *hint;)
};
