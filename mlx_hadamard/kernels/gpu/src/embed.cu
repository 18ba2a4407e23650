// y = the rows of some tokens, as `embed` gives them. A thread group takes a token.
const unsigned token = min((unsigned)tokens[group], (unsigned)vocabulary - 1);
float* const x = (float*)dynamic_shared;

auto affine = [&](const unsigned* codes, auto steps, auto lows, i64 row, int column, int bits, int size) -> float {
  const unsigned* const own = codes + row * (WIDTH * bits / 32);
  const unsigned bit = column * bits, code = FUNNEL(own[bit / 32], own[(bit + bits - 1) / 32], bit % 32) & ((1 << bits) - 1);
  return code * (float)steps[row * (WIDTH / size) + column / size] + (float)lows[row * (WIDTH / size) + column / size];
};

SHARED int slot;
#if HOT_BITS
if (t == 0) slot = -1;
BARRIER();
ROLLED for (int i = t; i < hot_rows_shape[0]; i += THREADS)
  if (hot_rows[i] == token) slot = i;
BARRIER();
#endif
#if TRELLIS
const unsigned row = token;
#include "trellis_row.h"
#endif
UNROLL for (int round = 0; round < (WIDTH + THREADS - 1) / THREADS; round++) {
  const int column = min(round * THREADS + t, WIDTH - 1);
#if TRELLIS
  float value = TRELLIS_VALUE(column);
#elif BITS
  float value = affine(weight, scales, biases, token, column, BITS, GROUP_SIZE);
#else
  float value = (float)weight[(i64)token * WIDTH + column];
#endif
#if HOT_BITS
  if (slot >= 0) value += affine(hot_weight, hot_scales, hot_biases, slot, column, HOT_BITS, HOT_GROUP_SIZE);
#endif
  x[column] = value;
}
BARRIER();

constexpr i64 first = 0, end = WIDTH / 8;
#include "prepare.h"

UNROLL for (int item = 0; item < ITEMS; item++) {
#if CENTRED
  UNROLL for (int i = 0; i < 8; i++) v[item][i] += (float)mean[column[item] + i];
#endif
  if (item * THREADS + t < CHUNKS) store8(y + group * WIDTH + column[item], v[item]);
}
