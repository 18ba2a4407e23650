// Leaves transform(x) in registers: v[item] holds chunk `first + item * THREADS + t`, where a
// chunk is 8 consecutive values of the output. The kernel defines `first` and `end` before this.
// With a norm, they bound one row. Threads past `end` hold zeros, and still shuffle.
constexpr int CHUNKS = WIDTH / 8;
float v[ITEMS][8];
int column[ITEMS];
const i64 first_row = first / CHUNKS;
UNROLL for (int item = 0; item < ITEMS; item++) {
  const int ahead = (int)(first - first_row * CHUNKS) + item * THREADS + t;
  column[item] = ahead % CHUNKS * 8;
  UNROLL for (int i = 0; i < 8; i++) v[item][i] = 0.0f;
  if (first + item * THREADS + t >= end) continue;
  const i64 at = (first_row + ahead / CHUNKS) * (GATED ? 2 * WIDTH : WIDTH) + column[item];
  load8(x + at, v[item]);
#if ACTIVATION
  float up[8];
  if (GATED) load8(x + at + WIDTH, up);
  UNROLL for (int i = 0; i < 8; i++)
    v[item][i] = activate<ACTIVATION>(v[item][i]) * (GATED ? up[i] : 1.0f);
#endif
}

#if NORM
SHARED float partial[2][32];
float mean = 0.0f, squares = 0.0f;
#if NORM == LAYER_NORM
UNROLL for (int item = 0; item < ITEMS; item++) {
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
  float values[8];
  load8(gain + column[item], values);
  UNROLL for (int i = 0; i < 8; i++) v[item][i] = (v[item][i] - mean) * shrink * values[i];
#if SHIFTED
  load8(shift + column[item], values);
  UNROLL for (int i = 0; i < 8; i++) v[item][i] += values[i];
#endif
}
#endif

#if BLOCK
SHARED float exchange[BLOCK > 256 ? 8 * THREADS : 1];
UNROLL for (int item = 0; item < ITEMS; item++) {
  float m[8];
  load8(multiplier + column[item], m);
  if (TRANSPOSED) hadamard<BLOCK, THREADS>(v[item], exchange, t);
  UNROLL for (int i = 0; i < 8; i++) v[item][i] *= m[i] * BLOCK_SCALE;
  if (!TRANSPOSED) hadamard<BLOCK, THREADS>(v[item], exchange, t);
}
#endif
