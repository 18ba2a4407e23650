// y = transform(x) @ W.T + bias + residual on tensor cores, for up to 16 tokens at once.
//
// A thread group takes `share` tiles of rows. It cuts them into units, of which each warp takes an
// equal stretch, with DEPTH of them in flight. With TOKENS of 1, each row of y has thread groups of
// its own, which transform x for themselves. More tokens come from stage.cu.
constexpr int WARPS = THREADS / 32, TILE = TRELLIS ? 32 : 16, EIGHTS = (TOKENS + 7) / 8;
constexpr int STEPS_IN_TILE = TRELLIS ? WIDTH / 32 : (WIDTH + 127) / 128;
const int lane = t % 32, warp = t / 32, tiles = (outputs + TILE - 1) / TILE;
const int sharing = (tiles + share - 1) / share, first_tile = (int)group % sharing * share;
const i64 first_token = (int)group / sharing;
const int own_tiles = min(share, tiles - first_tile), units = own_tiles * STEPS_IN_TILE;
const int stretch = (units + WARPS - 1) / WARPS, start = warp * stretch, stop = min(start + stretch, units);
#if EXPERTS
AWAIT();
const i64 expert = experts[first_token];
#else
const i64 expert = 0;
#endif

#if TOKENS == 1
uint4* const laid = dynamic_shared;
float* const sums = (float*)(dynamic_shared + LAID);
#else
const uint4* const laid = (const uint4*)staged;
float* const sums = (float*)dynamic_shared;
#endif
float totals[EIGHTS][TILE / 4] = {};

#if TRELLIS
#include "product_trellis.cu"
#else
#include "product_affine.cu"
#endif
#define AT_UNIT(unit) first_tile + (unsigned)(unit) / STEPS_IN_TILE, (unsigned)(unit) % STEPS_IN_TILE

// Memory is kept busy while x is awaited and prepared.
#if TOKENS == 1
#include "prefetch_vectors.cu"
#endif
for (int unit = start; unit < min(start + ANNOUNCED, stop); unit++) announce(AT_UNIT(unit));
#if TRELLIS
prefetch_all(cells + first_tile / 2 * (WIDTH / GROUP_SIZE), (own_tiles + 1) / 2 * (WIDTH / GROUP_SIZE));
prefetch_all(output_scales + expert * outputs + first_tile * TILE, min(own_tiles * TILE, outputs - first_tile * TILE));
#endif
AWAIT();

#if TOKENS == 1
{
  constexpr int token = 0;
  const i64 first = first_token / REUSED * (WIDTH / 8), end = first + WIDTH / 8;
#include "prepare.h"
#include "lay_out.cu"
}
#endif

Unit flight[DEPTH];
UNROLL for (int i = 0; i < DEPTH; i++)
  if (start + i < stop) fetch(flight[i], AT_UNIT(start + i));
BARRIER();
for (int first_unit = start; first_unit < stop; first_unit += DEPTH) {
  UNROLL for (int i = 0; i < DEPTH; i++) {
    const unsigned unit = first_unit + i, step = unit % STEPS_IN_TILE;
    if (unit >= stop) break;
    multiply(flight[i], step);
    if (ROLLING && unit + ANNOUNCED < stop) announce(AT_UNIT(unit + ANNOUNCED));
    if (unit + DEPTH < stop) fetch(flight[i], AT_UNIT(unit + DEPTH));
    if (step + 1 < STEPS_IN_TILE && unit + 1 < stop) continue;
    // Stretches do not overlap, so each warp's part of each tile has a slot of its own.
    float* slot = sums + (unit / STEPS_IN_TILE + warp) * (TOKENS * TILE);
    UNROLL for (int n = 0; n < EIGHTS; n++) {
      UNROLL for (int j = 0; j < TILE / 4; j++) {
        const int token = 8 * n + lane % 4 * 2 + j % 2;
        if (token < TOKENS) slot[token * TILE + ROW_OF(j / 2)] = totals[n][j];
        totals[n][j] = 0.0f;
      }
    }
  }
}
BARRIER();

for (int i = t; i < own_tiles * TOKENS * TILE; i += THREADS) {
  const int tile = i / (TOKENS * TILE), within = i % (TOKENS * TILE);
  const int last = ((tile + 1) * STEPS_IN_TILE - 1) / stretch;
  float total = 0.0f;
  for (int other = tile * STEPS_IN_TILE / stretch; other <= last; other++)
    total += sums[(tile + other) * (TOKENS * TILE) + within];
#if MIXED
  UNROLL for (int gap = 1; gap < 32; gap *= 2) total = (t & gap ? -total : total) + SHUFFLE_XOR(total, gap);
  total *= MIXING_SCALE;
#endif
  int row = (first_tile + tile) * TILE + i % TILE;
  const i64 token = first_token + within / TILE;
  if (row >= outputs || token >= tokens) continue;
#if REORDERED
  row = order[row];
#endif
#if TRELLIS
  total *= HASH_SCALE * (float)output_scales[expert * outputs + row];
#endif
#if BIASED
  total += (float)bias[expert * outputs + row];
#endif
#if RESIDUAL
  total += (float)residual[token * outputs + row];
#endif
  y[token * outputs + row] = (T)total;
}
