/* The collectives that take an operator. */

#include "harness.h"

#include <complex.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>

enum function { ALLREDUCE, REDUCE, SCAN, EXSCAN, SCATTER_BLOCK, SCATTER, FUNCTIONS };
enum { MAX_RANKS = 8, UNTOUCHED = 0x55 };

/* A datatype and an operator, with the same arithmetic in C. */
struct algebra {
  MPI_Datatype type;
  MPI_Op op;
  size_t extent;
  void (*make)(void *item, int rank, int index);
  void (*apply)(const void *lower, void *higher, MPI_Op op);
  bool (*equal)(const void *a, const void *b);
};

static void make_call(const struct algebra *algebra, enum function function, int count,
                      bool is_in_place) {
  MPI_Comm comm = MPI_COMM_WORLD;
  MPI_Datatype type = algebra->type;
  MPI_Op op = algebra->op;
  size_t extent = algebra->extent;
  int rank = world_rank, root = count % world_size;

  /* This rank's result is `own` items, from item `first`, of the inputs of `ranks` ranks. */
  int counts[MAX_RANKS], total = count, own = count, first = 0;
  if (function >= SCATTER_BLOCK) {
    total = 0;
    for (int peer = 0; peer < world_size; peer++) {
      counts[peer] = function == SCATTER ? count * ((peer + 1) % 3) : count;
      if (peer == rank) first = total, own = counts[peer];
      total += counts[peer];
    }
  }
  int ranks = function == SCAN ? rank + 1 : function == EXSCAN ? rank : world_size;
  if (function == REDUCE && rank != root) ranks = 0, is_in_place = false;

  size_t bytes = (total + 1) * extent;
  char *input = malloc(bytes), *output = memset(malloc(bytes), UNTOUCHED, bytes);
  for (int index = 0; index < total; index++)
    algebra->make((is_in_place ? output : input) + index * extent, rank, index);
  void *from = is_in_place ? MPI_IN_PLACE : input,
       *to = function == REDUCE && !ranks ? NULL : output;
  switch (function) {
  case ALLREDUCE: MPI_Allreduce(from, to, count, type, op, comm); break;
  case REDUCE: MPI_Reduce(from, to, count, type, op, root, comm); break;
  case SCAN: MPI_Scan(from, to, count, type, op, comm); break;
  case EXSCAN: MPI_Exscan(from, to, count, type, op, comm); break;
  case SCATTER_BLOCK: MPI_Reduce_scatter_block(from, to, count, type, op, comm); break;
  default: MPI_Reduce_scatter(from, to, counts, type, op, comm);
  }

  char *expected = malloc(extent), *lower = malloc(extent);
  for (int index = 0; ranks > 0 && index < own; index++) {
    algebra->make(expected, ranks - 1, first + index);
    for (int peer = ranks - 2; peer >= 0; peer--) {
      algebra->make(lower, peer, first + index);
      algebra->apply(lower, expected, op);
    }
    CHECK(algebra->equal(output + index * extent, expected));
  }
  size_t written = (is_in_place ? total : ranks > 0 ? own : 0) * extent;
  for (size_t at = written; at < bytes; at++) CHECK(output[at] == UNTOUCHED);
  free(input), free(output), free(expected), free(lower);
}

static void make_all_calls(const struct algebra *algebra, const char *name, int count) {
  for (enum function function = ALLREDUCE; function < FUNCTIONS; function++)
    for (int is_in_place = 0; is_in_place < 2; is_in_place++) {
      TRYING("%s, function %d, count %d, in place %d", name, function, count, is_in_place);
      make_call(algebra, function, count, is_in_place);
    }
}

/* From -2 to 4. As unsigned numbers, the negative ones show whether min and max heed the sign. */
static int small(int rank, int index) { return (rank * 3 + index * (rank + 1)) % 7 - 2; }

#define ARITHMETIC op == MPI_SUM ? a + b : op == MPI_PROD ? a * b
#define ORDER op == MPI_MIN ? (a < b ? a : b) : op == MPI_MAX ? (a > b ? a : b)
#define BITS op == MPI_BAND ? a & b : op == MPI_BOR ? a | b : op == MPI_BXOR ? a ^ b
#define LOGIC op == MPI_LAND ? a && b : op == MPI_LOR ? a || b : op == MPI_LXOR ? !a != !b

#define INTEGER                                                                                    \
  ARITHMETIC:                                                                                      \
  ORDER:                                                                                           \
  BITS:                                                                                            \
  LOGIC
