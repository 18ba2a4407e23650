// All of attention for LENGTH new tokens: the heads' norms and RoPE, the write to the cache from
// `written` on, and the softmax over its first `length` positions, or for earlier tokens fewer.
//
// A thread group takes BUNDLE query heads of one key head, and one of `parts` of the positions.
// LANES threads share each position, EACH channels apiece. With RENEWED, the cache's buffers stay as
// they are, and new ones are written as they are read. With PACKED, those buffers hold the precise
// tokens and are the last part. Thread groups cannot wait for one another, so each makes the new
// keys and values that it needs.
constexpr int EACH = SIZE > 256 ? 16 : 8, LANES = SIZE / EACH, SLOTS = THREADS / LANES, AHEAD = 2;
constexpr int WARPS = THREADS / 32, SHARING = QUERIES / KEYS;
struct alignas(16) Channels {
  T at[EACH];
};
const int first_query = (int)group / parts * BUNDLE, own_part = (int)group % parts;
const int batch = first_query / QUERIES / LENGTH, token = first_query / QUERIES % LENGTH;
const int lane = t % 32, channel = t % LANES * EACH;
const i64 key_head = batch * KEYS + first_query % QUERIES / SHARING, start = key_head * capacity * SIZE;
const bool writes = PARTS > 1 && first_query % SHARING == 0;
#if PACKED
#include "packed_tokens.cu"
#else
constexpr bool far = false;
constexpr int packing = 0;
const int new_capacity = length;
const int visible = length - (LENGTH - 1 - token);
const int span = (visible + parts - 1) / parts, from = own_part * span, to = min(from + span, visible);
#endif
if (!far && first_query % SHARING == 0) {
  const int announced = min(min(to, capacity) - from, 32768 / SIZE) * SIZE;
  prefetch_all(keys + start + from * SIZE, announced);
  prefetch_all(values + start + from * SIZE, announced);
}
#if PAIRS
prefetch_all(frequencies, PAIRS);
#endif
#if NORMED
prefetch_all(query_gain, SIZE), prefetch_all(key_gain, SIZE);
#endif
AWAIT();

SHARED Channels fresh[BUNDLE + 2 * LENGTH][LANES];  // the queries, and then each token's key and value
ROLLED for (int item = t / 32; item < BUNDLE + 2 * (token + 1) * (PARTS > 1); item += WARPS) {
  const int part = item < BUNDLE ? 0 : 1 + (item - BUNDLE) % 2, query = first_query % QUERIES + (part ? 0 : item);
  const int head = part ? query / SHARING : query, its_token = part ? (item - BUNDLE) / 2 : token;
  const i64 row = batch * LENGTH + its_token;
  T* const out = (T*)fresh[item];
  constexpr bool stored = true;
#if OFFSET_PER_ROW
  const float position = offsets[batch];
  next_offsets[batch] = offsets[batch] + 1;
#else
  const float position = offset + its_token;
#endif
#include "turn_head.h"
}
BARRIER();

float query[BUNDLE][EACH], top[BUNDLE], mass[BUNDLE] = {}, sum[BUNDLE][EACH] = {};
#if QUERY_SCALED
const float query_factor = SCALE * (float)query_scale[OFFSET_PER_ROW ? batch : 0];
#else
constexpr float query_factor = SCALE;
#endif
UNROLL for (int h = 0; h < BUNDLE; h++) {
  top[h] = -3e38f;
  UNROLL for (int i = 0; i < EACH; i++) query[h][i] = (float)fresh[h][t % LANES].at[i] * query_factor;
}

auto read_precise = [&](int first, int to, float (*key)[EACH], float (*value)[EACH], bool* seen) {
  Channels read[AHEAD][2];
  UNROLL for (int n = 0; n < AHEAD; n++) {
    const int within = min(first + n * SLOTS + t / LANES, min(to, capacity) - 1);
    read[n][0] = *(const Channels*)(keys + start + within * SIZE + channel);
    read[n][1] = *(const Channels*)(values + start + within * SIZE + channel);
#if MASKED
    seen[n] &= mask[(i64)batch * mask_stride + within];
#endif
  }
  UNROLL for (int n = 0; n < AHEAD; n++) {
    const int position = first + n * SLOTS + t / LANES;
    const unsigned newer = min(position, to - 1) - written;
    if (PARTS > 1 && newer < LENGTH) read[n][0] = fresh[BUNDLE + 2 * newer][t % LANES], read[n][1] = fresh[BUNDLE + 2 * newer + 1][t % LANES];
    UNROLL for (int i = 0; i < EACH; i++) key[n][i] = (float)read[n][0].at[i], value[n][i] = (float)read[n][1].at[i];
#if RENEWED
    if (!writes || position >= to || (position >= KEPT_FIRST && position < KEPT_FIRST + packing)) continue;
    const i64 at = (key_head * new_capacity + position - (position < KEPT_FIRST ? 0 : packing)) * SIZE + channel;
    *(Channels*)(new_keys + at) = read[n][0], *(Channels*)(new_values + at) = read[n][1];
#endif
  }
};
#if PARTS > 1 && !RENEWED
if (writes && own_part == 0 && t < 2 * LANES)
  *(Channels*)((t < LANES ? keys : values) + start + (written + token) * SIZE + channel) = fresh[BUNDLE + 2 * token + t / LANES][t % LANES];
