// A warp puts a `head` of a `row` of `qkv` through its norm and RoPE, into `out` if it is to be
// `stored`. Its `part` is 0 for a query, 1 for a key and 2 for a value. See `Heads` for the layouts.
constexpr int BEFORE_KEYS = QUERIES * (1 + GATED_HEADS);
const int later = BEFORE_KEYS + (part == 2 && PARTS == 3 ? KEYS : 0) + head;
const i64 slot = row * (BEFORE_KEYS + (PARTS - 1) * KEYS) + (INTERLEAVED ? 3 * head + part : part ? later : head * (1 + GATED_HEADS));
#if NORMED
float whole[(SIZE + 31) / 32];
UNROLL for (int i = 0; i < SIZE; i += 32) whole[i / 32] = (float)qkv[slot * SIZE + (i + lane < SIZE ? i + lane : 0)];
#define GAIN(i) ((part == 0) * (float)query_gain[i] + (part == 1) * (float)key_gain[i] + (part == 2))
#else
#define GAIN(i) 1.0f
#endif
#define READ(i) ((float)qkv[slot * SIZE + (i)] * GAIN(i))

// All loads come before any sum, branch or store, so that they are in flight together.
float read[(SIZE + 63) / 64][3], rest[(SIZE - 2 * PAIRS) / 32 + 1];
UNROLL for (int n = 0; 2 * PAIRS + 32 * n < SIZE; n++) {
  const int i = 2 * PAIRS + 32 * n + lane;
  rest[n] = READ(i < SIZE ? i : 0);
}
#if PAIRS
UNROLL for (int n = 0; 32 * n < PAIRS; n++) {
  const int i = 32 * n + lane < PAIRS ? 32 * n + lane : 0;
  read[n][0] = READ(i), read[n][1] = READ(i + PAIRS), read[n][2] = frequencies[i];
}
#endif
float shrink = 1.0f;
#if NORMED
float squares = 0.0f;
UNROLL for (int i = 0; i < SIZE; i += 32) squares += i + lane < SIZE ? whole[i / 32] * whole[i / 32] : 0.0f;
squares = warp_sum(squares);
if (part < 2 || VALUES_NORMED) shrink = RSQRT(squares / SIZE + EPS);
#endif
#if PAIRS
UNROLL for (int n = 0; 32 * n < PAIRS; n++) {
  const float angle = position * read[n][2], a = read[n][0] * shrink, b = read[n][1] * shrink;
  const float cosine = COS(angle) * MAGNITUDE, sine = SIN(angle) * MAGNITUDE;
  if (32 * n + lane >= PAIRS || !stored) continue;
  out[32 * n + lane] = (T)(part < 2 ? a * cosine - b * sine : a);
  out[32 * n + lane + PAIRS] = (T)(part < 2 ? a * sine + b * cosine : b);
}
#endif
UNROLL for (int n = 0; 2 * PAIRS + 32 * n < SIZE; n++)
  if (2 * PAIRS + 32 * n + lane < SIZE && stored) out[2 * PAIRS + 32 * n + lane] = (T)(rest[n] * shrink);
