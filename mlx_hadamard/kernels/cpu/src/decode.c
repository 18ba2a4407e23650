// One token for each sequence through a whole decoder layer, without returning to Python.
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

// `y` may be `x`. `keys` and `values` are (batch, heads, capacity, size), and are filled up to `position`.
EXPORT void mh_decode(const decoder_layer *b, const float *x, float *y, i64 batch, float *keys,
                      float *values, i64 capacity, i64 position) {
  const heads *h = b->heads;
  i64 size = h->size, q_size = batch * h->queries * size, k_size = batch * h->keys * size;
  i64 wide = batch * MAX(b->qkv.matrix->rows, b->mlp_in.matrix->rows);
  i64 stream = batch * b->qkv.matrix->columns;
  float *projected = scratch(LAYER_SLOT, wide + 2 * q_size + 2 * k_size + stream + batch);
  float *q = projected + wide, *attended = q + q_size, *k = attended + q_size, *v = k + k_size;
  float *middle = v + k_size;
  int32_t *offsets = (int32_t *)(middle + stream);
  for (i64 i = 0; i < batch; i++) offsets[i] = position;

  project(b->qkv, x, projected, batch, NULL);
  mh_split_heads(projected, q, k, v, batch, 1, h, offsets);
  i64 row = size * sizeof(float);
  for (i64 i = 0; i < batch * h->keys; i++) {
    memcpy(keys + (i * capacity + position) * size, k + i * size, row);
    memcpy(values + (i * capacity + position) * size, v + i * size, row);
  }
  mh_attention(&(attention_job){
      .q = {(const char *)q, h->queries * row, row, row},
      .k = {(const char *)keys, h->keys * capacity * row, capacity * row, row},
      .v = {(const char *)values, h->keys * capacity * row, capacity * row, row},
      .y = attended, .batch = batch, .queries = h->queries, .keys = h->keys, .length = 1,
      .total = position + 1, .size = size, .value_size = size, .scale = b->scale,
      .softcap = b->softcap});
  add(b->attention_out, b->attention_post_norm, attended, middle, batch, x);
  project(b->mlp_in, b->parallel ? x : middle, projected, batch, NULL);
  add(b->mlp_out, b->mlp_post_norm, projected, y, batch, middle);
}