#define INTEGER_OPS                                                                                \
  MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR
#define REAL                                                                                       \
  ARITHMETIC:                                                                                      \
  ORDER
#define REAL_OPS MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX
#define ARITHMETIC_OPS MPI_SUM, MPI_PROD
#define BITS_OPS MPI_BAND, MPI_BOR, MPI_BXOR
#define LOGIC_OPS MPI_LAND, MPI_LOR, MPI_LXOR

#define SCALARS(X)                                                                                 \
  X(SIGNED_CHAR, signed char, INTEGER) X(UNSIGNED_CHAR, unsigned char, INTEGER)                    \
  X(SHORT, short, INTEGER) X(UNSIGNED_SHORT, unsigned short, INTEGER) X(INT, int, INTEGER)         \
  X(UNSIGNED, unsigned, INTEGER) X(LONG, long, INTEGER) X(UNSIGNED_LONG, unsigned long, INTEGER)   \
  X(LONG_LONG, long long, INTEGER) X(UNSIGNED_LONG_LONG, unsigned long long, INTEGER)              \
  X(INT8_T, int8_t, INTEGER) X(INT16_T, int16_t, INTEGER) X(INT32_T, int32_t, INTEGER)             \
  X(INT64_T, int64_t, INTEGER) X(UINT8_T, uint8_t, INTEGER) X(UINT16_T, uint16_t, INTEGER)         \
  X(UINT32_T, uint32_t, INTEGER) X(UINT64_T, uint64_t, INTEGER) X(AINT, MPI_Aint, INTEGER)         \
  X(OFFSET, MPI_Offset, INTEGER) X(COUNT, MPI_Count, INTEGER) X(CHAR, char, INTEGER)               \
  X(INTEGER1, int8_t, INTEGER) X(INTEGER2, int16_t, INTEGER) X(INTEGER4, int32_t, INTEGER)         \
  X(INTEGER8, int64_t, INTEGER) X(BYTE, unsigned char, BITS) X(C_BOOL, bool, LOGIC)                \
  X(CXX_BOOL, bool, LOGIC) X(FLOAT, float, REAL) X(DOUBLE, double, REAL)                           \
  X(LONG_DOUBLE, long double, REAL) X(REAL4, float, REAL) X(REAL8, double, REAL)                   \
  X(DOUBLE_PRECISION, double, REAL) X(C_FLOAT_COMPLEX, float complex, ARITHMETIC)                  \
  X(C_DOUBLE_COMPLEX, double complex, ARITHMETIC) X(CXX_FLOAT_COMPLEX, float complex, ARITHMETIC)  \
  X(CXX_DOUBLE_COMPLEX, double complex, ARITHMETIC) X(COMPLEX8, float complex, ARITHMETIC)         \
  X(COMPLEX16, double complex, ARITHMETIC) X(DOUBLE_COMPLEX, double complex, ARITHMETIC)           \
  X(C_LONG_DOUBLE_COMPLEX, long double complex, ARITHMETIC)                                        \
  X(CXX_LONG_DOUBLE_COMPLEX, long double complex, ARITHMETIC)

#define PAIRS(X)                                                                                   \
  X(SHORT_INT, short, int) X(2INT, int, int) X(LONG_INT, long, int) X(FLOAT_INT, float, int)       \
  X(DOUBLE_INT, double, int) X(LONG_DOUBLE_INT, long double, int) X(2INTEGER, int, int)            \
  X(2REAL, float, float) X(2DOUBLE_PRECISION, double, double)

#define IMAGINARY(T)                                                                               \
  _Generic((T)0, float complex: I, double complex: I, long double complex: I, default: 0)

#define DEFINE_SCALAR(name, T, rules)                                                              \
  static void make_##name(void *item, int rank, int index) {                                       \
    *(T *)item = small(rank, index) + IMAGINARY(T) * small(rank + 1, index);                       \
  }                                                                                                \
  static void apply_##name(const void *lower, void *higher, MPI_Op op) {                           \
    T a = *(const T *)lower, b = *(T *)higher;                                                     \
    *(T *)higher = rules : 0;                                                                      \
  }                                                                                                \
  static bool equal_##name(const void *a, const void *b) { return *(const T *)a == *(const T *)b; }