#endif

auto attend = [&](int from, int to, auto read) {
  ROLLED for (int first = from; first < to; first += AHEAD * SLOTS) {
    float key[AHEAD][EACH], value[AHEAD][EACH], weights[BUNDLE][AHEAD], kept[BUNDLE];
    bool seen[AHEAD];
    UNROLL for (int n = 0; n < AHEAD; n++) seen[n] = first + n * SLOTS + t / LANES < to;
    read(first, to, key, value, seen);
    UNROLL for (int h = 0; h < BUNDLE; h++) {
      float scores[AHEAD] = {}, higher = top[h];
      UNROLL for (int n = 0; n < AHEAD; n++) {
        UNROLL for (int i = 0; i < EACH; i++) scores[n] += query[h][i] * key[n][i];
        UNROLL for (int other = 1; other < LANES; other *= 2) scores[n] += SHUFFLE_XOR(scores[n], other);
        if (CAPPED) scores[n] = SOFTCAP * tanhf(scores[n] / SOFTCAP);
        if (seen[n]) higher = fmaxf(higher, scores[n]);
      }
      kept[h] = EXP(top[h] - higher), top[h] = higher, mass[h] *= kept[h];
      UNROLL for (int n = 0; n < AHEAD; n++) mass[h] += weights[h][n] = seen[n] ? EXP(scores[n] - higher) : 0.0f;
    }
    UNROLL for (int i = 0; i < EACH * BUNDLE; i++) {
      float& total = sum[i % BUNDLE][i / BUNDLE];
      total *= kept[i % BUNDLE];
      UNROLL for (int n = 0; n < AHEAD; n++) total += weights[i % BUNDLE][n] * value[n][i / BUNDLE];
    }
  }
};
#if PACKED
if (far) {
  into_packed_basis(query);
  ROLLED for (int first = from, end; first < to; first = end) attend(first, end = turn_offsets(first), unpack);
  out_of_packed_basis(sum);
}
#endif
if (!far) attend(from, to, read_precise);

// Bring each warp's positions to one scale and add them up, and then the warps'.
SHARED float warp_tops[BUNDLE][WARPS], warp_masses[BUNDLE][WARPS];
float* const warp_sums = (float*)dynamic_shared;  // [BUNDLE][WARPS][SIZE]
UNROLL for (int h = 0; h < BUNDLE; h++) {
  float highest = top[h], totals[EACH + 1];
  UNROLL for (int other = LANES; other < 32; other *= 2) highest = fmaxf(highest, SHUFFLE_XOR(highest, other));
  const float kept = EXP(top[h] - highest);
  UNROLL for (int i = 0; i <= EACH; i++) {
    totals[i] = kept * (i < EACH ? sum[h][i % EACH] : mass[h]);
    UNROLL for (int other = LANES; other < 32; other *= 2) totals[i] += SHUFFLE_XOR(totals[i], other);
  }
  UNROLL for (int i = 0; i < EACH; i += 8)
    if (lane < LANES) store8(warp_sums + (h * WARPS + t / 32) * SIZE + channel + i, totals + i);
  if (lane == 0) warp_tops[h][t / 32] = highest, warp_masses[h][t / 32] = totals[EACH];
}
BARRIER();
if (t >= BUNDLE * SIZE) return;
const int h = t / SIZE;
float highest = warp_tops[h][lane % WARPS], result = 0.0f;
UNROLL for (int other = 1; other < WARPS; other *= 2) highest = fmaxf(highest, SHUFFLE_XOR(highest, other));
#if SINKS
const float sink = (float)sinks[first_query % QUERIES + h];
if (own_part == 0) highest = fmaxf(highest, sink);
#endif
const float kept = EXP(warp_tops[h][lane % WARPS] - highest);
float total = kept * warp_masses[h][lane % WARPS];
UNROLL for (int other = 1; other < WARPS; other *= 2) total += SHUFFLE_XOR(total, other);
UNROLL for (int warp = 0; warp < WARPS; warp++) result += SHUFFLE(kept, warp) * warp_sums[(h * WARPS + warp) * SIZE + t % SIZE];
#if SINKS
if (own_part == 0) total += EXP(sink - highest);
#endif
const i64 slot = (i64)(first_query + h) * parts + own_part;
means[slot * SIZE + t % SIZE] = total == 0.0f ? 0.0f : DIVIDE(result, total);
if (t % SIZE == 0) log_masses[slot] = total == 0.0f ? -3e38f : highest + __logf(total);
