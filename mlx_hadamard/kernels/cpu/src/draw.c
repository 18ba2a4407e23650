// Draws one token, as kernels/drawing.py does, without sorting the vocabulary.
#include <math.h>
#include <stdlib.h>

#include "kernels.h"

#define BUCKETS 1024  // of logits, from the largest down. The last takes all that are left
#define BUCKETS_PER_NAT 32
#define MOST_NOISE 17.0f  // -log(-log(u)) for the last float below 1

typedef struct {
  float logit;
  int32_t token;
} candidate;

static int falling(const void *first, const void *second) {
  const candidate *a = first, *b = second;
  return a->logit > b->logit ? -1 : a->logit < b->logit ? 1 : a->token - b->token;
}

INLINE int bucket_of(float below_top) { return MIN(below_top * BUCKETS_PER_NAT, BUCKETS - 1.0f); }

// The last token that top-p and top-k keep. Only the bucket in which they end is sorted.
static candidate last_kept(const float *x, i64 n, float top, float top_p, i64 top_k) {
  float *shares = scratch(CALLER_SLOT, 4 * n);
  int32_t *buckets = (int32_t *)(shares + n), counts[BUCKETS] = {0};
  double masses[BUCKETS] = {0}, total = 0, before = 0;
  for (i64 i = 0; i < n; i++) shares[i] = fast_exp(x[i] - top), buckets[i] = bucket_of(top - x[i]);
  for (i64 i = 0; i < n; i++)
    if (x[i] > -INFINITY) counts[buckets[i]]++, masses[buckets[i]] += shares[i];
  for (int b = 0; b < BUCKETS; b++) total += masses[b];
  const double enough = top_p < 1 ? top_p * total : INFINITY;
  i64 kept = 0, found = 0, b = 0;
  for (; b < BUCKETS && kept + counts[b] < top_k && before + masses[b] < enough; b++)
    kept += counts[b], before += masses[b];
  candidate *edge = (candidate *)(buckets + n), last = {-INFINITY, 0};
  for (i64 i = 0; i < n; i++)
    if (buckets[i] == b && x[i] > -INFINITY) edge[found++] = (candidate){x[i], i};
  qsort(edge, found, sizeof *edge, falling);
  for (i64 i = 0; i < MIN(found, top_k - kept); i++) {
    if (i && before >= enough && edge[i].logit < last.logit) break;
    last = edge[i], before += shares[last.token];
  }
  return last;
}

// Threefry-2x32 with 20 rounds (Salmon et al., 2011).
static uint32_t threefry(uint64_t seed, uint32_t a, uint32_t b, bool second) {
  static const int turns[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t high = seed >> 32, low = seed, keys[3] = {high, low, high ^ low ^ 0x1BD11BDA};
  a += keys[0], b += keys[1];
#pragma GCC unroll 5
  for (int i = 0; i < 5; i++) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; j++) {
      a += b;
      b = (b << turns[i % 2][j] | b >> (32 - turns[i % 2][j])) ^ a;
    }
    a += keys[(i + 1) % 3], b += keys[(i + 2) % 3] + i + 1;
  }
  return second ? b : a;
}

// Entry `i` of `n` from `mx.random.uniform`. A hash gives one in each half of the array.
static float uniform(uint64_t seed, i64 i, i64 n) {
  const i64 half = (n + 1) / 2, first = i < half ? i : i - half;
  const uint32_t bits = threefry(seed, first, first + half < n ? first + half : 0, i >= half);
  return MIN((float)bits * 0x1p-32f, 1 - 0x1p-24f);
}

static i64 drawn(const float *x, i64 n, const drawing *how, float most) {
  const float heat = how->temperature;
  i64 token = 0;
  while (x[token] != most) token++;
  if (heat == 0) return token;

  const i64 top_k = 0 < how->top_k && how->top_k < n ? how->top_k : n + 1;
  candidate last = {-INFINITY, 0};
  if (how->top_p < 1 || top_k < n) last = last_kept(x, n, most, how->top_p, top_k);
  const float least = MAX(last.logit, most + logf(how->min_p));
  float best = -logf(-logf(uniform(how->seed, token, n))), hopeless = most + (best - MOST_NOISE) * heat;
  for (i64 i = 0; i < n; i++) {
    if (x[i] < least || x[i] <= hopeless || (x[i] == last.logit && i > last.token)) continue;
    const float u = uniform(how->seed, i, n), scaled = (x[i] - most) / heat;
    if (fast_exp(scaled - best) < 0.99f * (1 - u)) continue;  // as -log(u) > 1 - u, it cannot win
    const float sum = scaled - logf(-logf(u));
    if (sum > best) best = sum, token = i, hopeless = most + (best - MOST_NOISE) * heat;
  }
  return token;
}

// `top` gets the largest logit, or NaN if there is one.
EXPORT void mh_draw(const float *x, i64 n, const drawing *how, uint32_t *token, float *top) {
  int broken = 0;
#pragma omp simd reduction(| : broken)
  for (i64 i = 0; i < n; i++) broken |= x[i] != x[i];
  *top = broken ? NAN : row_max(x, n);
  *token = isfinite(*top) ? drawn(x, n, how, *top) : 0;
}
