// The arithmetic of transform(x), on chunks `v` and what they open, `up`. `VECTOR` reads an item's
// chunk of a vector.
#if ACTIVATION || CLAMPED
UNROLL for (int i = 0; i < 8 * ITEMS; i++) {
  PRIVATE float& own = v[i / 8][i % 8];
#if CLAMPED
  own = clamped(own, up[i / 8][i % 8], SLOPE, LIMIT);
#else
  own = activate<ACTIVATION>(own) * (GATED ? up[i / 8][i % 8] : 1.0f);
#endif
}
#endif

#if NORM
SHARED float partial[2][32];
float mean = 0.0f, squares = 0.0f;
#if NORM == LAYER_NORM
UNROLL for (int item = 0; item < ITEMS; item++) {
  if (item * THREADS + t >= CHUNKS) continue;
  UNROLL for (int i = 0; i < 8; i++) mean += v[item][i];
}
mean = group_sum<THREADS / 32>(mean, partial[0], t) / WIDTH;
#endif
UNROLL for (int item = 0; item < ITEMS; item++) {
  if (item * THREADS + t >= CHUNKS) continue;
  UNROLL for (int i = 0; i < 8; i++) squares += (v[item][i] - mean) * (v[item][i] - mean);
}
const float shrink = RSQRT(group_sum<THREADS / 32>(squares, partial[1], t) / WIDTH + EPS);
UNROLL for (int item = 0; item < ITEMS; item++) {
  float values[1][8];
  VECTOR(gain, item, values);
  UNROLL for (int i = 0; i < 8; i++) v[item][i] = (v[item][i] - mean) * shrink * values[0][i];
#if SHIFTED
  VECTOR(shift, item, values);
  UNROLL for (int i = 0; i < 8; i++) v[item][i] += values[0][i];
#endif
}
#endif

#if BLOCK
SHARED float exchange[BLOCK > 256 && THREADS > 32 ? 8 * THREADS : 1];
if (TRANSPOSED) hadamard<BLOCK, THREADS, ITEMS>(v, exchange, t);
UNROLL for (int item = 0; item < ITEMS; item++) {
  float m[1][8];
  VECTOR(multiplier, item, m);
  UNROLL for (int i = 0; i < 8; i++) v[item][i] *= m[0][i] * BLOCK_SCALE;
}
if (!TRANSPOSED) hadamard<BLOCK, THREADS, ITEMS>(v, exchange, t);
#endif

#if ROUNDED  // the threads that hold a group are neighbours in a warp
UNROLL for (int item = 0; item < ITEMS; item++) {
  float peak = 1e-30f;
  UNROLL for (int i = 0; i < 8; i++) peak = larger(peak, larger(v[item][i], -v[item][i]));
  UNROLL for (int mask = 1; mask < ROUNDED / 8; mask *= 2)
    peak = larger(peak, SHUFFLE_XOR(peak, mask));
  const float step = peak / ROUNDING_STEPS;
  UNROLL for (int i = 0; i < 8; i++)
    v[item][i] = -larger(-larger(ROUND(v[item][i] / step), -LARGEST), -LARGEST) * step;
}
#endif
