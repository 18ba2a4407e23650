// Attention for a few tokens. A task reads a span of one head's keys and values once, for all the
// queries that share them, so a model with two such heads still fills every core.
#include "attention.h"

#define MOST_TOKENS 16
#define SPAN 256       // keys, or a multiple of that
#define MOST_SPANS 32  // bounds the memory of their results
#define LINE 16        // floats
#define BLOCK 16       // keys whose values stay in the nearest cache

typedef struct {
  const attention_job *a;
  i64 span, spans;
  // For each query head, token and span: the weighted sum of the values, and its `softmax_part`.
  float *mixed;
  softmax_part *parts;
} spans_job;

INLINE f32x8 pair_sums(f32x8 a, f32x8 b) {
  return SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

// The products of two queries with four keys.
INLINE f32x8 score_tile(const float *const *q, const float *const *k, i64 size) {
  f32x8 sums[2][4] = {0};
  for (i64 c = 0; c < size; c += 8)
#pragma GCC unroll 8
    for (int n = 0; n < 8; n++) sums[n % 2][n / 2] += *(const f32x8 *)(q[n % 2] + c) * *(const f32x8 *)(k[n / 2] + c);
  f32x8 first = pair_sums(pair_sums(sums[0][0], sums[0][1]), pair_sums(sums[0][2], sums[0][3]));
  f32x8 second = pair_sums(pair_sums(sums[1][0], sums[1][1]), pair_sums(sums[1][2], sums[1][3]));
  return SHUFFLE(first, second, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(first, second, 4, 5, 6, 7, 12, 13, 14, 15);
}

// Adds a line of `count` values to four rows of y, whose weights lie `stride` apart.
INLINE void mix_tile(const float *weights, i64 stride, const char *v, i64 row_bytes, i64 count, f32x8 (*y)[2]) {
  f32x8 sums[4][2];
#pragma GCC unroll 8
  for (int n = 0; n < 8; n++) sums[n / 2][n % 2] = y[n / 2][n % 2];
  for (i64 i = 0; i < count; i++, v += row_bytes) {
#pragma GCC unroll 8
    for (int n = 0; n < 8; n++) sums[n / 2][n % 2] += weights[n / 2 * stride + i] * ((const f32x8 *)v)[n % 2];
  }
#pragma GCC unroll 8
  for (int n = 0; n < 8; n++) y[n / 2][n % 2] = sums[n / 2][n % 2];
}

// Asks for the next `lines` of a stream, which a processor's own prefetcher leaves at each page.
INLINE const char *fetched(const char *next, i64 lines) {
  for (; lines > 0; lines--, next += 4 * LINE) __builtin_prefetch(next, 0, 3);
  return next;
}

static void attend_span(const void *job, i64 index) {
  const spans_job *j = job;
  const attention_job *a = j->a;
  const i64 span = index % j->spans, key_head = index / j->spans % a->keys, batch = index / j->spans / a->keys;
  const i64 sharing = a->queries / a->keys, head = key_head * sharing, rows = sharing * a->length;
  const i64 start = span * j->span, n = MIN(j->span, a->total - start), size = a->value_size;
  const i64 padded = ceil_div(rows, 4) * 4, stride = ceil_div(n, LINE) * LINE + LINE;
  float *scores = scratch(TASK_SLOT, padded * (stride + size)), *mixed = scores + padded * stride;
  const float *q[padded];
  for (i64 r = 0; r < padded; r++) q[r] = at(a->q, batch, head + MIN(r, rows - 1) / a->length, r % a->length);

  const i64 key_lines = ceil_div(4 * a->size / LINE, ceil_div(rows, 2));
  for (i64 i = 0; i < n; i += 4) {
    const float *k[4];
    for (int c = 0; c < 4; c++) k[c] = at(a->k, batch, key_head, start + MIN(i + c, n - 1));
    const char *next = i + BLOCK < n ? at(a->k, batch, key_head, start + i + BLOCK)
                                     : at(a->v, batch, key_head, start + i % BLOCK);
    for (i64 r = 0; r < rows; r += 2) {
      next = fetched(next, key_lines);
      const f32x8 tile = score_tile(q + r, k, a->size) * a->scale;
      memcpy(scores + r * stride + i, &tile, sizeof tile / 2);
      memcpy(scores + (r + 1) * stride + i, (const float *)&tile + 4, sizeof tile / 2);
    }
  }

  const i64 first = (batch * a->queries + head) * a->length * j->spans + span;
  for (i64 r = 0; r < padded; r++) {
    const i64 token = r % a->length, seen = r < rows ? MAX(MIN(visible(a, token) - start, n), 0) : 0;
    float *own = scores + r * stride;
    if (r < rows) j->parts[first + r * j->spans] = exponentiate(a, own, batch, head + r / a->length, token, start, seen);
    memset(own + seen, 0, (n - seen) * sizeof(float));
  }

  memset(mixed, 0, padded * size * sizeof(float));  // as (lines, rows, LINE)
  const i64 value_lines = ceil_div(BLOCK, padded / 4);
  for (i64 i = 0; i < n; i += BLOCK) {
    const char *v = at(a->v, batch, key_head, start + i), *next = v + BLOCK * a->v.row;
    for (i64 c = 0; c < size; c += LINE)
      for (i64 r = 0; r < rows; r += 4) {
        if (i + BLOCK < n) next = fetched(next, value_lines);
        mix_tile(scores + r * stride + i, stride, v + 4 * c, a->v.row, MIN(BLOCK, n - i),
                 (void *)(mixed + c * padded + r * LINE));
      }
  }
  for (i64 r = 0; r < rows; r++)
    for (i64 c = 0; c < size; c += LINE)
      memcpy(j->mixed + (first + r * j->spans) * size + c, mixed + c * padded + r * LINE, LINE * sizeof(float));
}

static void join_spans(const void *job, i64 index) {
  const spans_job *j = job;
  const attention_job *a = j->a;
  const i64 batch = index / a->length, token = index % a->length, size = a->value_size;
  for (i64 head = 0; head < a->queries; head++) {
    const i64 first = ((batch * a->queries + head) * a->length + token) * j->spans;
    const softmax_part *parts = j->parts + first;
    float *restrict y = a->y + (index * a->queries + head) * size, top = -FLT_MAX, sum = 0, shares[MOST_SPANS];
    for (i64 s = 0; s < j->spans; s++) top = MAX(top, parts[s].top);
    for (i64 s = 0; s < j->spans; s++) sum += parts[s].sum * (shares[s] = fast_exp(parts[s].top - top));
    memset(y, 0, size * sizeof *y);
    for (i64 s = 0; s < j->spans; s++)
      for (i64 c = 0; c < size; c++) y[c] += shares[s] / sum * j->mixed[(first + s) * size + c];
  }
}

bool attend_by_spans(const attention_job *a) {
  if (a->length > MOST_TOKENS || a->size % 8 || a->value_size % LINE) return false;
  const i64 span = ceil_div(a->total, SPAN * MOST_SPANS) * SPAN, spans = ceil_div(a->total, span);
  const i64 results = a->batch * a->queries * a->length * spans;
  float *mixed = scratch(CALLER_SLOT, results * (a->value_size + 2));
  const spans_job job = {a, span, spans, mixed, (softmax_part *)(mixed + results * a->value_size)};
  parallel(a->batch * a->keys * spans, attend_span, &job);
  parallel(a->batch * a->length, join_spans, &job);
  return true;
}
