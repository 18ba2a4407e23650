// One warp for each head of each token: the head's norm, then RoPE, into (batch, head, token, size).
constexpr int HEADS = QUERIES + 2 * KEYS;
const int length = qkv_shape[1], lane = t % 32;
const i64 warps = (i64)qkv_shape[0] * length * HEADS, warp = group * (THREADS / 32) + t / 32;
const bool stored = warp < warps;  // a spare warp still shuffles
const int index = warp % HEADS;
const i64 row = stored ? warp / HEADS : 0, batch = row / length, at = row % length;
const int part = index < QUERIES ? 0 : index < QUERIES + KEYS ? 1 : 2;
const int head = part == 0 ? index : (index - QUERIES) % KEYS;

auto out = (part == 0 ? q : part == 1 ? k : v);
out += ((batch * (part == 0 ? QUERIES : KEYS) + head) * length + at) * SIZE;
#if PAIRS
const float position = offsets[OFFSET_PER_ROW ? batch : 0] + at;
#endif

#include "turn_head.h"
