// A few tokens through a gated delta net, as `delta_rule` in kernels/token_ops.py.
#include <math.h>

#include "kernels.h"

typedef struct {
  const delta_job *d;
  float *mixed;  // q, k and v of each token, after the convolution
  i64 channels;
} mixed_job;

// The convolution's input at `at`, which counts from the first of the recent ones.
INLINE const float *input_at(const mixed_job *j, i64 sequence, i64 at) {
  const delta_job *d = j->d;
  const i64 kept = d->rule->tap_count - 1;
  if (at < kept) return d->recent + (sequence * kept + at) * j->channels;
  return d->projected.data + (sequence * d->length + at - kept) * d->projected.stride;
}

static void convolve(const void *job, i64 token) {
  const mixed_job *j = job;
  const delta_rule *r = j->d->rule;
  const i64 n = j->channels, size = r->key_size;
  float *restrict y = memset(j->mixed + token * n, 0, n * sizeof(float));
  for (i64 tap = 0; tap < r->tap_count; tap++) {
    const float *x = input_at(j, token / j->d->length, token % j->d->length + tap);
    for (i64 i = 0; i < n; i++) y[i] += x[i] * r->taps[tap * n + i];
  }
  for (i64 i = 0; i < n; i++) y[i] *= sigmoid(y[i]);
  for (i64 head = 0; head < 2 * r->key_heads; head++, y += size) {
    const float scale = 1 / sqrtf((dot(y, y, size) + 1e-6f) * (head < r->key_heads ? size : 1));
    for (i64 i = 0; i < size; i++) y[i] *= scale;
  }
}

static void recur(const void *job, i64 index) {
  const mixed_job *j = job;
  const delta_job *d = j->d;
  const delta_rule *r = d->rule;
  const i64 head = index % r->value_heads, size = r->key_size, values = r->value_size;
  const float *before = d->state + index * values * size;
  float *after = d->new_state + index * values * size;
  for (i64 at = 0; at < d->length; at++, before = after) {
    const i64 token = index / r->value_heads * d->length + at;
    const float *mixed = j->mixed + token * j->channels, *v = mixed + 2 * r->key_heads * size + head * values;
    const float *q = mixed + head / (r->value_heads / r->key_heads) * size, *k = q + r->key_heads * size;
    const float step = d->steps.data[token * d->steps.stride + head] + r->step_biases[head];
    const float decay = expf(-expf(r->log_rates[head]) * (MAX(step, 0) + log1pf(expf(-fabsf(step)))));
    const float update = sigmoid(d->updates.data[token * d->updates.stride + head]);
    float *y = d->y + (token * r->value_heads + head) * values;
    for (i64 row = 0; row < values; row++) {
      const float *old = before + row * size, change = update * (v[row] - decay * dot(old, k, size));
      float *new = after + row * size, sum = 0;
#pragma omp simd reduction(+ : sum)
      for (i64 i = 0; i < size; i++) sum += (new[i] = decay * old[i] + change * k[i]) * q[i];
      y[row] = sum;
    }
    normalize(r->norm, y, y, values);
    const float *gates = d->projected.data + token * d->projected.stride + j->channels + head * values;
    for (i64 i = 0; i < values; i++) y[i] *= gates[i] * sigmoid(gates[i]);
  }
}

void run_delta_rule(const delta_job *d) {
  const delta_rule *r = d->rule;
  const i64 channels = 2 * r->key_heads * r->key_size + r->value_heads * r->value_size, kept = r->tap_count - 1;
  const mixed_job job = {d, scratch(OPERATION_SLOT, d->batch * d->length * channels), channels};
  parallel(d->batch * d->length, convolve, &job);
  parallel(d->batch * r->value_heads, recur, &job);
  for (i64 at = 0; at < d->batch * kept; at++)
    memcpy(d->new_recent + at * channels, input_at(&job, at / kept, d->length + at % kept), channels * sizeof(float));
}
