// Reductions over the vocabulary. Short runs are summed in float32, and the runs in float64.
#include <math.h>

#include "common.h"

#define RUN 1024

INLINE float run_mass(const float *x, i64 n, float top) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (i64 i = 0; i < n; i++) sum += fast_exp(x[i] - top);
  return sum;
}

static double mass(const float *x, i64 n, float top) {
  double sum = 0;
  for (i64 at = 0; at < n; at += RUN) sum += run_mass(x + at, MIN(RUN, n - at), top);
  return sum;
}

typedef struct {
  const float *logits;
  const void *operand;
  void *out;
  bool *agree;
  i64 width;
} logits_job;

static void cross_entropy_row(const void *job, i64 row) {
  const logits_job *j = job;
  const float *x = j->logits + row * j->width;
  i64 target = ((const int32_t *)j->operand)[row];
  float top = row_max(x, j->width);
  float chosen = 0 <= target && target < j->width ? x[target] : NAN;
  ((float *)j->out)[row] = log(mass(x, j->width, top)) - (chosen - top);
}

static i64 first_index(const float *x, i64 n, float value) {
  i64 i = 0;
  while (i < n - 1 && x[i] != value) i++;
  return i;
}

static void divergence_row(const void *job, i64 row) {
  const logits_job *j = job;
  i64 n = j->width;
  const float *a = j->logits + row * n, *b = (const float *)j->operand + row * n;
  float top_a = row_max(a, n), top_b = row_max(b, n);
  float log_a = log(mass(a, n, top_a)), log_b = log(mass(b, n, top_b));
  double total = 0;
  for (i64 at = 0; at < n; at += RUN) {
    float sum = 0;
    i64 end = MIN(n, at + RUN);
#pragma omp simd reduction(+ : sum)
    for (i64 i = at; i < end; i++) {
      float log_p = a[i] - top_a - log_a, log_q = b[i] - top_b - log_b;
      float p = fast_exp(log_p), q = fast_exp(log_q);
      sum += p == q ? 0 : (p > 0 ? p * (log_p - log_q) : 0) + (q - p);
    }
    total += sum;
  }
  ((float *)j->out)[row] = total < 0 ? 0 : total;
  j->agree[row] = first_index(a, n, top_a) == first_index(b, n, top_b);
}

static void sample_row(const void *job, i64 row) {
  const logits_job *j = job;
  i64 n = j->width, at = 0;
  const float *x = j->logits + row * n;
  float top = row_max(x, n), *runs = scratch(TASK_SLOT, ceil_div(n, RUN));
  double left = 0;
  for (i64 i = 0; i < n; i += RUN) left += runs[i / RUN] = run_mass(x + i, MIN(RUN, n - i), top);
  left *= ((const float *)j->operand)[row];
  for (; at + RUN < n && left >= runs[at / RUN]; at += RUN) left -= runs[at / RUN];
  while (at < n - 1 && (left -= fast_exp(x[at] - top)) >= 0) at++;
  ((int32_t *)j->out)[row] = at;
}

EXPORT void mh_cross_entropy(const float *logits, const int32_t *targets, float *out, i64 rows,
                             i64 width) {
  parallel(rows, cross_entropy_row, &(logits_job){logits, targets, out, NULL, width});
}

EXPORT void mh_divergence(const float *original, const float *other, float *out, bool *agree,
                          i64 rows, i64 width) {
  parallel(rows, divergence_row, &(logits_job){original, other, out, agree, width});
}

EXPORT void mh_sample(const float *logits, const float *uniform, int32_t *out, i64 rows, i64 width) {
  parallel(rows, sample_row, &(logits_job){logits, uniform, out, NULL, width});
}

static void softmax_row(const void *job, i64 row) {
  const logits_job *j = job;
  const float *x = j->logits + row * j->width;
  float *y = (float *)j->out + row * j->width, top = row_max(x, j->width);
  float share = ((const float *)j->operand)[row] / mass(x, j->width, top);
  // Far enough down, products of these would be subnormal, which is slow.
  for (i64 i = 0; i < j->width; i++) y[i] = x[i] - top < -40 ? 0 : share * fast_exp(x[i] - top);
}

// Each row's softmax, times that row's factor.
EXPORT void mh_softmax(const float *logits, const float *factors, float *out, i64 rows, i64 width) {
  parallel(rows, softmax_row, &(logits_job){logits, factors, out, NULL, width});
}
