// A norm or an activation, then the Hadamard transform, one row at a time while it is in cache.
#include <math.h>

#include "kernels.h"

void normalize(const norm *n, const float *x, float *y, i64 width) {
  float mean = 0, squares = 0;
  if (n->centred) {
#pragma omp simd reduction(+ : mean)
    for (i64 i = 0; i < width; i++) mean += x[i];
    mean /= width;
  }
#pragma omp simd reduction(+ : squares)
  for (i64 i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
  float scale = 1 / sqrtf(squares / width + n->eps);
  for (i64 i = 0; i < width; i++) y[i] = (x[i] - mean) * scale * (n->gain ? n->gain[i] : 1);
  if (n->shift)
    for (i64 i = 0; i < width; i++) y[i] += n->shift[i];
}

// The normal distribution function, by Abramowitz and Stegun's 7.1.26: absolute error 1e-7.
INLINE float normal_cdf(float x) {
  float z = fabsf(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
  float p = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t;
  float tail = 0.5f * (p + 0.254829592f) * t * fast_exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

static void activate(const activation *a, const float *restrict x, float *restrict y, i64 width) {
  switch (a->function) {
    case SILU:
      for (i64 i = 0; i < width; i++) y[i] = x[i] / (1 + fast_exp(-x[i]));
      break;
    case GELU:
      for (i64 i = 0; i < width; i++) y[i] = x[i] * normal_cdf(x[i]);
      break;
    case GELU_TANH:  // (1 + tanh u) / 2 is the logistic function of 2u
      for (i64 i = 0; i < width; i++)
        y[i] = x[i] / (1 + fast_exp(-1.59576912f * x[i] * (1 + 0.044715f * x[i] * x[i])));
  }
  if (a->gated)
    for (i64 i = 0; i < width; i++) y[i] *= x[width + i];
}

void hadamard(float *x, i64 width, i64 block) {
  float scale = 1 / sqrtf(block);
  if (block < 8) {
    for (i64 gap = 1; gap < block; gap *= 2)
      for (i64 i = 0; i < width; i++) {
        if (i & gap) continue;
        float a = x[i], b = x[i + gap];
        x[i] = a + b;
        x[i + gap] = a - b;
      }
    for (i64 i = 0; i < width; i++) x[i] *= scale;
    return;
  }
  f32x8 *v = (f32x8 *)x;
  for (i64 i = 0; i < width / 8; i++) {
    f32x8 a = v[i];
    a = a * (f32x8){1, -1, 1, -1, 1, -1, 1, -1} + SHUFFLE(a, a, 1, 0, 3, 2, 5, 4, 7, 6);
    a = a * (f32x8){1, 1, -1, -1, 1, 1, -1, -1} + SHUFFLE(a, a, 2, 3, 0, 1, 6, 7, 4, 5);
    a = a * (f32x8){1, 1, 1, 1, -1, -1, -1, -1} + SHUFFLE(a, a, 4, 5, 6, 7, 0, 1, 2, 3);
    v[i] = a * scale;
  }
  for (i64 gap = 1; gap < block / 8; gap *= 2)
    for (i64 pair = 0; pair < width / 16; pair++) {
      i64 i = pair + (pair & -gap);
      f32x8 a = v[i], b = v[i + gap];
      v[i] = a + b;
      v[i + gap] = a - b;
    }
}

static void round_groups(rounding r, float *x, i64 width) {
  for (float *end = x + width; x < end; x += r.group) {
    float step = group_step(r, x);
    for (i64 i = 0; i < r.group; i++) x[i] = level(r, x[i], step) * step;
  }
}

typedef struct {
  const float *x;
  float *y;
  i64 rows, width, step;
  const norm *norm;
  const activation *activation;
  const rotation *rotation;
  bool transposed;
  const rounding *rounding;
} transform_job;

static void transform_rows(const void *job, i64 index) {
  const transform_job *t = job;
  const rotation *r = t->rotation;
  i64 width = t->width, stride = t->activation && t->activation->gated ? 2 * width : width;
  for (i64 row = index * t->step; row < MIN(t->rows, (index + 1) * t->step); row++) {
    const float *x = t->x + row * stride;
    float *y = t->y + row * width;
    if (t->norm) normalize(t->norm, x, y, width);
    else if (t->activation) activate(t->activation, x, y, width);
    else memcpy(y, x, width * sizeof(float));
    if (r) {
      if (t->transposed) hadamard(y, width, r->block);
      for (i64 i = 0; i < width; i++) y[i] *= r->multiplier[i];
      if (!t->transposed) hadamard(y, width, r->block);
    }
    if (t->rounding) round_groups(*t->rounding, y, width);
  }
}

EXPORT void mh_transform(const float *x, float *y, i64 rows, i64 width, const norm *n,
                         const activation *a, const rotation *r, bool transposed,
                         const rounding *q) {
  transform_job t = {x, y, rows, width, ceil_div(16384, width), n, a, r, transposed, q};
  parallel(ceil_div(rows, t.step), transform_rows, &t);
}

typedef struct {
  const activation *a;
  const float *x, *dy;
  float *dx;
  i64 width;
} slope_job;

// Each activation is x * share(x). `bend` is the derivative of the share.
INLINE void slopes(const slope_job *j, i64 row, const enum function function, const bool gated) {
  i64 width = j->width, stride = gated ? 2 * width : width;
  const float *x = j->x + row * stride, *dy = j->dy + row * width;
  float *dx = j->dx + row * stride;
#pragma omp simd
  for (i64 i = 0; i < width; i++) {
    float v = x[i], share, bend;
    if (function == GELU) {
      share = normal_cdf(v), bend = 0.39894228f * fast_exp(-0.5f * v * v);
    } else {
      float u = function == SILU ? v : 1.59576912f * v * (1 + 0.044715f * v * v);
      share = 1 / (1 + fast_exp(-u));
      bend = share * (1 - share) * (function == SILU ? 1 : 1.59576912f * (1 + 0.134145f * v * v));
    }
    dx[i] = dy[i] * (share + v * bend) * (gated ? x[width + i] : 1);
    if (gated) dx[width + i] = dy[i] * v * share;
  }
}

static void slope_row(const void *job, i64 row) {
  const slope_job *j = job;
  switch (j->a->function) {
#define CASE(f) \
  case f: j->a->gated ? slopes(j, row, f, true) : slopes(j, row, f, false); break;
    CASE(SILU) CASE(GELU) CASE(GELU_TANH)
  }
}

EXPORT void mh_activation_gradient(const float *x, const float *dy, float *dx, i64 rows, i64 width,
                                   const activation *a) {
  parallel(rows, slope_row, &(slope_job){a, x, dy, dx, width});
}
