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

static void packed_strip(const void *job, i64 index) {
  const linear_job *j = job;
  i64 first = index * j->step;
  add_packed_dots(j->w, first, start_strip(j, first), j->x, j->rows, j->y + first);
}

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
    else band_dots(w, (first + at) / BAND, j->x, j->rows, sums + at, count);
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

#define PACKED_ROWS 16    // up to this many rows of x meet trellis codes a few rows at a time
#define FEW_ROWS 4        // up to this many rows of x take dot products
#define BATCH_ROWS 160    // up to this many take panels, and more take BLAS
#define LONGEST_RUN (1 << 20)  // of weights
#define ROWS_AT_ONCE 1024 // bounds the scratch memory

static void linear_rows(linear_job j, const norm *n, const activation *a, const rotation *r) {
  const matrix *w = j.w;
  i64 size = j.rows * w->columns, padded = ceil_div(size, 16) * 16;
  i64 extra = j.rows > BATCH_ROWS ? 0 : (j.rows + PANEL) * w->columns;
  float *prepared = scratch(CALLER_SLOT, padded + extra), *laid = prepared + padded;
  task strip = dot_strip;
  j.step = ceil_div(32768, 4 * w->columns) * 4;
  if (j.rows <= most_packed_rows(w)) {
    mh_transform(j.x, prepared, j.rows, w->columns, n, a, r, false, w->input);
    lay_out_for_packed(w, prepared, j.rows, laid);
    j.x = laid;
    // Memory is read fastest in long runs, so each thread takes few strips.
    i64 strips = ceil_div(w->rows * w->columns, LONGEST_RUN * thread_count) * thread_count;
    j.step = ceil_div(w->rows, 16 * strips) * 16;
    parallel(ceil_div(w->rows, j.step), packed_strip, &j);
    return;
  }
  if (n || a || r || w->input) {
    mh_transform(j.x, prepared, j.rows, w->columns, n, a, r, false, w->input);
    j.x = prepared;
  }
  if (j.rows > BATCH_ROWS) {  // BLAS repacks x for each strip, so the strips are wide
    i64 strips = ceil_div(w->rows, 768 * thread_count) * thread_count;
    j.step = ceil_div(w->rows, 16 * strips) * 16;
    strip = blas_strip;
  } else if (j.rows > (w->trellis ? PACKED_ROWS : FEW_ROWS)) {
    lay_out_panels(j.x, j.rows, w->columns, laid);
    j.x = laid;
    j.step = 48;
    strip = panel_strip;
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
