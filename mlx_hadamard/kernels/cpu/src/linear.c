// x @ W.T with W kept packed. Each task unpacks only the rows of W that it is about to use.
#include "kernels.h"
#include "wide.h"

typedef struct {
  const matrix *w;
  const float *x, *residual;
  float *y;
  i64 rows, step;
  task dense_strip;  // for trellis codes: what multiplies them once unpacked, if they must be
} linear_job;

// Starts a strip of the output at its bias and residual, and returns the strip's width.
static i64 start_strip(const linear_job *j, i64 first) {
  i64 count = MIN(j->step, j->w->rows - first);
  for (i64 row = 0; row < j->rows; row++) {
    i64 at = row * j->w->rows + first;
    if (j->residual) memcpy(j->y + at, j->residual + at, count * sizeof(float));
    else memset(j->y + at, 0, count * sizeof(float));
    if (j->w->bias)
      for (i64 i = 0; i < count; i++) j->y[at + i] += j->w->bias[first + i];
  }
  return count;
}

static void blas_strip(const void *job, i64 index) {
  const linear_job *j = job;
  i64 first = index * j->step, count = start_strip(j, first), k = j->w->columns;
  gemm(false, true, j->rows, count, k, 1, j->x, k, unpack(j->w, first, count), k, 1, j->y + first,
       j->w->rows);
}

static void dot_strip(const void *job, i64 index) {
  const linear_job *j = job;
  i64 first = index * j->step, end = first + start_strip(j, first), k = j->w->columns;
  for (i64 n = first; n < end; n += 4) {
    const float *w = unpack(j->w, n, MIN(4, end - n));
    for (i64 row = 0; row < j->rows; row++)
      for (i64 i = 0; i < MIN(4, end - n); i++)
        j->y[row * j->w->rows + n + i] += dot(w + i * k, j->x + row * k, k);
  }
}

// 4-bit affine weights are never unpacked. A vector of eight words holds 64 codes. Nibble i of
// each word is masked where it lies, 16^i times too large, and meets an x that has been moved to
// that lane and divided by 16^i. A ninth vector holds each word's sum of x, for the biases.
static void lay_out_nibbles(const float *x, i64 size, float *laid) {
  const float shrink[8] = {1, 0x1p-4f, 0x1p-8f, 0x1p-12f, 0x1p-16f, 0x1p-20f, 0x1p-24f, 1};
  for (i64 at = 0; at < size; at += 64, laid += 72)
    for (int word = 0; word < 8; word++) {
      const float *eight = x + at + 8 * word;
      for (int i = 0; i < 8; i++) laid[8 * i + word] = eight[i] * shrink[i];
      laid[64 + word] = lane_sum((const f32x8 *)eight);
    }
}

#define NIBBLE(i) __builtin_convertvector((i32x8)(q & 15u << 4 * i), f32x8)
#define BY_LANE(p) (group == 32 ? (f32x8){p[g], p[g], p[g], p[g], p[g + 1], p[g + 1], p[g + 1], p[g + 1]} \
                                : (f32x8){p[g], p[g], p[g], p[g], p[g], p[g], p[g], p[g]})

// The scales of some rows, and after them their biases.
static const float *widened_ranges(const matrix *w, i64 first, i64 count) {
  i64 groups = w->columns / w->group;
  float *ranges = scratch(TASK_SLOT, 2 * count * groups);
  widen(w->scales, w->dtype, first * groups, count * groups, ranges);
  widen(w->biases, w->dtype, first * groups, count * groups, ranges + count * groups);
  return ranges;
}

