// y = transform(x) @ W.T + bias + residual on tensor cores, for up to 16 tokens at once.
//
// A thread group takes `share` tiles of rows. It cuts them into units of COLUMNS, of which each
// warp takes an equal stretch. A warp copies its units through a ring of DEPTH slots in shared
// memory: loads into registers would all be waited for together, and could not start before x.
//
// A codec's file gives `aim_at` and `fetch` to copy a tile's units, and `enter` and `multiply`.
//
// With TOKENS of 1, each row of y has thread groups of its own. They transform x for themselves,
// unless it is STAGED by stage.cu. A staged x is copied in PHASES, each of STEPS units' columns.
constexpr int WARPS = THREADS / 32, TILE = TRELLIS ? 32 : 16, EIGHTS = (TOKENS + 7) / 8;
constexpr int LAST_STEP = (WIDTH - 1) / COLUMNS, LAID = LAID_BYTES / 16;
const int warp = SHUFFLE(t / 32, 0);  // so that the compiler knows a warp's branches to be alike
const int lane = t % 32, tiles = (outputs + TILE - 1) / TILE;
const int sharing = (tiles + share - 1) / share, first_tile = (int)group % sharing * share;
const i64 first_token = (int)group / sharing;
const int own_tiles = min(share, tiles - first_tile), units = own_tiles * STEPS;
const int stretch = (units + WARPS - 1) / WARPS, start = warp * stretch, stop = min(start + stretch, units);
#if EXPERTS
AWAIT();
const i64 expert = experts[first_token];
#else
const i64 expert = 0;
#endif

uint4* const laid = dynamic_shared;
char* const ring = (char*)(laid + LAID) + warp * (DEPTH * SLOT_BYTES);
float* const sums = (float*)((char*)(laid + LAID) + WARPS * DEPTH * SLOT_BYTES);
float totals[EIGHTS][TILE / 4] = {};

#if TRELLIS
#include "product_trellis.cu"
#else
#include "product_affine.cu"
#endif
#if STAGED
constexpr int EARLY = DEPTH;
#else  // Filling the ring holds up the loads of x, and only after attention is there time to spare.
constexpr int EARLY = NORM || EXPERTS ? 1 : DEPTH;
#include "prefetch_vectors.cu"
#endif

ROLLED for (int phase = 0; phase < PHASES; phase++) {
  // A step past the last meets zeros of x, so it may read any weights.
  auto within_row = [&](int step) -> int { return PHASES * STEPS > LAST_STEP + 1 ? min(phase * STEPS + step, LAST_STEP) : phase * STEPS + step; };
  int unfetched = stop - start, next_tile = start / STEPS, next_step = start % STEPS;
  aim_at(next_tile);
  auto refill = [&](int slot) {
    if (unfetched-- > 0) fetch(ring + slot * SLOT_BYTES, within_row(next_step));
    end_copies();
    if (++next_step == STEPS) next_step = 0, aim_at(++next_tile);
  };
  ROLLED for (int slot = 0; slot < EARLY; slot++) refill(slot);
  if (phase) BARRIER();
  else AWAIT();
#if STAGED
  const uint4* source = (const uint4*)staged + (first_token / REUSED * PHASES + phase) * LAID;
  for (int i = t; i < LAID; i += THREADS) start_copy<16>(laid + i, source + i);
  end_copies();
  await_copies<0>();
#else
  constexpr int token = 0, first_chunk = 0;
  const i64 first = first_token / REUSED * (WIDTH / 8), end = first + WIDTH / 8;
#include "prepare.h"
#include "lay_out.cu"
#endif
  ROLLED for (int slot = EARLY; slot < DEPTH; slot++) refill(slot);
  BARRIER();

  ROLLED for (int tile = start / STEPS, slot = 0; max(tile * STEPS, start) < stop; tile++) {
    enter(tile);
    const int end_step = min(stop - tile * STEPS, STEPS);
    ROLLED for (int step = max(start - tile * STEPS, 0); step < end_step; step++) {
      await_copies<DEPTH - 1>();
      __syncwarp();
      multiply(ring + slot * SLOT_BYTES, within_row(step), laid + step * (LAID / STEPS));
      __syncwarp();
      refill(slot);
      slot = slot + 1 < DEPTH ? slot + 1 : 0;
    }
    // Stretches do not overlap, so each warp's part of each tile has a place of its own.
    float* place = sums + (tile + warp) * (TOKENS * TILE);
    UNROLL for (int n = 0; n < EIGHTS; n++) {
      UNROLL for (int j = 0; j < TILE / 4; j++) {
        const int token = 8 * n + lane % 4 * 2 + j % 2, at = token * TILE + ROW_OF(j / 2);
        if (token < TOKENS) place[at] = totals[n][j] + (phase ? place[at] : 0.0f);
        totals[n][j] = 0.0f;
      }
    }
  }
}
BARRIER();

ROLLED for (int i = t; i < own_tiles * TOKENS * TILE; i += THREADS) {
  const int tile = i / (TOKENS * TILE), within = i % (TOKENS * TILE);
  int row = first_row_of(tile) + i % TILE;
  const i64 token = min(first_token + within / TILE, (i64)tokens - 1);
  const bool stored = row >= (first_tile + tile) * TILE && row < outputs && first_token + within / TILE < tokens;
  row = min(row, outputs - 1);
  float factor = FACTOR, added = 0.0f, total = 0.0f;
#if REORDERED
  row = order[row];
#endif
#if TRELLIS
  factor *= (float)output_scales[expert * outputs + row];
#endif
#if BIASED
  added += (float)bias[expert * outputs + row];
#endif
#if RESIDUAL
  added += (float)residual[token * outputs + row];
#endif
  const int last = ((tile + 1) * STEPS - 1) / stretch;
  ROLLED for (int other = tile * STEPS / stretch; other <= last; other++)
    total += sums[(tile + other) * (TOKENS * TILE) + within];
#if MIXED
  UNROLL for (int gap = 1; gap < 32; gap *= 2) total = (t & gap ? -total : total) + SHUFFLE_XOR(total, gap);
#endif
  if (stored) y[token * outputs + row] = (T)(total * factor + added);
}
