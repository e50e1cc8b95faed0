/* The floors' loops over floats. The compiler vectorises them for this processor. */

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* The floors are compiled so that this stays a loop, which is faster than `memcpy` for a buffer
 * that two cores use in turn. */
static inline void copy(float *target, const float *source, size_t length) {
#pragma GCC ivdep
    for (size_t at = 0; at < length; at++) target[at] = source[at];
}

static inline void add(float *target, const float *a, const float *b, size_t length) {
#pragma GCC ivdep
    for (size_t at = 0; at < length; at++) target[at] = a[at] + b[at];
}

static inline void add_twice(float *first, float *second, const float *a, const float *b,
                             size_t length) {
#pragma GCC ivdep
    for (size_t at = 0; at < length; at++) first[at] = second[at] = a[at] + b[at];
}
