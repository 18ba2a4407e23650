// Leaves transform(x) in registers: v[item] holds chunk `first + item * THREADS + t`, where a
// chunk is 8 consecutive values of the output. The kernel defines `first` and `end` before this.
// With a norm, they bound one row. Threads past `end` repeat the first chunk, and still shuffle.
constexpr int CHUNKS = WIDTH / 8;
constexpr bool JOINED = GATED == 1;  // x holds the gate and then what it opens. With 2, `opened` does
float v[ITEMS][8];
unsigned column[ITEMS], at[ITEMS];
const i64 first_row = first / CHUNKS;
const int lead = (int)(first - first_row * CHUNKS), span = (int)(end - first);
UNROLL for (int item = 0; item < ITEMS; item++) {
  const unsigned ahead = lead + (item * THREADS + t < span ? item * THREADS + t : 0);
  column[item] = ahead % CHUNKS * 8;
  at[item] = JOINED ? ahead / CHUNKS * 2 * WIDTH + column[item] : 8 * ahead;
}
load8<ITEMS>(x + first_row * (JOINED ? 2 * WIDTH : WIDTH), at, v);

#if ACTIVATION || CLAMPED
float up[ITEMS][8];
#if GATED == 2
load8<ITEMS>(opened + first_row * WIDTH, at, up);
#else
if (GATED) load8<ITEMS>(x + first_row * 2 * WIDTH + WIDTH, at, up);
#endif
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
  load8<1>(gain, column + item, values);
  UNROLL for (int i = 0; i < 8; i++) v[item][i] = (v[item][i] - mean) * shrink * values[0][i];
#if SHIFTED
  load8<1>(shift, column + item, values);
  UNROLL for (int i = 0; i < 8; i++) v[item][i] += values[0][i];
#endif
}
#endif

#if BLOCK
SHARED float exchange[BLOCK > 256 && THREADS > 32 ? 8 * THREADS : 1];
if (TRANSPOSED) hadamard<BLOCK, THREADS, ITEMS>(v, exchange, t);
UNROLL for (int item = 0; item < ITEMS; item++) {
  float m[1][8];
  load8<1>(multiplier, column + item, m);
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
