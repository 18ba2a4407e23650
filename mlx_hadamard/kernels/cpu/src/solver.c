// The solver's inner loop. The candidate ranges of one row lie along the vector lanes.
#include <math.h>

#include "kernels.h"

INLINE float nearest_level(float x, level_set g, const bool minifloat) {
  if (!minifloat) return round_even(MIN(MAX(x, 0), g.largest));
  float magnitude = MIN(fabsf(x), g.largest);
  float binade = from_bits(to_bits(MAX(magnitude, g.smallest_normal)) & 0x7f800000);
  float rounder = binade * g.relative_step * ROUNDER;
  return copysignf((magnitude + rounder) - rounder, x);
}

typedef struct {
  const float *weight, *carried, *feedback, *pivots, *scales, *biases;
  float *levels, *errors;
  int32_t *choices;
  i64 rows, columns, candidates, matrices;
  level_set set;
} sweep_job;

#define LANES 64
#define ROWS_A_TASK 8

INLINE void sweep_row(const sweep_job *j, i64 row, const int lanes, const bool minifloat) {
  const level_set levels = j->set;
  const i64 columns = j->columns, matrix = row / (j->rows / j->matrices);
  const float *feedback = j->feedback + matrix * columns * columns;
  const float *w = j->weight + row * columns, *carried = j->carried + row * columns;
  float(*error)[LANES] = (void *)scratch(TASK_SLOT, 2 * columns * LANES);
  float(*level)[LANES] = error + columns;
  float least = 0;
  for (i64 first = 0; first < j->candidates; first += lanes) {
    float scale[LANES], bias[LANES], inverse[LANES], cost[LANES] = {0};
    for (int i = 0; i < lanes; i++) {
      i64 at = row * j->candidates + MIN(first + i, j->candidates - 1);
      scale[i] = j->scales[at], bias[i] = j->biases[at];
      inverse[i] = scale[i] == 0 ? 0 : 1 / scale[i];
    }
    for (i64 k = 0; k < columns; k++) {
      f32x8 fed[LANES / 8];
      for (int i = 0; i < lanes / 8; i++) fed[i] = (f32x8){0} + (w[k] + carried[k]);
      for (i64 earlier = 0; earlier < k; earlier++) {
        float share = feedback[earlier * columns + k];
#pragma GCC unroll 8
        for (int i = 0; i < lanes / 8; i++) fed[i] += share * ((f32x8 *)error[earlier])[i];
      }
      float target[LANES], pivot = j->pivots[matrix * columns + k], weight = w[k];
#pragma GCC unroll 8
      for (int i = 0; i < lanes / 8; i++) ((f32x8 *)target)[i] = fed[i];
#pragma omp simd
      for (int i = 0; i < lanes; i++) {
        float q = nearest_level((target[i] - bias[i]) * inverse[i], levels, minifloat);
        float value = q * scale[i] + bias[i];
        cost[i] += pivot * (target[i] - value) * (target[i] - value);
        level[k][i] = q, error[k][i] = weight - value;
      }
    }
    int best = 0;
    for (int i = 1; i < lanes; i++) best = cost[i] < cost[best] ? i : best;
    if (first > 0 && !(cost[best] < least)) continue;
    least = cost[best];
    j->choices[row] = first + best;
    for (i64 k = 0; k < columns; k++) {
      j->levels[row * columns + k] = level[k][best];
      j->errors[row * columns + k] = error[k][best];
    }
  }
}

static void sweep_rows(const void *job, i64 index) {
  const sweep_job *j = job;
  for (i64 row = index * ROWS_A_TASK; row < MIN(j->rows, (index + 1) * ROWS_A_TASK); row++) {
    if (j->set.relative_step) sweep_row(j, row, 8, true);
    else sweep_row(j, row, LANES, false);
  }
}

EXPORT void mh_sweep(const float *weight, const float *carried, const float *feedback,
                     const float *pivots, const float *scales, const float *biases, float *levels,
                     float *errors, int32_t *choices, i64 rows, i64 columns, i64 candidates,
                     i64 matrices, const level_set *g) {
  sweep_job j = {weight, carried, feedback, pivots,  scales,     biases, levels,
                 errors, choices, rows,     columns, candidates, matrices, *g};
  parallel(ceil_div(rows, ROWS_A_TASK), sweep_rows, &j);
}
