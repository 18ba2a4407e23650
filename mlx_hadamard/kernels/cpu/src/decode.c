// A few tokens of each sequence through decoder layers, without returning to Python.
#include "kernels.h"

static void project(projection p, const float *x, float *y, i64 rows, const float *residual) {
  mh_linear(x, y, rows, p.matrix, p.norm, p.activation, p.rotation, residual);
}

// y = residual + post_norm(p(x))
static void add(projection p, const norm *post_norm, const float *x, float *y, i64 rows,
                const float *residual) {
  project(p, x, y, rows, post_norm ? NULL : residual);
  if (post_norm == NULL) return;
  i64 width = p.matrix->rows;
  for (i64 row = 0; row < rows; row++) normalize(post_norm, y + row * width, y + row * width, width);
  for (i64 i = 0; i < rows * width; i++) y[i] += residual[i];
}

static void decode(const layer_step *s, const float *x, float *y, i64 batch, i64 length) {
  const decoder_layer *b = s->layer;
  const heads *h = b->heads;
  i64 size = h->size, rows = batch * length, q_size = rows * h->queries * size, k_size = rows * h->keys * size;
  i64 wide = rows * MAX(b->qkv.matrix->rows, b->mlp_in.matrix->rows);
  i64 stream = rows * b->qkv.matrix->columns;
  float *projected = scratch(LAYER_SLOT, wide + 2 * q_size + 2 * k_size + stream + batch);
  float *q = projected + wide, *attended = q + q_size, *k = attended + q_size, *v = k + k_size;
  float *middle = v + k_size;
  int32_t *offsets = (int32_t *)(middle + stream);
  for (i64 i = 0; i < batch; i++) offsets[i] = s->position;

  project(b->qkv, x, projected, rows, NULL);
  mh_split_heads(projected, q, k, v, batch, length, h, offsets);
  i64 row = size * sizeof(float), head = s->capacity * row;
  for (i64 i = 0; i < batch * h->keys; i++) {
    memcpy(s->keys + (i * s->capacity + s->position) * size, k + i * length * size, length * row);
    memcpy(s->values + (i * s->capacity + s->position) * size, v + i * length * size, length * row);
  }
  mh_attention(&(attention_job){
      .q = {(const char *)q, h->queries * length * row, length * row, row},
      .k = {(const char *)s->keys, h->keys * head, head, row},
      .v = {(const char *)s->values, h->keys * head, head, row},
      .y = attended, .batch = batch, .queries = h->queries, .keys = h->keys, .length = length,
      .total = s->position + length, .size = size, .value_size = size, .scale = b->scale,
      .softcap = b->softcap, .causal = true});
  add(b->attention_out, b->attention_post_norm, attended, middle, rows, x);
  project(b->mlp_in, b->parallel ? x : middle, projected, rows, NULL);
  add(b->mlp_out, b->mlp_post_norm, projected, y, rows, middle);
}

EXPORT void mh_decode(const layer_step *steps, i64 count, const float *x, float *y, i64 batch, i64 length) {
  for (i64 i = 0; i < count; i++) decode(steps + i, i ? y : x, y, batch, length);
}