INLINE void nibble_rows(const linear_job *j, i64 first, i64 count, const uint64_t group) {
  const matrix *w = j->w;
  i64 groups = w->columns / group, vectors = w->columns / 64;
  const float *scales = widened_ranges(w, first, count), *biases = scales + count * groups;
  for (i64 n = first; n < first + count; n++, scales += groups, biases += groups)
    for (i64 row = 0; row < j->rows; row++) {
      const u32x8 *words = (const u32x8 *)w->weight + n * vectors;
      const f32x8 *x = (const f32x8 *)j->x + row * vectors * 9;
      f32x8 total = {0};
      for (i64 v = 0; v < vectors; v++, x += 9) {
        __builtin_prefetch((const char *)(words + v) + 2048);
        u32x8 q = words[v];
        f32x8 even = NIBBLE(0) * x[0] + NIBBLE(2) * x[2] + NIBBLE(4) * x[4] + NIBBLE(6) * x[6];
        f32x8 odd = NIBBLE(1) * x[1] + NIBBLE(3) * x[3] + NIBBLE(5) * x[5];
        odd += __builtin_convertvector((i32x8)(q >> 28), f32x8) * x[7];  // clear of the sign bit
        uint64_t g = v * 64 / group;
        total = total + x[8] * BY_LANE(biases) + (even + odd) * BY_LANE(scales);
      }
      j->y[row * w->rows + n] += lane_sum(&total);
    }
}

static void nibble_strip(const void *job, i64 index) {
  const linear_job *j = job;
  i64 first = index * j->step, count = start_strip(j, first);
  if (j->w->group == 32) nibble_rows(j, first, count, 32);
  else if (j->w->group == 64) nibble_rows(j, first, count, 64);
  else nibble_rows(j, first, count, 128);
}

#ifdef __AVX2__
// With rounded activations, 4-bit weights take integer dot products. For each 64 columns, x becomes
// 32 even levels and 32 odd ones, as nibbles come apart, then each word's step and sum.
typedef struct {
  __m256i_u even, odd;
  f32x8 steps, sums;
} levels64;

static void lay_out_levels(rounding r, const float *x, i64 size, levels64 *laid) {
  for (i64 at = 0; at < size; at += r.group) {
    levels64 *to = laid + at / 64;
    const float *from = x + at;
    float step = group_step(r, from);
    int8_t *even = (int8_t *)&to->even + at % 64 / 2, *odd = (int8_t *)&to->odd + at % 64 / 2;
    int32_t q[64];
    for (i64 i = 0; i < r.group; i++) q[i] = level(r, from[i], step);
    for (i64 i = 0; i < r.group / 2; i++) even[i] = q[2 * i], odd[i] = q[2 * i + 1];
    for (i64 word = 0; word < r.group / 8; word++) {
      int32_t sum = 0;
      for (int i = 0; i < 8; i++) sum += q[8 * word + i];
      to->steps[at % 64 / 8 + word] = step, to->sums[at % 64 / 8 + word] = step * sum;
    }
  }
}

INLINE void integer_rows(const linear_job *j, i64 first, i64 count, const uint64_t group) {
  const matrix *w = j->w;
  const __m256i low = _mm256_set1_epi8(15), ones = _mm256_set1_epi16(1);
  i64 groups = w->columns / group, vectors = w->columns / 64;
  const float *scales = widened_ranges(w, first, count), *biases = scales + count * groups;
  for (i64 n = first; n < first + count; n++, scales += groups, biases += groups)
    for (i64 row = 0; row < j->rows; row++) {
      const __m256i_u *words = (const __m256i_u *)w->weight + n * vectors;
      const levels64 *x = (const levels64 *)j->x + row * vectors;
      f32x8 total = {0}, shift = {0};
      for (i64 v = 0; v < vectors; v++, x++) {
        __builtin_prefetch((const char *)(words + v) + 2048);
        __m256i even = _mm256_maddubs_epi16(words[v] & low, x->even);
        __m256i odd = _mm256_maddubs_epi16(_mm256_srli_epi16(words[v], 4) & low, x->odd);
        i32x8 dots = (i32x8)_mm256_madd_epi16(_mm256_add_epi16(even, odd), ones);
        uint64_t g = v * 64 / group;
        total += __builtin_convertvector(dots, f32x8) * (x->steps * BY_LANE(scales));
        shift += x->sums * BY_LANE(biases);
      }
      total += shift;
      j->y[row * w->rows + n] += lane_sum(&total);
    }
}

