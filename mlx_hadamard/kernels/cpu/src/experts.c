// A mixture of experts for the few tokens of a step. kernels/token_ops.py says what each part computes.
#include <math.h>

#include "kernels.h"

void gate(const gating *g, const float *gates, const float *up, float *y, i64 width) {
  if (g->activation) {
    mh_transform(gates, y, 1, width, NULL, g->activation, NULL, false, NULL);
    for (i64 i = 0; i < width; i++) y[i] *= up[i];
  } else if (g->slope) {
    for (i64 i = 0; i < width; i++) {  // written so that a NaN stays one
      float held = gates[i] > g->limit ? g->limit : gates[i];
      float other = up[i] > g->limit ? g->limit : up[i] < -g->limit ? -g->limit : up[i];
      y[i] = held * sigmoid(g->slope * held) * (other + 1);
    }
  } else {
    const i64 run = g->head ? g->head : width;
    for (i64 at = 0; at < width; at += run) {
      const float *own = gates + (g->head ? 2 * at + run : 0);
      for (i64 i = 0; i < run; i++) y[at + i] = sigmoid(own[i]) * up[at + i];
    }
  }
}

void route(const routing *r, const float *logits, float *y) {
  float *taken = memset(scratch(OPERATION_SLOT, r->experts), 0, r->experts * sizeof(float));
  float top = row_max(logits, r->experts), total = 0;
  for (i64 n = 0; n < r->chosen; n++) {
    i64 best = -1;
    for (i64 i = 0; i < r->experts; i++)
      if (!taken[i] && (best < 0 || logits[i] > logits[best])) best = i;
    taken[best] = 1, y[r->chosen + n] = best;
    y[n] = fast_exp(logits[best] - top) * (r->scales ? r->scales[best] : 1);
  }
  for (i64 i = 0; i < r->experts; i++) total += (r->among_all ? 1 : taken[i]) * fast_exp(logits[i] - top);
  for (i64 n = 0; n < r->chosen; n++) y[n] /= total;
}

#define MOVED(pointer, bytes) ((pointer) ? (const void *)((const char *)(pointer) + (bytes)) : NULL)

static void project(const stack *s, i64 expert, const float *x, float *y, i64 rows) {
  matrix w = *s->first.matrix;
  trellis codes;
  w.weight += expert * s->weight;
  w.scales = MOVED(w.scales, expert * s->scales);
  w.biases = MOVED(w.biases, expert * s->biases);
  w.bias = MOVED(w.bias, expert * s->bias);
  if (w.trellis) {
    codes = *w.trellis, w.trellis = &codes;
    codes.output_scales = MOVED(codes.output_scales, expert * s->output_scales);
  }
  mh_linear(x, y, rows, &w, s->first.norm, NULL, s->first.rotation, NULL);
}

typedef struct {
  const mixture *m;
  const float *x;
  float *y;
  // The experts that have tokens. Each choice links to the expert's next, or to -1.
  const int32_t *busy, *firsts, *next;
} experts_job;

// It takes all its tokens at once, so that its weights are read once.
static void run_expert(const void *job, i64 index) {
  const experts_job *j = job;
  const mixture *m = j->m;
  const i64 expert = j->busy[index], inner = m->gate.first.matrix->rows, width = m->down.first.matrix->rows;
  i64 rows = 0, row = 0;
  for (i64 at = j->firsts[expert]; at >= 0; at = j->next[at]) rows++;
  float *x = scratch(EXPERT_SLOT, rows * (width + 3 * inner)), *gates = x + rows * width;
  float *up = gates + rows * inner, *gated = up + rows * inner;
  for (i64 at = j->firsts[expert]; at >= 0; at = j->next[at])
    memcpy(x + row++ * width, j->x + at / m->chosen * width, width * sizeof(float));
  project(&m->gate, expert, x, gates, rows);
  project(&m->up, expert, x, up, rows);
  gate(&m->gating, gates, up, gated, rows * inner);
  project(&m->down, expert, gated, x, rows);
  for (i64 at = j->firsts[expert]; at >= 0; at = j->next[at], x += width)
    memcpy(j->y + at * width, x, width * sizeof(float));
}

void run_experts(const mixture *m, const float *x, const float *routes, float *y, i64 rows) {
  int32_t *busy = (int32_t *)scratch(OPERATION_SLOT, 2 * m->experts + rows * m->chosen);
  int32_t *firsts = memset(busy + m->experts, -1, m->experts * sizeof *busy), *next = firsts + m->experts;
  i64 count = 0;
  for (i64 at = 0; at < rows * m->chosen; at++) {
    const i64 expert = routes[(at / m->chosen + 1) * m->chosen + at];
    if (firsts[expert] < 0) busy[count++] = expert;
    next[at] = firsts[expert], firsts[expert] = at;
  }
  // Threads take whole experts while there is one for each, and then share the rows of the rest.
  const i64 apart = count - count % thread_count;
  const experts_job job = {m, x, y, busy, firsts, next};
  parallel(apart, run_expert, &job);
  for (i64 index = apart; index < count; index++) run_expert(&job, index);
}
