// Reads trellis codes. model_file/trellis.py describes the format. Vector lanes are columns, so all
// of them shift alike.
#include "kernels.h"
#include "wide.h"

#define HASH_MULTIPLIER 0x51C58871u
#define HASH_MASK 0x8FF88FF8u
#define HASH_SCALE 4096.0f
#define QUAD 4

// Where a row's window starts: in `low`, from bit `shift` on, and it may reach into `high`.
typedef struct {
  const uint32_t *low, *high;
  uint32_t shift;
} place;

INLINE place place_of(const matrix *w, band b, int row) {
  const uint32_t *ring = (const uint32_t *)w->weight + b.start * w->columns, bit = row * b.words / 2;
  return (place){ring + bit / 32 * w->columns, ring + (bit / 32 + 1) % b.words * w->columns, bit % 32};
}

INLINE wide_bits bits_at(place p, i64 column) {
  return funnel(*(const wide_bits *)(p.low + column), *(const wide_bits *)(p.high + column), p.shift);
}

INLINE wide_bits hashed(wide_bits bits, band b) { return (bits & b.mask) * HASH_MULTIPLIER & HASH_MASK; }

// The float16 in each lane's upper half, without a subnormal float32 on the way.
INLINE wide upper_half(wide_bits h) {
  wide normal = (wide)((h >> 3 & 0x01FF0000) + 0x38000000);
  return (wide)((wide_bits)smaller(normal, 2 * normal - 0x1p-14f) | (h & 0x80000000));
}

static void unpack_row(const matrix *w, band b, int row, const float *scales, float factor, float *y) {
  place p = place_of(w, b, row);
  for (i64 start = 0; start < w->columns; start += w->group, scales++)
    for (i64 column = start; column < start + w->group; column += LANES) {
      wide_bits h = hashed(bits_at(p, column), b);
      *(wide *)(y + column) = (upper_half(h) + upper_half(h << 16)) * (*scales * factor);
    }
}

// A band's cell scales, after `spare` floats that the caller may use.
static const float *cell_scales(const matrix *w, i64 index, i64 spare) {
  i64 cells = w->columns / w->group;
  float *room = scratch(CODES_SLOT, spare + cells);
  widen(w->scales, w->dtype, index * cells, cells, room + spare);
  return room + spare;
}

void unpack_band(const matrix *w, i64 index, float *dense) {
  const float *scales = cell_scales(w, index, 0);
  for (int row = 0; row < BAND; row++)
    unpack_row(w, w->trellis->bands[index], row, scales, HASH_SCALE, dense + row * w->columns);
}

// Where four rows are read from, and their share of the next band, which is fetched meanwhile.
typedef struct {
  place places[2];
  const uint32_t *ahead;
} quad;

INLINE quad quad_of(const matrix *w, band b, int row) {
  const uint32_t *next = (const uint32_t *)w->weight + (b.start + b.words) * w->columns;
  return (quad){{place_of(w, b, row), place_of(w, b, row + 2)}, next + row * b.words / BAND * w->columns};
}

// One funnel shift serves `span` rows, whose windows must then lie within 32 bits.
INLINE bool spans_quad(band b) { return (uint64_t)b.mask << 3 * b.words / 2 >> 32 == 0; }

// The hashes of row `i` of a quad. `bits` holds what the row before it read.
INLINE wide_bits next_hash(quad q, band b, i64 column, int i, wide_bits *bits, const int span) {
  *bits = i % span ? shifted(*bits, (b.words + (i + 1) % 2) / 2) : bits_at(q.places[i / span], column);
  return hashed(*bits, b);
}

INLINE void hash_tile(quad q, band b, i64 start, i64 vectors, wide_bits (*tile)[QUAD], const int span) {
  for (i64 v = 0, column = start; v < vectors; v++, column += LANES) {
    __builtin_prefetch(q.ahead + column, 0, 2);
    wide_bits bits;
#pragma GCC unroll 4
    for (int i = 0; i < QUAD; i++) tile[v][i] = next_hash(q, b, column, i, &bits, span);
  }
}

// For one or two rows of x, each value meets both halves of a hash, so they need no adding up.
// Hashing runs `LEAD` columns ahead of the products, through memory: a weight's whole chain of
// instructions would fill the processor's queues, and float16 is widened fastest as it is loaded.
#define LEAD 32
#define HALVING_ROWS 2

INLINE wide half_of(const wide_bits *h, int half) {
#ifdef __F16C__
  return from_halves((const uint16_t *)h + half * LANES);
#else
  return upper_half(*h << 16 * half);
#endif
}

