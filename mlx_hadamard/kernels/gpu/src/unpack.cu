// y = the dense form of affine-packed weights. A thread turns BITS bytes into 8 values.
const i64 chunks = (i64)weight_shape[0] * weight_shape[1] * 4 / BITS;
UNROLL for (int item = 0; item < ITEMS; item++) {
  const i64 chunk = min((group * ITEMS + item) * THREADS + t, chunks - 1);
  const i64 bit = chunk * 8 * BITS;
  const unsigned* words = weight + bit / 32;
  // Eight codes start at a byte, and never reach into a third word.
  unsigned long long codes = words[0];
  if (bit % 32 + 8 * BITS > 32) codes |= (unsigned long long)words[1] << 32;
  codes >>= bit % 32;
  const float scale = (float)scales[chunk / (GROUP_SIZE / 8)];
  const float bias = (float)biases[chunk / (GROUP_SIZE / 8)];
  float v[8];
  UNROLL for (int i = 0; i < 8; i++) {
    const unsigned code = (unsigned)(codes >> i * BITS) & ((1u << BITS) - 1);
    v[i] = (BITS_FLOAT(0x4b000000u | code) - 0x1p23f) * scale + bias;
  }
  store8(y + 8 * chunk, v);
}
