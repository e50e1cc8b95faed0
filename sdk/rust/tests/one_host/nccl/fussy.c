/* A network plugin for NCCL's interface, over Unix sockets. It makes its host wait wherever it
 * may, and aborts if the host breaks a rule. Its "device memory" is host memory, in which a
 * message shows only once it has been flushed.
 *
 * Define VERSION, and any of:
 *   BLOCKS      connect and accept wait for each other
 *   SIZELESS    test gives no sizes
 *   GIVES_ROOM  test gives the size of the buffer
 *   INIT_FAILS  init fails, with a warning
 *   OFFLOADS    its devices need kernels on the GPU
 *   DEVICES=n   it has that many devices (1)
 *   NAME="..."  its name ("Fussy") */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "interface.h"

#ifndef DEVICES
#define DEVICES 1
#endif
#ifndef NAME
#define NAME "Fussy"
#endif
#ifndef BLOCKS
#define BLOCKS 0
#endif
#define REQUESTS (VERSION == 6 ? 8 : 32)
#define RULE(kept) \
    ((kept) ? (void)0 : (fprintf(stderr, "the host broke a rule: %s\n", #kept), abort()))

/* For the tests to read. */
_Atomic int fussy_inits, fussy_contexts, fussy_open, fussy_dma_bufs;

static logger say;

struct context {
    _Atomic int open;
};

struct handle {
    char name[8];
    socklen_t length;
    /* The progress of connect. */
    int tries;
    struct handle *home;
};

struct listener {
    struct context *context;
    int socket, tries;
    _Atomic int is_accepting, has_accepted;
};

struct region {
    struct comm *comm;
    char *start, *staged;
    size_t size;
};

struct request {
    struct comm *comm;
    char *data;
    /* The size of the message, which goes before it, and how much of the two has moved. */
    uint64_t size, room, moved;
};

struct comm {
    struct context *context;
    int socket, sends, regions, tries;
    unsigned posted, done;
    struct request requests[REQUESTS], flush;
    struct region *flushed;
};

static int fail(const char *what) {
    say(WARN, 0, __FILE__, __LINE__, "fussy: %s: %s", what, strerror(errno));
    return SYSTEM_ERROR;
}

static void *count_open(struct context *context, int change) {
    RULE(context);
    context->open += change;
    fussy_open += change;
    return context;
}

static int finalize(void *context) {
    RULE(((struct context *)context)->open == 0);
    fussy_contexts--;
    free(context);
    return 0;
}

#if VERSION < 11
static struct context *context;
#endif

static int devices(int *count) {
    *count = DEVICES;
    return 0;
}

static int get_properties(int device, struct properties *properties) {
    static char *names[] = {"fussy0", "fussy1"};
    static char *paths[] = {"/sys/devices/pcie004:00/e004:00:00.0",
                            "/sys/devices/pcie003:00/e003:00:00.0"};
    RULE(device >= 0 && device < DEVICES);
    /* No field may be taken for one of the few that matter. */
    memset(properties, 0x55, sizeof *properties);
    properties->name = names[device];
    properties->pci_path = paths[device];
    properties->memory = device ? HOST | DEVICE : HOST | DEVICE | DMA_BUF;
    properties->speed = 25000;
#ifndef OFFLOADS
    FROM_7(properties->offload = 0);
#endif
    FROM_9(properties->message_limit = 100 << 20);
    return 0;
}

static int listen_on(FROM_11(void *context, ) int device, void *opaque, void **made) {
    RULE(device >= 0 && device < DEVICES);
    struct listener *listener = *made = calloc(1, sizeof *listener);
    struct sockaddr_un address = {AF_UNIX, ""};
    struct handle *handle = memset(opaque, 0, 128);
    listener->context = count_open(context, 1);
    int flags = SOCK_CLOEXEC | (BLOCKS ? 0 : SOCK_NONBLOCK);
    listener->socket = socket(AF_UNIX, SOCK_STREAM | flags, 0);
    handle->length = sizeof address;
    /* Given no name, the kernel picks an abstract one. */
    if (bind(listener->socket, (void *)&address, sizeof address.sun_family) ||
        listen(listener->socket, 8) ||
        getsockname(listener->socket, (void *)&address, &handle->length))
        return fail("listen");
    memcpy(handle->name, address.sun_path, sizeof handle->name);
    return 0;
}

static struct comm *new_comm(struct context *context, int socket, int sends) {
    struct comm *comm = calloc(1, sizeof *comm);
    *comm = (struct comm){.context = count_open(context, 1), .socket = socket, .sends = sends};
    return comm;
}

static int connect_to(FROM_11(void *context, ) int device, ONLY_10(int *traffic_class, )
                      void *opaque, void **made FROM_7(, void **on_gpu)) {
    struct handle *handle = opaque;
    RULE(device >= 0 && device < DEVICES);
    RULE(handle->tries == 0 || handle->home == handle);
    ONLY_10(RULE(*traffic_class == -1));
    FROM_7(RULE(*on_gpu == NULL));
    handle->home = handle;
    *made = NULL;
    if (!BLOCKS && handle->tries++ < 3) return 0;
    struct sockaddr_un address = {AF_UNIX, ""};
    memcpy(address.sun_path, handle->name, sizeof handle->name);
    int own = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    char welcome;
    if (connect(own, (void *)&address, handle->length) || (BLOCKS && read(own, &welcome, 1) != 1)) {
        int status = fail("connect");
        close(own);
        return status;
    }
    *made = new_comm(context, own, 1);
    return 0;
}

static int accept_from(void *opaque, void **made FROM_7(, void **on_gpu)) {
    struct listener *listener = opaque;
    RULE(!listener->has_accepted);
    FROM_7(RULE(*on_gpu == NULL));
    *made = NULL;
    if (!BLOCKS && listener->tries++ < 3) return 0;
    listener->is_accepting = 1;
    int own = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC);
    listener->is_accepting = 0;
    if (own < 0) return errno == EAGAIN ? 0 : fail("accept");
    if (BLOCKS) send(own, "", 1, MSG_NOSIGNAL);
    listener->has_accepted = 1;
    *made = new_comm(listener->context, own, 0);
    return 0;
}

static int register_memory(void *opaque, void *start, region_size size, int kind, void **made) {
    struct comm *comm = opaque;
    struct region *region = *made = malloc(sizeof *region);
    RULE(kind == HOST || kind == DEVICE);
    int is_staged = kind == DEVICE && !comm->sends;
    *region = (struct region){comm, start, is_staged ? calloc(1, size) : NULL, size};
    comm->regions++;
    return 0;
}

static int register_dma_buf(void *comm, void *start, size_t size, int kind, uint64_t offset,
                            int descriptor, void **made) {
    RULE(kind == DEVICE && offset == 4096 && fcntl(descriptor, F_GETFD) >= 0);
    fussy_dma_bufs++;
    return register_memory(comm, start, size, kind, made);
}

static int deregister(void *comm, void *opaque) {
    struct region *region = opaque;
    RULE(region->comm == comm);
    region->comm->regions--;
    region->comm = NULL;
    free(region->staged);
    free(region);
    return 0;
}

static void admit(struct comm *comm, char *data, size_t size, struct region *region) {
    RULE(region && region->comm == comm);
    RULE(data >= region->start && data + size <= region->start + region->size);
    RULE(comm->posted - comm->done + (comm->flushed != NULL) < REQUESTS);
}

static int post(struct comm *comm, char *data, size_t size, struct region *region, void **made) {
    admit(comm, data, size, region);
    *made = NULL;
    if (comm->tries++ % 5 < 2) return 0;
    struct request *request = *made = &comm->requests[comm->posted++ % REQUESTS];
    if (region->staged) data = region->staged + (data - region->start);
    *request = (struct request){comm, data, size, size, 0};
    return 0;
}

static int start_send(void *comm, void *data, message_size size, int tag, void *region,
                      FROM_10(void *event, ) void **made) {
    RULE(((struct comm *)comm)->sends && tag == 0);
    FROM_10(RULE(event == NULL));
    return post(comm, data, size, region, made);
}

static int start_receive(void *comm, int count, void **data, message_size *sizes, int *tags,
                         void **regions, FROM_10(void **events, ) void **made) {
    RULE(!((struct comm *)comm)->sends && count == 1 && tags[0] == 0 && *made == NULL);
    FROM_10(RULE(events[0] == NULL));
    return post(comm, data[0], sizes[0], regions[0], made);
}

static int flush(void *opaque, int count, void **data, int *sizes, void **regions, void **made) {
    struct comm *comm = opaque;
    admit(comm, data[0], sizes[0], regions[0]);
    RULE(count == 1 && sizes[0] > 0 && !comm->flushed);
    comm->flushed = regions[0];
    RULE(comm->flushed->staged);
    comm->flush = (struct request){comm, data[0], sizes[0], 0, 0};
    *made = &comm->flush;
    return 0;
}

static int test(void *opaque, int *done, int *size) {
    struct request *request = opaque;
    struct comm *comm = request->comm;
    *done = 0;
    if (request == &comm->flush) {
        struct region *region = comm->flushed;
        RULE(region);
        if (request->moved++ < 3) return 0;
        memcpy(request->data, region->staged + (request->data - region->start), request->size);
        comm->flushed = NULL;
        *done = 1;
        return 0;
    }
    RULE(comm->done != comm->posted && request == &comm->requests[comm->done % REQUESTS]);
    while (request->moved < 8 || request->moved < 8 + request->size) {
        int is_size = request->moved < 8;
        RULE(is_size || request->size <= request->room);
        char *at = is_size ? (char *)&request->size + request->moved
                           : request->data + request->moved - 8;
        size_t left = (is_size ? 8 : 8 + request->size) - request->moved;
        errno = ECONNRESET;
        ssize_t moved = comm->sends ? send(comm->socket, at, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                    : recv(comm->socket, at, left, MSG_DONTWAIT);
        if (moved <= 0) return errno == EAGAIN ? 0 : fail("test");
        request->moved += moved;
    }
    comm->done++;
    *done = 1;
#if defined GIVES_ROOM
    if (size) *size = request->room;
#elif !defined SIZELESS
    if (size) *size = request->size;
#endif
    return 0;
}

static int close_comm(struct comm *comm, int sends) {
    RULE(comm->sends == sends && comm->regions == 0);
    close(comm->socket);
    count_open(comm->context, -1);
    free(comm);
    return 0;
}

static int close_send(void *comm) { return close_comm(comm, 1); }
static int close_receive(void *comm) { return close_comm(comm, 0); }

static int close_listen(void *opaque) {
    struct listener *listener = opaque;
    RULE(!listener->is_accepting);
    close(listener->socket);
    count_open(listener->context, -1);
    free(listener);
    return 0;
}

static int init(FROM_11(void **made, uint64_t id, int *traffic_class, ) logger given
                FROM_10(, void *profiler));

/* What follows the table is not part of it, and must not be taken for a function. */
struct {
    struct table table;
    uintptr_t beyond[8];
} SYMBOL = {{.name = "not started", .init = init}, {1, 1, 1, 1, 1, 1, 1, 1}};

static int init(FROM_11(void **made, uint64_t id, int *traffic_class, ) logger given
                FROM_10(, void *profiler)) {
    RULE(fussy_inits++ == 0 || VERSION >= 11);
    FROM_11(RULE(*traffic_class == -1));
    FROM_10(RULE(profiler));
    say = given;
#ifdef INIT_FAILS
    errno = ENODEV;
    return fail("init");
#endif
    say(INFO, 1, __FILE__, __LINE__, "fussy: v%d, %s, %.2f, %lld%%\n", VERSION,
        "text", 1.5, 1LL << 40);
    say(WARN, ~0UL, __FILE__, __LINE__, "fussy: %s", "a warning");
    say(TRACE, 1, __FILE__, __LINE__, "fussy: a detail");
    FROM_11(void *context);
    context = calloc(1, sizeof(struct context));
    FROM_11(*made = context);
    fussy_contexts++;
    /* Some plugins fill in their tables only now. */
    if (!SYMBOL.table.devices)
        SYMBOL.table = (struct table){
            NAME, init, devices, get_properties, listen_on, connect_to, accept_from,
            register_memory, register_dma_buf, deregister, start_send, start_receive, flush, test,
            close_send, close_receive, close_listen FROM_11(, .finalize = finalize)};
    return 0;
}
