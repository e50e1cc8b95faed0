/* The floor over loopback TCP: an all-reduce between two ranks on one polled socket, with no
 * headers, no acknowledgements and no checks. */

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>

#include "rank.c"
#include "loops.c"

/* The bytes that a rank adds up at a time, and the most that it sends ahead of those. */
enum { CHUNK = 256 * 1024, AHEAD = 2 * CHUNK };

static int connection;

/* The first rank leaves its listener's address in a file, and the other reads until it is whole. */
static void join(struct bench *b, const char *socket_path) {
    b->rank = atoi(getenv("RANK"));
    b->ranks = atoi(getenv("WORLD_SIZE"));
    if (b->ranks != 2) refuse("of more than two ranks");
    char path[4096];
    snprintf(path, sizeof path, "%s.floor", socket_path);
    const int file = open(path, O_RDWR | O_CREAT, 0600);
    connection = socket(AF_INET, SOCK_STREAM, 0);
    if (file < 0 || connection < 0) fail(path);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *const generic = (struct sockaddr *)&address;
    socklen_t size = sizeof address;
    if (b->rank == 0) {
        if (bind(connection, generic, size) || listen(connection, 1) ||
            getsockname(connection, generic, &size) || write(file, &address, size) != size ||
            (connection = accept(connection, NULL, NULL)) < 0)
            fail("listening");
    } else {
        while (pread(file, &address, size, 0) != size) usleep(1000);
        if (connect(connection, generic, size)) fail("connecting");
    }
    setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(connection, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

static void *allocate_shared(size_t bytes) {
    (void)bytes;
    refuse("on shared buffers");
}

static size_t moved(ssize_t result) {
    if (result == 0 || (result < 0 && errno != EAGAIN)) fail("the floor's connection");
    return result < 0 ? 0 : result;
}

static void all_reduce(const float *input, float *output, size_t bytes) {
    static _Alignas(PAGE) float arrived[CHUNK / sizeof(float)];
    for (size_t sent = 0, added = 0, received = 0; sent < bytes || added < bytes;) {
        const size_t sendable = least(bytes, added + AHEAD) - sent;
        const size_t wanted = least(CHUNK, bytes - added);
        if (sendable > 0)
            sent += moved(send(connection, (char *)input + sent, sendable,
                               MSG_DONTWAIT | MSG_NOSIGNAL));
        if (received < wanted)
            received += moved(recv(connection, (char *)arrived + received, wanted - received,
                                   MSG_DONTWAIT));
        if (received == wanted) {
            const size_t at = added / sizeof(float);
            add(output + at, input + at, arrived, wanted / sizeof(float));
            added += wanted;
            received = 0;
        }
    }
}

static void barrier(void) { all_reduce(&(float){0}, &(float){0}, sizeof(float)); }

static void call_on_floats(const struct bench *b, int root) {
    (void)root;
    if (b->work != ALL_REDUCE) refuse(NAMES[b->work]);
    all_reduce(b->input, b->output, b->count * sizeof(float));
}

static void leave(void) {}
