// Tokens through a gated delta net, as `delta_rule` in kernels/token_ops.py.
#include <math.h>

#include "kernels.h"

typedef struct {
  const delta_rule *rule;
  const float *projected, *updates, *steps, *recent, *state;
  float *new_state, *y, *mixed;  // q, k and v of each token, after the convolution
  i64 length, channels, width, gates_apart;
} delta_job;

// The convolution's input at `at`, which counts from the first of the recent ones.
INLINE const float *input_at(const delta_job *d, i64 sequence, i64 at) {
  const i64 kept = d->rule->tap_count - 1;
  if (at < kept) return d->recent + (sequence * kept + at) * d->channels;
  return d->projected + (sequence * d->length + at - kept) * d->width;
}

static void convolve(const void *job, i64 token) {
  const delta_job *d = job;
  const delta_rule *r = d->rule;
  const i64 n = d->channels, size = r->key_size;
  float *restrict y = memset(d->mixed + token * n, 0, n * sizeof(float));
  for (i64 tap = 0; tap < r->tap_count; tap++) {
    const float *x = input_at(d, token / d->length, token % d->length + tap);
    for (i64 i = 0; i < n; i++) y[i] += x[i] * r->taps[tap * n + i];
  }
  for (i64 i = 0; i < n; i++) y[i] *= sigmoid(y[i]);
  for (i64 head = 0; head < 2 * r->key_heads; head++, y += size) {
    const float scale = 1 / sqrtf((dot(y, y, size) + 1e-6f) * (head < r->key_heads ? size : 1));
    for (i64 i = 0; i < size; i++) y[i] *= scale;
  }
}

static void recur(const void *job, i64 index) {
  const delta_job *d = job;
  const delta_rule *r = d->rule;
  const i64 head = index % r->value_heads, size = r->key_size, values = r->value_size;
  const float *before = d->state + index * values * size;
  float *after = d->new_state + index * values * size;
  for (i64 at = 0; at < d->length; at++, before = after) {
    const i64 token = index / r->value_heads * d->length + at;
    const float *mixed = d->mixed + token * d->channels, *v = mixed + 2 * r->key_heads * size + head * values;
    const float *q = mixed + head / (r->value_heads / r->key_heads) * size, *k = q + r->key_heads * size;
    const float step = d->steps[token * d->gates_apart + head] + r->step_biases[head];
    const float fall = expf(r->log_rates[head]) * (MAX(step, 0) + log1pf(expf(-fabsf(step))));
    const float decay = fall > 40 ? 0 : expf(-fall);  // subnormal products are slow
    const float update = sigmoid(d->updates[token * d->gates_apart + head]);
    float *y = d->y + (token * r->value_heads + head) * values;
    for (i64 row = 0; row < values; row++) {
      const float *old = before + row * size, change = update * (v[row] - decay * dot(old, k, size));
      float *new = after + row * size, sum = 0;
#pragma omp simd reduction(+ : sum)
      for (i64 i = 0; i < size; i++) sum += (new[i] = decay * old[i] + change * k[i]) * q[i];
      y[row] = sum;
    }
    normalize(r->norm, y, y, values);
    const float *gates = d->projected + token * d->width + d->channels + head * values;
    for (i64 i = 0; i < values; i++) y[i] *= gates[i] * sigmoid(gates[i]);
  }
}

EXPORT void mh_delta_rule(const delta_rule *r, const float *projected, const float *updates,
                          const float *steps, i64 width, float *const *states, float *y, i64 batch,
                          i64 length) {
  const i64 heads = r->value_heads, kept = r->tap_count - 1;
  const i64 channels = 2 * r->key_heads * r->key_size + heads * r->value_size;
  const delta_job job = {
      .rule = r, .projected = projected, .recent = states[0], .state = states[1], .new_state = states[3],
      .updates = updates ? updates : projected + width - 2 * heads,
      .steps = steps ? steps : projected + width - heads, .gates_apart = steps ? heads : width,
      .y = y, .mixed = scratch(OPERATION_SLOT, batch * length * channels),
      .length = length, .channels = channels, .width = width};
  parallel(batch * length, convolve, &job);
  parallel(batch * heads, recur, &job);
  for (i64 at = 0; at < batch * kept; at++)
    memcpy(states[2] + at * channels, input_at(&job, at / kept, length + at % kept), channels * sizeof(float));
}
