// One warp for each head of each token: the head's norm, then RoPE, into (batch, head, token, size).
constexpr int HEADS = QUERIES + 2 * KEYS;
const int length = qkv_shape[1], lane = t % 32;
const i64 warps = (i64)qkv_shape[0] * length * HEADS, warp = group * (THREADS / 32) + t / 32;
const i64 slot = warp < warps ? warp : warps - 1;  // a spare warp still shuffles, but stores nothing
const int index = slot % HEADS, at = slot / HEADS % length;
const i64 batch = slot / HEADS / length;
const int part = INTERLEAVED ? index % 3 : index < QUERIES ? 0 : index < QUERIES + KEYS ? 1 : 2;
const int head = INTERLEAVED ? index / 3 : part == 0 ? index : (index - QUERIES) % KEYS;

float shrink = 1.0f;
#if NORMED
float squares = 0.0f;
for (int i = lane; i < SIZE; i += 32) {
  const float value = (float)qkv[slot * SIZE + i];
  squares += value * value;
}
squares = warp_sum(squares);
if (part < 2) shrink = RSQRT(squares / SIZE + EPS);
#define GAIN(i) (part == 0 ? (float)query_gain[i] : part == 1 ? (float)key_gain[i] : 1.0f)
#else
#define GAIN(i) 1.0f
#endif
#define READ(i) ((float)qkv[slot * SIZE + (i)] * shrink * GAIN(i))

auto out = (part == 0 ? q : part == 1 ? k : v);
out += ((batch * (part == 0 ? QUERIES : KEYS) + head) * length + at) * SIZE;
if (warp >= warps) return;
const int turned = part < 2 ? PAIRS : 0;
#if PAIRS
const float position = offsets[OFFSET_PER_ROW ? batch : 0] + at;
for (int i = lane; i < turned; i += 32) {
  const float angle = position * frequencies[i], a = READ(i), b = READ(i + PAIRS);
  const float cosine = COS(angle) * MAGNITUDE, sine = SIN(angle) * MAGNITUDE;
  out[i] = (T)(a * cosine - b * sine);
  out[i + PAIRS] = (T)(a * sine + b * cosine);
}
#endif
for (int i = 2 * turned + lane; i < SIZE; i += 32) out[i] = (T)READ(i);