#define DEFINE_PAIR(name, V, L)                                                                    \
  struct pair_##name {                                                                             \
    V value;                                                                                       \
    L location;                                                                                    \
  };                                                                                               \
  static void make_##name(void *item, int rank, int index) {                                       \
    *(struct pair_##name *)item =                                                                  \
        (struct pair_##name){small(rank, index) / 2, (rank + index) % 5};                          \
  }                                                                                                \
  static void apply_##name(const void *lower, void *higher, MPI_Op op) {                           \
    struct pair_##name a = *(const struct pair_##name *)lower, *b = higher;                        \
    bool beats = op == MPI_MINLOC ? a.value < b->value : a.value > b->value;                       \
    if (beats || (a.value == b->value && a.location < b->location)) *b = a;                        \
  }                                                                                                \
  static bool equal_##name(const void *x, const void *y) {                                         \
    const struct pair_##name *a = x, *b = y;                                                       \
    return a->value == b->value && a->location == b->location;                                     \
  }

SCALARS(DEFINE_SCALAR)
PAIRS(DEFINE_PAIR)

/* Every operator gets one call, and one operator gets every form of call. */
static void try_operators(struct algebra algebra, const char *name, const MPI_Op *ops, int count) {
  static int turn;
  for (int index = 0; index < count; index++) {
    algebra.op = ops[index];
    TRYING("%s, operator %d", name, index);
    make_call(&algebra, ALLREDUCE, 21, false);
  }
  algebra.op = ops[turn++ % count];
  make_all_calls(&algebra, name, turn % 4 ? 9 : 5000);
}

