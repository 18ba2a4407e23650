// Splitting q/k/v into heads with their norms and RoPE, and attention over a strided cache.
#include <math.h>

#include "attention.h"

typedef struct {
  const heads *h;
  const float *qkv;
  float *out[3];
  const int32_t *offsets;
  i64 length;
} split_job;

static void split_token(const void *job, i64 token) {
  const split_job *s = job;
  const heads *h = s->h;
  i64 batch = token / s->length, at = token % s->length, size = h->size, pairs = h->pairs;
  float *cosine = scratch(TASK_SLOT, 2 * pairs), *sine = cosine + pairs;
  for (i64 i = 0; i < pairs; i++) {
    float angle = (s->offsets[batch] + at) * h->frequencies[i];
    cosine[i] = cosf(angle) * h->magnitude;
    sine[i] = sinf(angle) * h->magnitude;
  }
  const i64 apart = 1 + h->gated, keys_at = h->queries * apart;
  const i64 starts[3] = {0, keys_at, keys_at + (h->parts - 2) * h->keys};
  const float *row = s->qkv + token * (starts[2] + h->keys) * size;
  const norm plain = {.eps = h->key_norm ? h->key_norm->eps : 0};
  const norm *norms[3] = {h->query_norm, h->key_norm, h->values_normed && h->key_norm ? &plain : NULL};
  for (i64 part = 0; part < 3; part++) {
    i64 count = part == 0 ? h->queries : h->keys;
    for (i64 head = 0; head < count; head++) {
      const float *x = row + (h->interleaved ? 3 * head + part : starts[part] + head * (part ? 1 : apart)) * size;
      float *y = s->out[part] + ((batch * count + head) * s->length + at) * size;
      if (norms[part]) normalize(norms[part], x, y, size);
      else memcpy(y, x, size * sizeof(float));
      if (part == 2) continue;
#pragma omp simd
      for (i64 i = 0; i < pairs; i++) {
        float a = y[i], b = y[i + pairs];
        y[i] = a * cosine[i] - b * sine[i];
        y[i + pairs] = a * sine[i] + b * cosine[i];
      }
    }
  }
}

EXPORT void mh_split_heads(const float *qkv, float *q, float *k, float *v, i64 batch, i64 length,
                           const heads *h, const int32_t *offsets) {
  split_job s = {h, qkv, {q, k, v}, offsets, length};
  parallel(batch * length, split_token, &s);
}

#define QUERY_TILE 96

static void attend_tile(const void *job, i64 index) {
  const attention_job *a = job;
  i64 tiles = ceil_div(a->length, QUERY_TILE), head = index / tiles % a->queries;
  i64 batch = index / tiles / a->queries, key_head = head / (a->queries / a->keys);
  i64 first = (tiles - 1 - index % tiles) * QUERY_TILE, rows = MIN(QUERY_TILE, a->length - first);
  i64 n = visible(a, first + rows - 1), stride = a->queries * a->value_size;
  float *scores = scratch(TASK_SLOT, rows * n), sums[QUERY_TILE];
  gemm(false, true, rows, n, a->size, a->scale, at(a->q, batch, head, first), a->q.row / 4,
       at(a->k, batch, key_head, 0), a->k.row / 4, 0, scores, n);
  for (i64 r = 0; r < rows; r++) {
    i64 seen = visible(a, first + r);
    sums[r] = exponentiate(a, scores + r * n, batch, head, first + r, 0, seen).sum;
    memset(scores + r * n + seen, 0, (n - seen) * sizeof(float));
  }
  float *y = a->y + (batch * a->length + first) * stride + head * a->value_size;
  gemm(false, false, rows, a->value_size, n, 1, scores, n, at(a->v, batch, key_head, 0),
       a->v.row / 4, 0, y, stride);
  for (i64 r = 0; r < rows; r++)
    for (i64 i = 0; i < a->value_size; i++) y[r * stride + i] *= 1 / sums[r];
}

EXPORT void mh_attention(const attention_job *a) {
  if (!attend_by_spans(a)) parallel(a->batch * a->queries * ceil_div(a->length, QUERY_TILE), attend_tile, a);
}

typedef struct {
  const attention_job *a;
  const float *dy;
  float *dq, *dk, *dv;
} attention_gradient_job;

static void head_gradients(const void *job, i64 index) {
  const attention_gradient_job *g = job;
  const attention_job *a = g->a;
  i64 batch = index / a->queries, head = index % a->queries, size = a->size;
  i64 key_head = head / (a->queries / a->keys), stride = a->queries * a->value_size;
  const float *k = at(a->k, batch, key_head, 0), *v = at(a->v, batch, key_head, 0);
  float *dk = g->dk + index * a->total * size, *dv = g->dv + index * a->total * a->value_size;
  for (i64 first = 0; first < a->length; first += QUERY_TILE) {
    i64 rows = MIN(QUERY_TILE, a->length - first), n = visible(a, first + rows - 1);
    const float *q = at(a->q, batch, head, first);
    const float *dy = g->dy + (batch * a->length + first) * stride + head * a->value_size;
    float *weights = scratch(TASK_SLOT, 2 * rows * n), *d_scores = weights + rows * n;
    gemm(false, true, rows, n, size, a->scale, q, size, k, a->k.row / 4, 0, weights, n);
    gemm(false, true, rows, n, a->value_size, 1, dy, stride, v, a->v.row / 4, 0, d_scores, n);
    for (i64 r = 0; r < rows; r++) {
      float *p = weights + r * n, *d = d_scores + r * n;
      i64 seen = visible(a, first + r);
      float share = 1 / exponentiate(a, p, batch, head, first + r, 0, seen).sum;
      // Subnormal products are slow, and so small a weight adds nothing.
      for (i64 i = 0; i < n; i++) p[i] = i < seen && p[i] > 1e-15f ? p[i] * share : 0;
      float mean = dot(p, d, n);
      for (i64 i = 0; i < n; i++) d[i] = p[i] * (d[i] - mean);
    }
    gemm(true, false, n, a->value_size, rows, 1, weights, n, dy, stride, 1, dv, a->value_size);
    gemm(true, false, n, size, rows, a->scale, d_scores, n, q, size, 1, dk, size);
    gemm(false, false, rows, size, n, a->scale, d_scores, n, k, a->k.row / 4, 0,
         g->dq + (index * a->length + first) * size, size);
  }
}

// Without a softcap. `dk` and `dv` start at zero, and have a head for each query head.
EXPORT void mh_attention_gradients(const attention_job *a, const float *dy, float *dq, float *dk,
                                   float *dv) {
  parallel(a->batch * a->queries, head_gradients, &(attention_gradient_job){a, dy, dq, dk, dv});
}
