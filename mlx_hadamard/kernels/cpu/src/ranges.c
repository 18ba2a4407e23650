// What a backward pass needs of a packed matrix: its dense form, and the gradient of its ranges.
#include "kernels.h"

typedef struct {
  const matrix *w;
  const float *x, *dy;
  float *dense, *d_scales, *d_biases;
  i64 rows;
} strip_job;

#define STRIP 96

static void unpack_strip(const void *job, i64 index) {
  const strip_job *j = job;
  i64 first = index * STRIP, count = MIN(STRIP, j->w->rows - first), k = j->w->columns;
  memcpy(j->dense + first * k, unpack(j->w, first, count), count * k * sizeof(float));
}

EXPORT void mh_unpack(const matrix *w, float *dense) {
  if (w->trellis) unpack_trellis(w, dense);
  else parallel(ceil_div(w->rows, STRIP), unpack_strip, &(strip_job){.w = w, .dense = dense});
}

static void range_gradient_strip(const void *job, i64 index) {
  const strip_job *j = job;
  i64 first = index * STRIP, count = MIN(STRIP, j->w->rows - first);
  i64 k = j->w->columns, group = j->w->group;
  float *dw = scratch(CALLER_SLOT, count * k);
  gemm(true, false, count, k, j->rows, 1, j->dy + first, j->w->rows, j->x, k, 0, dw, k);
  const float *levels = unpack(j->w, first, count);
  for (i64 at = 0; at < count * k; at += group) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (i64 i = at; i < at + group; i++) sum += dw[i];
    j->d_biases[(first * k + at) / group] = sum;
    j->d_scales[(first * k + at) / group] = dot(dw + at, levels + at, group);
  }
}

// The gradients of affine scales and biases. `levels` is the matrix with scales 1 and biases 0.
EXPORT void mh_range_gradients(const float *x, const float *dy, i64 rows, const matrix *levels,
                               float *d_scales, float *d_biases) {
  strip_job j = {levels, x, dy, NULL, d_scales, d_biases, rows};
  parallel(ceil_div(levels->rows, STRIP), range_gradient_strip, &j);
}