#define TRY(name, extent, ...)                                                                     \
  {                                                                                                \
    MPI_Op ops[] = {__VA_ARGS__};                                                                  \
    struct algebra algebra = {MPI_##name,  MPI_OP_NULL,  extent,                                   \
                              make_##name, apply_##name, equal_##name};                            \
    try_operators(algebra, #name, ops, LENGTH(ops));                                               \
  }
#define TRY_SCALAR(name, T, rules) TRY(name, sizeof(T), rules##_OPS)
#define TRY_PAIR(name, V, L) TRY(name, sizeof(struct pair_##name), MPI_MINLOC, MPI_MAXLOC)

static void predefined(void) {
  SCALARS(TRY_SCALAR)
  PAIRS(TRY_PAIR)
  make_all_calls(&(struct algebra){MPI_INT, MPI_SUM, sizeof(int), make_INT, apply_INT, equal_INT},
                 "nothing", 0);

  /* A predefined operator applies to the elements of a derived type. */
  MPI_Datatype spaced;
  MPI_Type_create_resized(MPI_INT, 0, 3 * sizeof(int), &spaced);
  MPI_Type_commit(&spaced);
  struct algebra algebra = {spaced, MPI_MAX, 3 * sizeof(int), make_INT, apply_INT, equal_INT};
  if (world_rank == 1) algebra.type = MPI_INT, algebra.extent = sizeof(int);
  make_all_calls(&algebra, "spaced ints", 100);
}

/* The map x -> scale * x + offset. Composing maps does not commute. Odd ranks keep theirs in
   another layout, with a gap and with its members swapped. */
static int scale_at, offset_at, map_words;
static _Thread_local bool is_main_thread;

static void make_map(void *item, int rank, int index) {
  ((uint32_t *)item)[scale_at] = 2 * rank + index + 3;
  ((uint32_t *)item)[offset_at] = rank + 5 * index + 1;
}

static void compose(const void *lower, void *higher, MPI_Op op) {
  const uint32_t *a = lower;
  uint32_t *b = higher;
  b[offset_at] += b[scale_at] * a[offset_at];
  b[scale_at] *= a[scale_at];
  (void)op;
}

static bool equal_maps(const void *x, const void *y) {
  const uint32_t *a = x, *b = y;
  return a[scale_at] == b[scale_at] && a[offset_at] == b[offset_at];
}

static void compose_all(void *lower, void *higher, int *count, MPI_Datatype *type) {
  CHECK(is_main_thread);
  for (int index = 0; index < *count; index++)
    compose((uint32_t *)lower + index * map_words, (uint32_t *)higher + index * map_words,
            MPI_OP_NULL);
  /* A careless operator must not harm a peer's data. Large items may go to the library. */
  if (map_words < 10) memset(lower, 0, sizeof(uint32_t));
  (void)type;
}

static void add_all(void *lower, void *higher, int *count, MPI_Datatype *type) {
  CHECK(is_main_thread && *type == MPI_LONG_DOUBLE);
  CHECK(((uintptr_t)lower | (uintptr_t)higher) % _Alignof(long double) == 0);
  for (int index = 0; index < *count; index++)
    ((long double *)higher)[index] += ((long double *)lower)[index];
}

static void add_long_doubles(const void *lower, void *higher, MPI_Op op) {
  apply_LONG_DOUBLE(lower, higher, MPI_SUM);
  (void)op;
}

/* An item of `words` words, of which the first three hold a map. */
static struct algebra maps(int words) {
  MPI_Datatype members, type;
  scale_at = world_rank % 2 ? 2 : 0, offset_at = world_rank % 2 ? 0 : 1;
  map_words = words + world_rank % 2;
  MPI_Type_indexed(3, (int[]){1, 1, words - 2},
                   (int[]){scale_at, offset_at, map_words - (words - 2)}, MPI_UINT32_T, &members);
  MPI_Type_create_resized(members, 0, map_words * sizeof(uint32_t), &type);
  MPI_Type_commit(&type);
  MPI_Op op;
  MPI_Op_create(compose_all, false, &op);
  is_main_thread = true;
  return (struct algebra){type, op, map_words * sizeof(uint32_t), make_map, compose, equal_maps};
}

static void user_operators(void) {
  static const int COUNTS[] = {0, 1, 10, 30000};
  struct algebra ordered = maps(2);
  struct algebra commutative = {MPI_LONG_DOUBLE,  MPI_OP_NULL,      sizeof(long double),
                                make_LONG_DOUBLE, add_long_doubles, equal_LONG_DOUBLE};
  MPI_Op_create(add_all, true, &commutative.op);
  for (int index = 0; index < LENGTH(COUNTS); index++) {
    make_all_calls(&ordered, "maps", COUNTS[index]);
    make_all_calls(&commutative, "long doubles", COUNTS[index]);
  }
}

/* Items that are larger than oxccl's largest element. */
static void large_items(void) {
  struct algebra algebra = maps(5000);
  make_all_calls(&algebra, "large maps", 3);
}

static void add_floats(void *lower, void *higher, int *count, MPI_Datatype *type) {
  int bytes;
  MPI_Type_size(*type, &bytes);
  for (size_t at = 0; at < *count * (bytes / sizeof(float)); at++)
    ((float *)higher)[at] += ((float *)lower)[at];
}

static float rough(int rank, int index) {
  return ldexpf(1.0f / (rank + index % 97 + 3), (rank * 7 + index) % 11);
}

/* The sum of `count` ranks from `first`, in the documented pairwise order. */
static float pairwise_sum(int first, int count, int index) {
  if (count == 1) return rough(first, index);
  int half = 1;
  while (2 * half < count) half *= 2;
  return pairwise_sum(first, half, index) + pairwise_sum(first + half, count - half, index);
}

static void reproducible_sums(void) {
  enum { ITEM = 2000, MOST = 300 * ITEM };
  static float input[MOST], output[MOST];
  for (int index = 0; index < MOST; index++) input[index] = rough(world_rank, index);
  MPI_Op user;
  MPI_Op_create(add_floats, true, &user);
  MPI_Datatype large;
  MPI_Type_contiguous(ITEM, MPI_FLOAT, &large);
  MPI_Type_commit(&large);
  struct {
    MPI_Datatype type;
    MPI_Op op;
    int floats;
  } ways[] = {{MPI_FLOAT, MPI_SUM, 1},
              {MPI_C_FLOAT_COMPLEX, MPI_SUM, 2},
              {MPI_FLOAT, user, 1},
              {large, user, ITEM}};
  for (int way = 0; way < LENGTH(ways); way++)
    for (int floats = ITEM; floats <= MOST; floats *= 300) {
      TRYING("way %d, %d floats", way, floats);
      int count = floats / ways[way].floats;
      MPI_Allreduce(input, output, count, ways[way].type, ways[way].op, MPI_COMM_WORLD);
      for (int at = 0; at < floats; at += 7) CHECK(output[at] == pairwise_sum(0, world_size, at));
      MPI_Scan(input, output, count, ways[way].type, ways[way].op, MPI_COMM_WORLD);
      for (int at = 0; at < floats; at += 7)
        CHECK(output[at] == pairwise_sum(0, world_rank + 1, at));
    }
}

MAIN(CASE(predefined), CASE(user_operators), CASE(large_items), CASE(reproducible_sums))
