// Interprets decoder layers for a few tokens of each sequence. program/ops.py has the instructions.
#include "kernels.h"

// An instruction's inputs. One that is left out is NULL, and has no width.
typedef struct {
  const float *x[MOST_INPUTS];
  i64 widths[MOST_INPUTS], batch, length;
} inputs;

static void attend(const attention *a, const layer_step *s, const inputs *in, float *y) {
  const heads *h = a->heads;
  const i64 batch = in->batch, length = in->length, size = h->size;
  const i64 q_size = batch * length * h->queries * size, k_size = batch * length * h->keys * size;
  float *q = scratch(OPERATION_SLOT, q_size + 2 * k_size + batch), *k = q + q_size, *v = k + k_size;
  int32_t *offsets = (int32_t *)(v + k_size);
  for (i64 i = 0; i < batch; i++) offsets[i] = s->position;
  mh_split_heads(in->x[0], q, k, v, batch, length, h, offsets);
  const i64 row = size * sizeof(float), head = s->capacity * row;
  for (i64 i = 0; i < batch * h->keys; i++) {
    memcpy(s->cache[0] + (i * s->capacity + s->position) * size, k + i * length * size, length * row);
    memcpy(s->cache[1] + (i * s->capacity + s->position) * size, v + i * length * size, length * row);
  }
  mh_attention(&(attention_job){
      .q = {(const char *)q, h->queries * length * row, length * row, row},
      .k = {(const char *)s->cache[0], h->keys * head, head, row},
      .v = {(const char *)s->cache[1], h->keys * head, head, row},
      .y = y, .batch = batch, .queries = h->queries, .keys = h->keys, .length = length,
      .total = s->position + length, .size = size, .value_size = size, .scale = a->scale,
      .softcap = a->softcap, .causal = true});
}

static void add(float *restrict y, const float *x, float weight, i64 width) {
  for (i64 i = 0; x && i < width; i++) y[i] += weight * x[i];
}

static void for_one_token(const instruction *op, const inputs *in, i64 token, float *y, i64 width) {
  const float *x[MOST_INPUTS];
  for (int n = 0; n < MOST_INPUTS; n++) x[n] = in->x[n] ? in->x[n] + token * in->widths[n] : NULL;
  switch (op->opcode) {
    case CONCATENATE:
      for (int n = 0; n < MOST_INPUTS && x[n]; y += in->widths[n++]) memcpy(y, x[n], in->widths[n] * sizeof *y);
      return;
    case GATE: return gate(op->operand, x[0], x[1], y, width);
    case ROUTE: return route(op->operand, x[0], y);
    case NORMED_SUM: {
      const normed_sum *sum = op->operand;
      normalize(sum->norm, x[0], y, width);
      add(y, x[1], 1, width);
      for (i64 i = 0; i < width; i++) y[i] *= sum->factor;
      return;
    }
    case COMBINE:
      memset(y, 0, width * sizeof *y);
      for (i64 n = 0; n < in->widths[1] / 2; n++) add(y, x[0] + n * width, x[1][n], width);
      if (x[4]) add(y, x[3], sigmoid(*x[4]), width);
      add(y, x[2], 1, width);
  }
}

static void execute(const instruction *op, const layer_step *s, const inputs *in, float *y, i64 width) {
  const i64 rows = in->batch * in->length;
  const projection *p = op->operand;
  switch (op->opcode) {
    case LINEAR: return mh_linear(in->x[0], y, rows, p->matrix, p->norm, p->activation, p->rotation, in->x[1]);
    case ATTEND: return attend(op->operand, s, in, y);
    case RECUR:
      return mh_delta_rule(op->operand, in->x[0], in->x[1], in->x[2], in->widths[0], s->cache, y, in->batch,
                           in->length);
    case EXPERTS: return run_experts(op->operand, in->x[0], in->x[1], y, rows);
    default:
      for (i64 token = 0; token < rows; token++) for_one_token(op, in, token, y + token * width, width);
  }
}

static void run_step(const layer_step *s, float *stream, i64 batch, i64 length) {
  const decoder_layer *layer = s->layer;
  const i64 rows = batch * length, count = FIRST_RESULT + layer->count, *widths = layer->widths;
  i64 total = 0;
  for (i64 at = FIRST_RESULT; at < count; at++) total += rows * widths[at];
  float *values[count], *room = scratch(LAYER_SLOT, total);
  values[NONE] = NULL, values[STREAM] = stream, values[LAYER_INPUT] = s->layer_input;
  for (i64 at = FIRST_RESULT; at < count; room += rows * widths[at++]) values[at] = room;
  for (int n = 0; n < 3 && s->given[n]; n++) values[layer->instructions[layer->mixer_at].inputs[n]] = s->given[n];
  if (s->mixed) values[FIRST_RESULT + layer->mixer_at] = s->mixed;

  for (i64 at = s->first; at < s->stop; at++) {
    const instruction *op = layer->instructions + at;
    inputs in = {.batch = batch, .length = length};
    for (int n = 0; n < MOST_INPUTS; n++) in.x[n] = values[op->inputs[n]], in.widths[n] = widths[op->inputs[n]];
    execute(op, s, &in, values[FIRST_RESULT + at], widths[FIRST_RESULT + at]);
  }
  if (s->stop == layer->count) memcpy(stream, values[count - 1], rows * widths[STREAM] * sizeof(float));
}

// Each layer's result takes the place of the stream.
EXPORT void mh_decode(const layer_step *steps, i64 count, float *stream, i64 batch, i64 length) {
  for (i64 i = 0; i < count; i++) run_step(steps + i, stream, batch, length);
}
