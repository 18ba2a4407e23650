// Stores transform(x) in `laid`, as token `token` of TOKENS, so that a lane of product.cu reads its
// operands 16 bytes at a time. It takes SUMMED rows from `first_row`, and fills each with zeros up to
// PADDED values. Of those it does ITEMS * THREADS chunks of 8, from `first_chunk`.
//
// Every load goes out before any is used. `await_x` runs before those of x, and `meanwhile` after.
constexpr int CHUNKS = WIDTH / 8, ROW = PADDED / 8;
constexpr int STORED = GATED == 1 ? 2 * WIDTH : WIDTH;  // a gate, and what it opens. With 2, that is `opened`
unsigned column[ITEMS], at[ITEMS];
UNROLL for (int item = 0; item < ITEMS; item++) {
  const int chunk = first_chunk + item * THREADS + t;
  column[item] = 8 * min(SUMMED > 1 ? chunk % ROW : chunk, CHUNKS - 1);
  at[item] = min(chunk / ROW, SUMMED - 1) * STORED + column[item];
}
#if NORM
const auto held_gain = hold8<ITEMS>(gain, column);
#endif
#if SHIFTED
const auto held_shift = hold8<ITEMS>(shift, column);
#endif
#if BLOCK
const auto held_multiplier = hold8<ITEMS>(multiplier, column);
#endif
await_x();
const auto held_x = hold8<ITEMS>(x + first_row * STORED, at);
#if GATED == 2
const auto held_up = hold8<ITEMS>(opened + first_row * STORED, at);
#else
const auto held_up = GATED ? hold8<ITEMS>(x + first_row * STORED + WIDTH, at) : held_x;
#endif
meanwhile();
float v[ITEMS][8], up[ITEMS][8];
UNROLL for (int item = 0; item < ITEMS; item++) held_x.widen(item, v[item]), held_up.widen(item, up[item]);
#define VECTOR(name, item, values) held_##name.widen(item, values[0])
#include "prepare_values.h"

UNROLL for (int item = 0; item < ITEMS; item++) {
  const int chunk = first_chunk + item * THREADS + t;
  uint4* const block = laid + chunk / 16 * LAID_BLOCK;  // of 128 columns
  float values[8];
  UNROLL for (int i = 0; i < 8; i++)
    values[i] = ROW == CHUNKS || chunk % ROW < CHUNKS ? v[item][TRELLIS ? i : i / 2 + i % 2 * 4] : 0.0f;
#if TRELLIS  // Its values are float16, so each 32 of x are brought into range by a power of two.
  float peak = 0x1p-100f;
  UNROLL for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(values[i]));
  UNROLL for (int mask = 1; mask < 4; mask *= 2) peak = fmaxf(peak, SHUFFLE_XOR(peak, mask));
  const unsigned binade = min(FLOAT_BITS(peak) & 0x7f800000u, 0x7e800000u);
  UNROLL for (int i = 0; i < 8; i++) values[i] *= BITS_FLOAT(0x7f000000u - binade);
  if (chunk >= SUMMED * ROW) continue;
  const int cell = chunk / 4 % 4 * TOKENS + token;
  if (TOKENS > 1) store8((float16_t*)(block + 4 * cell + chunk % 4), values);
  UNROLL for (int half = 0; half < 2 * (TOKENS == 1); half++) {  // there is room for each value twice
    float twice[8];
    UNROLL for (int i = 0; i < 8; i++) twice[i] = values[4 * half + i / 2];
    store8((float16_t*)(block + 16 * half + 4 * cell + chunk % 4), twice);
  }
  ((float*)(block + LAID_BLOCK - TOKENS))[cell] = BITS_FLOAT(binade);
#else
  if (chunk < SUMMED * ROW) store8((T*)(block + (chunk % 4 * TOKENS + token) * 4 + chunk / 4 % 4), values);
#endif
}
