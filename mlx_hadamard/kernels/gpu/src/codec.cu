// What reads packed weights for the tensor cores. A thread group has `own_tiles` tiles of TILE rows,
// each of the matrix `expert_of(tile)` and the `place_of(tile)`-th in it. A unit is COLUMNS of a tile.
//
// `aim_at` and `fetch` copy a tile's units to shared memory. `enter` and `multiply` add their products
// with TOKENS of x to `totals`, and `put_totals` moves those to (TOKENS, `stride`) sums.
constexpr int EIGHTS = (TOKENS + 7) / 8;
float totals[EIGHTS][TILE / 4] = {};

#if TRELLIS
#include "product_trellis.cu"
#else
#include "product_affine.cu"
#endif

auto put_totals = [&](float* sums, int stride, bool adding) {
  UNROLL for (int n = 0; n < EIGHTS; n++) {
    UNROLL for (int j = 0; j < TILE / 4; j++) {
      const int token = 8 * n + lane % 4 * 2 + j % 2, at = token * stride + ROW_OF(j / 2);
      if (token < TOKENS) sums[at] = totals[n][j] + (adding ? sums[at] : 0.0f);
      totals[n][j] = 0.0f;
    }
  }
};

// The output whose sum is the `i`-th of a tile. Where that is not `stored`, it is any that exists.
struct Output {
  int row;
  bool stored;
};
auto output_of = [&](int tile, int i) -> Output {
  const int row = first_row_of(tile) + i;
  const bool stored = row >= place_of(tile) * TILE && row < outputs;
#if REORDERED
  return {(int)order[min(row, outputs - 1)], stored};
#else
  return {min(row, outputs - 1), stored};
#endif
};

// Its value. With trellis codes, a warp must hold the sums of one tile and token.
auto finished = [&](int tile, int row, float total) -> float {
  float factor = FACTOR, added = 0.0f;
#if TRELLIS
  factor *= (float)output_scales[expert_of(tile) * outputs + row];
#endif
#if BIASED
  added = (float)bias[expert_of(tile) * outputs + row];
#endif
#if MIXED
  UNROLL for (int gap = 1; gap < 32; gap *= 2) total = (t & gap ? -total : total) + SHUFFLE_XOR(total, gap);
#endif
  return total * factor + added;
};
