// What the attention of a prompt and of a step share.
#pragma once

#include <float.h>

#include "kernels.h"

INLINE const void *at(view v, i64 batch, i64 head, i64 row) {
  return v.data + batch * v.batch + head * v.head + row * v.row;
}

INLINE i64 visible(const attention_job *a, i64 row) {
  return a->causal ? a->total - a->length + row + 1 : a->total;
}

typedef struct {
  float top, sum;
} softmax_part;

// Turns one query's scores for `n` keys from `start` on into exp(score - top).
INLINE softmax_part exponentiate(const attention_job *a, float *scores, i64 batch, i64 head, i64 row, i64 start,
                                 i64 n) {
  float cap = a->softcap, sum = 0;
  if (cap)
    for (i64 i = 0; i < n; i++) scores[i] = cap - 2 * cap / (1 + fast_exp(2 / cap * scores[i]));
  if (a->mask.data) {
    const uint8_t *allowed = (const uint8_t *)at(a->mask, batch, head, row) + start;
    for (i64 i = 0; i < n; i++) scores[i] = allowed[i] ? scores[i] : -FLT_MAX;
  }
  float top = n ? row_max(scores, n) : -FLT_MAX;
#pragma omp simd reduction(+ : sum)
  for (i64 i = 0; i < n; i++) sum += scores[i] = fast_exp(scores[i] - top);
  return (softmax_part){top, sum};
}

// step_attention.c. False if it leaves the job to BLAS.
bool attend_by_spans(const attention_job *a);
