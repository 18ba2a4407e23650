// Stores the row `v` of prepare.h in `laid`, as token `token` of TOKENS, so that a lane of
// product.cu reads its operands 16 bytes at a time.
UNROLL for (int item = 0; item < ITEMS; item++) {
  const int chunk = item * THREADS + t;
#if TRELLIS  // Its values are float16, so each 32 of x are brought into range by a power of two.
  float peak = 0x1p-100f;
  UNROLL for (int i = 0; i < 8; i++) peak = larger(peak, fabsf(v[item][i]));
  UNROLL for (int mask = 1; mask < 4; mask *= 2) peak = larger(peak, SHUFFLE_XOR(peak, mask));
  const unsigned binade = min(FLOAT_BITS(peak) & 0x7f800000u, 0x7e800000u);
  UNROLL for (int i = 0; i < 8; i++) v[item][i] *= BITS_FLOAT(0x7f000000u - binade);
  if (chunk >= CHUNKS) continue;
  const int cell = chunk / 4 * TOKENS + token;
  store8((float16_t*)(laid + 4 * cell + chunk % 4), v[item]);
  ((float*)(laid + CHUNKS * TOKENS))[cell] = BITS_FLOAT(binade);
#else  // Codes i and i + 16 of a run make a pair. Four runs make a step, which zeros fill up.
  if (chunk >= (CHUNKS + 15) / 16 * 16) continue;
  UNROLL for (int i = 0; i < 8; i++) {
    const int pair = chunk % 2 * 8 + i;
    T* four_pairs = (T*)(laid + ((chunk / 16 * 4 + pair / 4) * TOKENS + token) * 4 + chunk / 4 % 4);
    four_pairs[pair % 4 * 2 + chunk / 2 % 2] = (T)(chunk < CHUNKS ? v[item][i] : 0.0f);
  }
#endif
}
