// y = transform(x) @ W.T + bias + residual for one row of x, with W in trellis codes.
// Each thread keeps its columns of x in registers. A thread group takes 32 rows of W at a time,
// which is half a band and one Hadamard block, so that it can also mix their products.
constexpr int WARPS = THREADS / 32, CELLS = WIDTH / GROUP_SIZE;
const int tiles = 2 * bands_shape[0], outputs = output_scales_shape[1], lane = t % 32;
const int turns = (tiles + MOST_GROUPS - 1) / MOST_GROUPS, sharing = (tiles + turns - 1) / turns;
const i64 token = group / sharing;
#if EXPERTS
const i64 expert = experts[token];
#else
const i64 expert = 0;
#endif
const auto codes = weight + expert * weight_shape[1] * WIDTH;

// Start a tile's words on their way from memory.
#define PREFETCH_TILE(tile)                                                          \
  for (unsigned words = bands[(tile) / 2 * 3 + 1], at = t * 32;                      \
       at < (words + 1) / 2 * WIDTH; at += THREADS * 32)                             \
  PREFETCH(codes + (i64)(bands[(tile) / 2 * 3] + (tile) % 2 * (words / 2)) * WIDTH + at)
PREFETCH_TILE(group % sharing);

const i64 first = token * (WIDTH / 8), end = first + WIDTH / 8;

#include "prepare.h"

SHARED float parts[2][WARPS][32];
for (int tile = group % sharing, turn = 0; tile < tiles; tile += sharing, turn ^= 1) {
  if (tile + sharing < tiles) PREFETCH_TILE(tile + sharing);
  const unsigned words = bands[tile / 2 * 3 + 1], mask = bands[tile / 2 * 3 + 2];
  const auto ring = codes + (i64)bands[tile / 2 * 3] * WIDTH;
  float scale[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; item++) {
    const i64 cell = (expert * (tiles / 2) + tile / 2) * CELLS + column[item] / GROUP_SIZE;
    scale[item] = item * THREADS + t < CHUNKS ? (float)cell_scales[cell] : 0.0f;
  }
  for (int quad = 0; quad < 8; quad++) {
    float sums[4] = {};
    // One funnel shift serves SPAN rows, whose windows lie within 32 bits.
    UNROLL for (int top = 0; top < 4; top += SPAN) {
      const unsigned bit = (tile % 2 * 32 + 4 * quad + top) * words / 2;
      const unsigned next = bit / 32 + 1 == words ? 0 : bit / 32 + 1;
      UNROLL for (int item = 0; item < ITEMS; item++) {
        unsigned low[8], high[8];
        load_words(ring + bit / 32 * WIDTH + column[item], low);
        load_words(ring + next * WIDTH + column[item], high);
        float dots[SPAN] = {};
        UNROLL for (int i = 0; i < 8; i++) {
          const unsigned bits = FUNNEL(low[i], high[i], bit % 32);
          UNROLL for (int r = 0; r < SPAN; r++)
            dots[r] += window_value(bits >> r * words / 2 & mask) * v[item][i];
        }
        UNROLL for (int r = 0; r < SPAN; r++) sums[top + r] += dots[r] * scale[item];
      }
    }
    // Halve the values that a lane holds while doubling the lanes that each has summed.
    const float a = (lane & 16 ? sums[2] : sums[0]) + SHUFFLE_XOR(lane & 16 ? sums[0] : sums[2], 16);
    const float b = (lane & 16 ? sums[3] : sums[1]) + SHUFFLE_XOR(lane & 16 ? sums[1] : sums[3], 16);
    float sum = (lane & 8 ? b : a) + SHUFFLE_XOR(lane & 8 ? a : b, 8);
    UNROLL for (int other = 4; other > 0; other /= 2) sum += SHUFFLE_XOR(sum, other);
    if (lane % 8 == 0) parts[turn][t / 32][4 * quad + lane / 8] = sum;
  }
  BARRIER();
  if (t >= 32) continue;
  float total = 0.0f;
  UNROLL for (int warp = 0; warp < WARPS; warp++) total += parts[turn][warp][t];
#if MIXED
  UNROLL for (int gap = 1; gap < 32; gap *= 2)
    total = (t & gap ? -total : total) + SHUFFLE_XOR(total, gap);
  total *= MIXING_SCALE;
#endif
  if (32 * tile + t >= outputs) continue;
#if REORDERED
  const int row = order[32 * tile + t];
#else
  const int row = 32 * tile + t;
#endif
  total *= HASH_SCALE * (float)output_scales[expert * outputs + row];
#if BIASED
  total += (float)bias[expert * outputs + row];
#endif
#if RESIDUAL
  total += (float)residual[token * outputs + row];
#endif
  y[token * outputs + row] = (T)total;
}