// Multiplies the tile by `x`, which is (vectors, tokens, halves), and refills it from `start` on.
INLINE void turn_tile(quad q, band b, i64 start, const wide *x, wide_bits (*tile)[QUAD], wide (*sums)[QUAD],
                      const int span, const int tokens) {
#pragma GCC unroll 8
  for (int v = 0; v < LEAD / LANES; v++, x += 2 * tokens) {
    const i64 column = start + v * LANES;
    if (v * LANES % 16 == 0) {
      __builtin_prefetch(q.ahead + column, 0, 2);
      __builtin_prefetch(q.places[0].low + column + 2 * LEAD);
      __builtin_prefetch(q.places[0].high + column + 2 * LEAD);
    }
    wide_bits bits;
#pragma GCC unroll 4
    for (int i = 0; i < QUAD; i++) {
#pragma GCC unroll 4
      for (int at = 0; at < 2 * tokens; at++)
        sums[at % tokens][i] += half_of(tile[v] + i, at / tokens) * x[at % tokens * 2 + at / tokens];
      tile[v][i] = next_hash(q, b, column, i, &bits, span);
    }
    __asm__ volatile("" : : "r"(tile) : "memory");  // or the compiler would keep it in registers
  }
}

INLINE void dots_by_halves(const matrix *w, band b, const wide *twice, float *y, i64 stride, const int span,
                           const int tokens) {
  __attribute__((aligned(64))) wide_bits tile[LEAD / LANES][QUAD];
  quad q = quad_of(w, b, 0);
  hash_tile(q, b, 0, LEAD / LANES, tile, span);
  for (int row = 0; row < BAND; row += QUAD) {
    wide sums[HALVING_ROWS][QUAD] = {0};
    const wide *x = twice;
    for (i64 start = LEAD, end = w->columns; start < end; start += LEAD, x += LEAD / LANES * 2 * tokens)
      turn_tile(q, b, start, x, tile, sums, span, tokens);
    q = quad_of(w, b, (row + QUAD) % BAND);
    turn_tile(q, b, 0, x, tile, sums, span, tokens);
#pragma GCC unroll 8
    for (int at = 0; at < tokens * QUAD; at++)
      y[at / QUAD * stride + row + at % QUAD] = wide_sum(sums[at / QUAD][at % QUAD]) * HASH_SCALE;
  }
}

INLINE void few_dots(const matrix *w, i64 index, const float *x, float *y, i64 stride, const int tokens) {
  const band b = w->trellis->bands[index];
  const i64 columns = w->columns, group = w->group;
  const float *scales = cell_scales(w, index, 2 * tokens * columns);
  wide *twice = (wide *)(scales - 2 * tokens * columns), *to = twice;
  wide_bits pairs;
  for (int i = 0; i < LANES; i++) pairs[i] = i / 2;
  for (i64 start = 0; start < columns; start += group, scales++)
    for (i64 column = start; column < start + group; column += LANES)
      for (int t = 0; t < tokens; t++, to += 2) {
        wide scaled = *(const wide *)(x + t * columns + column) * *scales;
#ifdef __F16C__
        to[0] = permuted(scaled, pairs), to[1] = permuted(scaled, pairs + LANES / 2);
#else
        to[0] = to[1] = scaled;
#endif
      }
  if (spans_quad(b)) dots_by_halves(w, b, twice, y, stride, QUAD, tokens);
  else dots_by_halves(w, b, twice, y, stride, 2, tokens);
}

// More rows of x share the sums of the halves. Those take the place of the hashes in a tile that
// stays in the nearest cache, with the columns of each vector in the order that is cheapest to make.
#define TILE_COLUMNS 256
#define TILE_TOKENS 3

INLINE wide values_of(const wide_bits *h) {
#ifdef __F16C__
  return pair_sums(half_of(h, 0), half_of(h, 1));
#else
  return half_of(h, 0) + half_of(h, 1);
#endif
}

INLINE void fill_tile(quad q, band b, i64 start, i64 vectors, wide (*tile)[QUAD]) {
  if (spans_quad(b)) hash_tile(q, b, start, vectors, (void *)tile, QUAD);
  else hash_tile(q, b, start, vectors, (void *)tile, 2);
  for (i64 v = 0; v < vectors; v++)
#pragma GCC unroll 4
    for (int i = 0; i < QUAD; i++) tile[v][i] = values_of((const wide_bits *)(tile[v] + i));
}

// `x` is (vectors, rows).
INLINE void tile_dots(wide (*tile)[QUAD], i64 vectors, const wide *x, i64 rows, wide (*totals)[QUAD],
                      const int tokens) {
  wide sums[TILE_TOKENS][QUAD];
#pragma GCC unroll 12
  for (int at = 0; at < tokens * QUAD; at++) sums[at / QUAD][at % QUAD] = totals[at / QUAD][at % QUAD];
  for (i64 v = 0; v < vectors; v++, x += rows)
#pragma GCC unroll 12
    for (int at = 0; at < tokens * QUAD; at++) sums[at % tokens][at / tokens] += tile[v][at / tokens] * x[at % tokens];
#pragma GCC unroll 12
  for (int at = 0; at < tokens * QUAD; at++) totals[at / QUAD][at % QUAD] = sums[at / QUAD][at % QUAD];
}

