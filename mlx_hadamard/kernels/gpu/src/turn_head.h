// A warp puts head `slot` of `qkv` through its norm and RoPE, into `out` if it is to be `stored`.
// Its `part` is 0 for a query, 1 for a key and 2 for a value.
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

const int turned = part < 2 ? PAIRS : 0;
#if PAIRS
for (int i = lane; i < turned && stored; i += 32) {
  const float angle = position * frequencies[i], a = READ(i), b = READ(i + PAIRS);
  const float cosine = COS(angle) * MAGNITUDE, sine = SIN(angle) * MAGNITUDE;
  out[i] = (T)(a * cosine - b * sine);
  out[i + PAIRS] = (T)(a * sine + b * cosine);
}
#endif
for (int i = 2 * turned + lane; i < SIZE && stored; i += 32) out[i] = (T)READ(i);
