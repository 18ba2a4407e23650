// All of attention for one new token: the heads' norms and RoPE, the write to the cache at `written`,
// and the softmax over its first `length` positions.
//
// A thread group takes BUNDLE query heads of one key head, and one of `parts` of the positions.
// LANES threads share each position, 8 channels apiece. With RENEWED, the cache's buffers stay as
// they are, and new ones are written as they are read.
constexpr int LANES = SIZE / 8, SLOTS = THREADS / LANES, WARPS = THREADS / 32, AHEAD = 4;
constexpr int SHARING = QUERIES / KEYS;
const int first_query = (int)group / parts * BUNDLE, own_part = (int)group % parts;
const int batch = first_query / QUERIES, lane = t % 32, channel = t % LANES * 8;
const int span = (length + parts - 1) / parts, from = own_part * span, to = min(from + span, length);
const i64 start = (i64)(first_query / SHARING) * capacity * SIZE;
const bool writes = first_query % SHARING == 0;
if (writes) {
  const int announced = min(to - from, 65536 / SIZE) * SIZE;
  prefetch_all(keys + start + from * SIZE, announced);
  prefetch_all(values + start + from * SIZE, announced);
}
AWAIT();

SHARED Eight<T> fresh[BUNDLE + 2][LANES];  // the queries, the key and the value
if (t / 32 < BUNDLE + 2) {
  const int part = max(t / 32 - BUNDLE + 1, 0), query = first_query % QUERIES + (part ? 0 : t / 32);
  const int index = INTERLEAVED ? 3 * query + part : part ? QUERIES + (part - 1) * KEYS + query / SHARING : query;
  const i64 slot = (i64)batch * (QUERIES + 2 * KEYS) + index;
  T* const out = (T*)fresh[t / 32];
  constexpr bool stored = true;
#if OFFSET_PER_ROW
  const float position = offsets[batch];
  next_offsets[batch] = offsets[batch] + 1;
#else
  const float position = offset;
#endif
#include "turn_head.h"
}
BARRIER();

float query[BUNDLE][8], top[BUNDLE], mass[BUNDLE] = {}, sum[BUNDLE][8] = {};
UNROLL for (int h = 0; h < BUNDLE; h++) {
  top[h] = -3e38f;
  UNROLL for (int i = 0; i < 8; i++) query[h][i] = (float)fresh[h][t % LANES].at[i] * SCALE;
}
for (int first = from; first < to; first += AHEAD * SLOTS) {
  Eight<T> key[AHEAD], value[AHEAD];
  bool seen[AHEAD];
  UNROLL for (int n = 0; n < AHEAD; n++) {
    const int position = first + n * SLOTS + t / LANES, within = min(position, to - 1);
    key[n] = *(const Eight<T>*)(keys + start + within * SIZE + channel);
    value[n] = *(const Eight<T>*)(values + start + within * SIZE + channel);
    seen[n] = position < to;
#if MASKED
    seen[n] &= mask[(i64)batch * mask_stride + within];
#endif
  }
  UNROLL for (int n = 0; n < AHEAD; n++) {
    const int position = first + n * SLOTS + t / LANES;
    const i64 at = start + position * SIZE + channel;
    if (position == written || position >= to) key[n] = fresh[BUNDLE][t % LANES], value[n] = fresh[BUNDLE + 1][t % LANES];
    if (!writes || position >= to) continue;
#if RENEWED
    *(Eight<T>*)(new_keys + at) = key[n], *(Eight<T>*)(new_values + at) = value[n];
#else
    if (position == written) *(Eight<T>*)(keys + at) = key[n], *(Eight<T>*)(values + at) = value[n];
#endif
  }
  UNROLL for (int h = 0; h < BUNDLE; h++) {
    float scores[AHEAD] = {}, higher = top[h];
    UNROLL for (int n = 0; n < AHEAD; n++) {
      UNROLL for (int i = 0; i < 8; i++) scores[n] += query[h][i] * (float)key[n].at[i];
      UNROLL for (int other = 1; other < LANES; other *= 2) scores[n] += SHUFFLE_XOR(scores[n], other);
      if (CAPPED) scores[n] = SOFTCAP * tanhf(scores[n] / SOFTCAP);
      if (seen[n]) higher = larger(higher, scores[n]);
    }
    const float kept = EXP(top[h] - higher);
    top[h] = higher, mass[h] *= kept;
    UNROLL for (int i = 0; i < 8; i++) sum[h][i] *= kept;
    UNROLL for (int n = 0; n < AHEAD; n++) {
      const float weight = seen[n] ? EXP(scores[n] - higher) : 0.0f;
      mass[h] += weight;
      UNROLL for (int i = 0; i < 8; i++) sum[h][i] += weight * (float)value[n].at[i];
    }
  }
}

// Bring each warp's positions to one scale and add them up, and then the warps'.
SHARED float warp_tops[BUNDLE][WARPS], warp_masses[BUNDLE][WARPS];
float* const warp_sums = (float*)dynamic_shared;  // [BUNDLE][WARPS][SIZE]
UNROLL for (int h = 0; h < BUNDLE; h++) {
  float highest = top[h];
  UNROLL for (int other = LANES; other < 32; other *= 2) highest = larger(highest, SHUFFLE_XOR(highest, other));
  const float kept = EXP(top[h] - highest);
  UNROLL for (int i = 0; i < 9; i++) {
    float total = kept * (i < 8 ? sum[h][i % 8] : mass[h]);
    UNROLL for (int other = LANES; other < 32; other *= 2) total += SHUFFLE_XOR(total, other);
    if (i < 8 && lane < LANES) warp_sums[(h * WARPS + t / 32) * SIZE + channel + i] = total;
    if (i == 8 && lane == 0) warp_tops[h][t / 32] = highest, warp_masses[h][t / 32] = total;
  }
}
BARRIER();
if (t >= BUNDLE * SIZE) return;
const int h = t / SIZE;
float highest = -3e38f, total = 0.0f, result = 0.0f;
UNROLL for (int warp = 0; warp < WARPS; warp++) highest = larger(highest, warp_tops[h][warp]);
UNROLL for (int warp = 0; warp < WARPS; warp++) {
  const float kept = EXP(warp_tops[h][warp] - highest);
  total += kept * warp_masses[h][warp], result += kept * warp_sums[(h * WARPS + warp) * SIZE + t % SIZE];
}
result = total == 0.0f ? 0.0f : result / total;
#if IN_PARTS
const i64 slot = (i64)(first_query + h) * parts + own_part;
means[slot * SIZE + t % SIZE] = result, tops[slot] = highest, masses[slot] = total;
#else
y[(i64)first_query * SIZE + t] = (T)result;
#endif