static void integer_strip(const void *job, i64 index) {
  const linear_job *j = job;
  i64 first = index * j->step, count = start_strip(j, first);
  if (j->w->group == 32) integer_rows(j, first, count, 32);
  else if (j->w->group == 64) integer_rows(j, first, count, 64);
  else integer_rows(j, first, count, 128);
}
#endif

// For a batch of tokens, BLAS would spend half its time repacking W. Here x is transposed into
// panels instead, and each weight is broadcast from its own row against a panel's column.
#define TILE_ROWS (LANES == 16 ? 8 : 6)
#define PANEL (2 * LANES)

static void lay_out_panels(const float *x, i64 rows, i64 columns, float *panels) {
  for (i64 top = 0; top < rows; top += PANEL, panels += PANEL * columns) {
    i64 height = MIN(PANEL, rows - top);
    if (height < PANEL) memset(panels, 0, PANEL * columns * sizeof(float));
    for (i64 k = 0; k < columns; k++)
      for (i64 i = 0; i < height; i++) panels[k * PANEL + i] = x[(top + i) * columns + k];
  }
}

static void panel_strip(const void *job, i64 index) {
  const linear_job *j = job;
  i64 first = index * j->step, end = first + start_strip(j, first), columns = j->w->columns;
  for (i64 n = first; n < end; n += TILE_ROWS) {
    i64 count = MIN(TILE_ROWS, end - n);
    const float *tile = unpack(j->w, n, count), *w[TILE_ROWS];
    for (int r = 0; r < TILE_ROWS; r++) w[r] = tile + MIN(r, count - 1) * columns;
    i64 row_bytes = columns * (j->w->bits ? j->w->bits : j->w->dtype == FLOAT32 ? 32 : 16) / 8;
    const uint8_t *next = j->w->weight + (n + TILE_ROWS) * row_bytes;
    for (i64 top = 0; top < j->rows; top += PANEL) {
      const wide *x = (const wide *)(j->x + top * columns);
      wide low[TILE_ROWS] = {0}, high[TILE_ROWS] = {0};
      for (i64 k = 0, ahead = TILE_ROWS * row_bytes / columns; k < columns; k++) {
        __builtin_prefetch(next + k * ahead, 0, 2);
#pragma GCC unroll 8
        for (int r = 0; r < TILE_ROWS; r++) {
          low[r] += x[2 * k] * w[r][k];
          high[r] += x[2 * k + 1] * w[r][k];
        }
      }
      float sums[TILE_ROWS][PANEL];
#pragma GCC unroll 8
      for (int r = 0; r < TILE_ROWS; r++) {
        *(wide *)sums[r] = low[r];
        *(wide *)(sums[r] + LANES) = high[r];
      }
      for (i64 i = 0; i < MIN(PANEL, j->rows - top); i++)
        for (i64 r = 0; r < count; r++) j->y[(top + i) * j->w->rows + n + r] += sums[r][i];
    }
  }
}