// It takes every register of AVX2, so it must not share them with its caller.
__attribute__((noinline)) static void most_tile_dots(wide (*tile)[QUAD], i64 vectors, const wide *x, i64 rows,
                                                     wide (*totals)[QUAD]) {
  tile_dots(tile, vectors, x, rows, totals, TILE_TOKENS);
}

void band_dots(const matrix *w, i64 index, const float *x, i64 rows, float *sums, i64 stride) {
  if (rows == 1) return few_dots(w, index, x, sums, stride, 1);
#ifdef __F16C__
  if (rows == HALVING_ROWS) return few_dots(w, index, x, sums, stride, HALVING_ROWS);
#endif
  const band b = w->trellis->bands[index];
  const i64 spare = rows * (w->columns + BAND * LANES) + QUAD * TILE_COLUMNS;
  const float *scales = cell_scales(w, index, spare);
  wide *laid = (wide *)(scales - spare), (*totals)[QUAD] = (void *)(laid + rows * w->columns / LANES);
  wide(*tile)[QUAD] = totals + BAND / QUAD * rows, *to = laid;
  wide_bits order;
#ifdef __F16C__
  for (int i = 0; i < LANES; i++) order[i] = i / 4 * 2 + i % 2 + (i & 2) * LANES / 4;
#else
  for (int i = 0; i < LANES; i++) order[i] = i;
#endif
  for (i64 start = 0; start < w->columns; start += w->group, scales++)
    for (i64 column = start; column < start + w->group; column += LANES)
      for (i64 t = 0; t < rows; t++) *to++ = permuted(*(const wide *)(x + t * w->columns + column), order) * *scales;
  memset(totals, 0, BAND * rows * sizeof(wide));
  for (i64 start = 0; start < w->columns; start += TILE_COLUMNS) {
    const i64 vectors = MIN(TILE_COLUMNS, w->columns - start) / LANES;
    for (int row = 0; row < BAND; row += QUAD) {
      fill_tile(quad_of(w, b, row), b, start, vectors, tile);
      for (i64 t = 0; t < rows;) {
        const wide *from = laid + start / LANES * rows + t;
        wide(*own)[QUAD] = totals + row / QUAD * rows + t;
        if (rows - t == 2 || rows - t == 4) tile_dots(tile, vectors, from, rows, own, 2), t += 2;
        else most_tile_dots(tile, vectors, from, rows, own), t += TILE_TOKENS;
      }
    }
  }
  for (int row = 0; row < BAND; row++)
    for (i64 t = 0; t < rows; t++)
      sums[t * stride + row] = wide_sum(totals[row / QUAD * rows + t][row % QUAD]) * HASH_SCALE;
}

typedef struct {
  const matrix *w;
  const int32_t *positions;
  float *y;
} rows_job;

static void look_up_row(const void *job, i64 index) {
  const rows_job *j = job;
  const trellis *t = j->w->trellis;
  i64 at = j->positions[index];
  if (t == NULL) {
    memcpy(j->y + index * j->w->columns, unpack(j->w, at, 1), j->w->columns * sizeof(float));
    return;
  }
  float factor = HASH_SCALE * t->output_scales[t->order ? t->order[at] : at];
  unpack_row(j->w, t->bands[at / BAND], at % BAND, cell_scales(j->w, at / BAND, 0), factor,
             j->y + index * j->w->columns);
}

// The rows that are stored at `positions`, of any matrix but a mixed one.
EXPORT void mh_look_up(const matrix *w, const int32_t *positions, float *y, i64 count) {
  parallel(count, look_up_row, &(rows_job){w, positions, y});
}

static void dense_band(const void *job, i64 index) {
  const rows_job *j = job;
  const trellis *t = j->w->trellis;
  i64 n = j->w->columns;
  float *dense = scratch(TASK_SLOT, BAND * n);
  unpack_band(j->w, index, dense);
  for (int gap = 1; t->mixed && gap < MIXED_ROWS; gap *= 2)
    for (int row = 0; row < BAND; row++)
      for (float *a = dense + row * n, *end = a + n; !(row & gap) && a < end; a += LANES) {
        wide upper = *(wide *)a, lower = *(wide *)(a + gap * n);
        *(wide *)a = upper + lower, *(wide *)(a + gap * n) = upper - lower;
      }
  for (i64 at = index * BAND; at < MIN((index + 1) * BAND, j->w->rows); at++) {
    i64 row = t->order ? t->order[at] : at;
    float scale = t->output_scales[row] * (t->mixed ? 1 / __builtin_sqrtf(MIXED_ROWS) : 1);
    for (i64 i = 0; i < n; i++) j->y[row * n + i] = dense[at % BAND * n + i] * scale;
  }
}

void unpack_trellis(const matrix *w, float *dense) {
  parallel(ceil_div(w->rows, BAND), dense_band, &(rows_job){w, NULL, dense});
}
