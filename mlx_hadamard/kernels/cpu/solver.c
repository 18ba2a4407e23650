// The two inner loops of the weight solver.
#include <math.h>

#include "common.h"

typedef struct {
  i64 group;
  float largest;
  float smallest_normal, relative_step;  // both 0 for the integers from 0 to `largest`
} grid;

INLINE float nearest_level(float x, grid g, const bool minifloat) {
  if (!minifloat) return round_even(MIN(MAX(x, 0), g.largest));
  float magnitude = MIN(fabsf(x), g.largest);
  float binade = from_bits(to_bits(MAX(magnitude, g.smallest_normal)) & 0x7f800000);
  float rounder = binade * g.relative_step * ROUNDER;
  return copysignf((magnitude + rounder) - rounder, x);
}

INLINE float reciprocal(float scale) { return scale == 0 ? 0 : 1 / scale; }

typedef struct {
  const float *weight, *importance, *scales, *biases;
  float *out;
  i64 rows, columns;
  grid grid;
} moments_job;

#define MOMENT_ROWS 16

INLINE void moments_of(const moments_job *j, i64 index, const bool minifloat, const int group) {
  const grid levels = j->grid;
  i64 groups = j->columns / group, plane = j->rows * groups;
  i64 end = MIN(j->rows, (index + 1) * MOMENT_ROWS) * groups;
  for (i64 g = index * MOMENT_ROWS * groups, column = 0; g < end; g++) {
    const float *w = j->weight + g * group, *importance = j->importance + column;
    column = column + group == j->columns ? 0 : column + group;
    float scale = j->scales[g], bias = j->biases[g], inverse = reciprocal(scale);
    f32x8 sums[5] = {{0}};
    float level[128];
    for (int i = 0; i < group; i++)
      level[i] = nearest_level((w[i] - bias) * inverse, levels, minifloat);
    for (int i = 0; i < group; i += 8) {
      f32x8 d = *(const f32x8 *)(importance + i), q = *(const f32x8 *)(level + i);
      f32x8 e = *(const f32x8 *)(w + i) - (q * scale + bias);
      sums[0] += d * e * e;
      sums[1] += d * e;
      sums[2] += d * e * q;
      sums[3] += d * q;
      sums[4] += d * q * q;
    }
    for (int m = 0; m < 5; m++) j->out[m * plane + g] = lane_sum(&sums[m]);
  }
}

static void moments_rows(const void *job, i64 index) {
  const moments_job *j = job;
  if (j->grid.relative_step) moments_of(j, index, true, j->grid.group);
  else if (j->grid.group == 64) moments_of(j, index, false, 64);
  else moments_of(j, index, false, j->grid.group);
}

EXPORT void mh_rounding_moments(const float *weight, const float *importance, const float *scales,
                                const float *biases, float *out, i64 rows, i64 columns,
                                const grid *g) {
  moments_job j = {weight, importance, scales, biases, out, rows, columns, *g};
  parallel(ceil_div(rows, MOMENT_ROWS), moments_rows, &j);
}

typedef struct {
  const float *weight, *carried, *feedback;
  const int32_t *groups;
  const float *scales, *biases;
  float *levels, *errors;
  i64 columns, rows;
  grid grid;
} sweep_job;

// Rows of W do not interact, so they lie along the vector lanes.
#define LANES 64

INLINE void sweep_lanes(const sweep_job *j, i64 first, const i64 lanes, const bool minifloat) {
  const grid levels = j->grid;
  float(*errors)[LANES] = (void *)scratch(TASK_SLOT, j->columns * LANES);
  for (i64 k = 0; k < j->columns; k++) {
    i64 at = k * j->rows + first, group_at = j->groups[k] * j->rows + first;
    float target[LANES];
    for (i64 i = 0; i < lanes; i++) target[i] = j->weight[at + i] + j->carried[at + i];
    for (i64 earlier = 0; earlier < k; earlier++) {
      float share = j->feedback[earlier * j->columns + k];
#pragma omp simd
      for (i64 i = 0; i < lanes; i++) target[i] += share * errors[earlier][i];
    }
#pragma omp simd
    for (i64 i = 0; i < lanes; i++) {
      float scale = j->scales[group_at + i], bias = j->biases[group_at + i];
      float q = nearest_level((target[i] - bias) * reciprocal(scale), levels, minifloat);
      j->levels[at + i] = q;
      j->errors[at + i] = errors[k][i] = j->weight[at + i] - (q * scale + bias);
    }
  }
}

static void sweep_rows(const void *job, i64 index) {
  const sweep_job *j = job;
  i64 first = index * LANES, lanes = MIN(LANES, j->rows - first);
  if (j->grid.relative_step) sweep_lanes(j, first, lanes, true);
  else if (lanes == LANES) sweep_lanes(j, first, LANES, false);
  else sweep_lanes(j, first, lanes, false);
}

EXPORT void mh_sweep(const float *weight, const float *carried, const float *feedback,
                     const int32_t *groups, const float *scales, const float *biases, float *levels,
                     float *errors, i64 columns, i64 rows, const grid *g) {
  sweep_job j = {weight, carried, feedback, groups, scales, biases, levels, errors, columns, rows, *g};
  parallel(ceil_div(rows, LANES), sweep_rows, &j);
}