// Trellis codes give the products of whole bands, which are then mixed, ordered and scaled.
static void trellis_strip(const void *job, i64 index) {
  const linear_job *j = job;
  const matrix *w = j->w;
  const trellis *t = w->trellis;
  i64 first = index * j->step, count = MIN(j->step, ceil_div(w->rows, BAND) * BAND - first);
  i64 unpacked = j->dense_strip ? count * w->columns : 0;
  float *dense = scratch(TASK_SLOT, unpacked + j->rows * count), *sums = dense + unpacked;
  for (i64 at = 0; at < count; at += BAND) {
    if (j->dense_strip) unpack_band(w, (first + at) / BAND, dense + at * w->columns);
    for (i64 row = 0; row < j->rows && !j->dense_strip; row++)
      band_dots(w, (first + at) / BAND, j->x + row * w->columns, sums + row * count + at);
  }
  const matrix part = {.weight = (const uint8_t *)dense, .rows = count, .columns = w->columns};
  if (j->dense_strip)
    j->dense_strip(&(linear_job){.w = &part, .x = j->x, .y = sums, .rows = j->rows, .step = count}, 0);
  if (t->mixed) hadamard(sums, j->rows * count, MIXED_ROWS);
  for (i64 row = 0; row < j->rows; row++)
    for (i64 at = first; at < MIN(first + count, w->rows); at++) {
      i64 n = t->order ? t->order[at] : at, place = row * w->rows + n;
      float product = sums[row * count + at - first] * t->output_scales[n];
      j->y[place] = product + (w->bias ? w->bias[n] : 0) + (j->residual ? j->residual[place] : 0);
    }
}

#define PACKED_ROWS 2     // up to this many rows of x each read trellis codes for themselves
#define FEW_ROWS 4        // up to this many rows of x take dot products
#define INTEGER_ROWS 16   // or this many, if those are of integers
#define BATCH_ROWS 160    // up to this many take panels, and more take BLAS
#define ROWS_AT_ONCE 1024 // bounds the scratch memory

static void linear_rows(linear_job j, const norm *n, const activation *a, const rotation *r) {
  const matrix *w = j.w;
  i64 size = j.rows * w->columns, padded = ceil_div(size, 16) * 16;
  i64 extra = j.rows > BATCH_ROWS ? 0 : (j.rows + PANEL) * w->columns;
  float *prepared = scratch(CALLER_SLOT, padded + extra), *laid = prepared + padded;
  bool nibbles = w->bits == 4 && !w->levels && !w->trellis && w->columns % 64 == 0;
  task strip = dot_strip;
  j.step = ceil_div(32768, 4 * w->columns) * 4;
#ifdef __AVX2__
  if (w->input && nibbles && j.rows <= INTEGER_ROWS) {
    mh_transform(j.x, prepared, j.rows, w->columns, n, a, r, false, NULL);
    lay_out_levels(*w->input, prepared, size, (levels64 *)laid);
    j.x = laid;
    parallel(ceil_div(w->rows, j.step), integer_strip, &j);
    return;
  }
#endif
  if (n || a || r || w->input) {
    mh_transform(j.x, prepared, j.rows, w->columns, n, a, r, false, w->input);
    j.x = prepared;
  }
  if (j.rows > BATCH_ROWS) {  // BLAS repacks x for each strip, so the strips are wide
    i64 strips = ceil_div(w->rows, 768 * thread_count) * thread_count;
    j.step = ceil_div(w->rows, 16 * strips) * 16;
    strip = blas_strip;
  } else if (j.rows > FEW_ROWS) {
    lay_out_panels(j.x, j.rows, w->columns, laid);
    j.x = laid;
    j.step = 48;
    strip = panel_strip;
  } else if (nibbles) {
    lay_out_nibbles(j.x, size, laid);
    j.x = laid;
    strip = nibble_strip;
  }
  if (w->trellis) {
    j.dense_strip = j.rows > PACKED_ROWS ? strip : NULL;
    j.step = ceil_div(j.step, BAND) * BAND;
    strip = trellis_strip;
  }
  parallel(ceil_div(w->rows, j.step), strip, &j);
}

EXPORT void mh_linear(const float *x, float *y, i64 rows, const matrix *w, const norm *n,
                      const activation *a, const rotation *r, const float *residual) {
  i64 stride = a && a->gated ? 2 * w->columns : w->columns;
  for (i64 at = 0; at < rows; at += ROWS_AT_ONCE) {
    linear_job j = {.w = w, .x = x + at * stride, .y = y + at * w->rows};
    j.residual = residual ? residual + at * w->rows : NULL;
    j.rows = MIN(ROWS_AT_ONCE, rows - at);
    linear_rows(j, n, a, r);
  }
}
