// Stores the chunks `v` of prepare.h in `laid`, as token `token` of TOKENS, so that a lane of
// product.cu reads its operands 16 bytes at a time. Zeros fill the row up to PADDED values.
UNROLL for (int item = 0; item < ITEMS; item++) {
  const int chunk = first_chunk + item * THREADS + t;
  uint4* const block = laid + chunk / 16 * LAID_BLOCK;  // of 128 columns
  float values[8];
  UNROLL for (int i = 0; i < 8; i++) values[i] = chunk < CHUNKS ? v[item][TRELLIS ? i : i / 2 + i % 2 * 4] : 0.0f;
#if TRELLIS  // Its values are float16, so each 32 of x are brought into range by a power of two.
  float peak = 0x1p-100f;
  UNROLL for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(values[i]));
  UNROLL for (int mask = 1; mask < 4; mask *= 2) peak = fmaxf(peak, SHUFFLE_XOR(peak, mask));
  const unsigned binade = min(FLOAT_BITS(peak) & 0x7f800000u, 0x7e800000u);
  UNROLL for (int i = 0; i < 8; i++) values[i] *= BITS_FLOAT(0x7f000000u - binade);
  if (8 * chunk >= PADDED) continue;
  const int cell = chunk / 4 % 4 * TOKENS + token;
  if (TOKENS > 1) store8((float16_t*)(block + 4 * cell + chunk % 4), values);
  UNROLL for (int half = 0; half < 2 * (TOKENS == 1); half++) {  // there is room for each value twice
    float twice[8];
    UNROLL for (int i = 0; i < 8; i++) twice[i] = values[4 * half + i / 2];
    store8((float16_t*)(block + 16 * half + 4 * cell + chunk % 4), twice);
  }
  ((float*)(block + LAID_BLOCK - TOKENS))[cell] = BITS_FLOAT(binade);
#else
  if (8 * chunk < PADDED) store8((T*)(block + (chunk % 4 * TOKENS + token) * 4 + chunk / 4 % 4), values);
#endif
}
