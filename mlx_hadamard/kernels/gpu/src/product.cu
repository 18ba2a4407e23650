// y = transform(x) @ W.T + bias + residual on tensor cores, for up to 16 tokens at once.
//
// A thread group takes `share` tiles of rows. It cuts them into units of COLUMNS, of which each
// warp takes an equal stretch. A warp copies its units through a ring of DEPTH slots in shared
// memory: loads into registers would all be waited for together, and could not start before x.
//
// With TOKENS of 1, each row of y has thread groups of its own. They transform x for themselves,
// unless it is STAGED by stage.cu. A staged x is copied in PHASES, each of STEPS units' columns.
//
// EXPERTS are listed, or ROUTED from so many logits. A row of y is then that of one choice, or the
// weighted sum of SUMMED choices and a shared expert's, with a row of x for each.
constexpr int WARPS = THREADS / 32, TILE = TRELLIS ? 32 : 16;
constexpr int LAST_STEP = (WIDTH - 1) / COLUMNS, LAID = LAID_BYTES / 16;
const int warp = SHUFFLE(t / 32, 0);  // so that the compiler knows a warp's branches to be alike
const int thread = t, lane = t % 32, tiles = (outputs + TILE - 1) / TILE;
const int sharing = (tiles + share - 1) / share, first_tile = (int)group % sharing * share;
const i64 first_token = (int)group / sharing;
const int own_places = min(share, tiles - first_tile), own_tiles = own_places * SUMMED, units = own_tiles * STEPS;
const int stretch = (units + WARPS - 1) / WARPS, start = warp * stretch, stop = min(start + stretch, units);
#if EXPERTS
AWAIT();
#endif
#if ROUTED
const i64 routed_token = first_token * SUMMED / CHOSEN;
#include "choose.cu"
auto expert_of = [&](int tile) -> i64 { return chosen[(first_token * SUMMED + tile % SUMMED) % CHOSEN]; };
#elif EXPERTS
auto expert_of = [expert = (i64)experts[first_token]](int) -> i64 { return expert; };
#else
auto expert_of = [](int) -> i64 { return 0; };
#endif
auto place_of = [&](int tile) -> int { return first_tile + tile / SUMMED; };

uint4* const laid_rows = dynamic_shared;
char* const ring = (char*)(laid_rows + SUMMED * LAID) + warp * (DEPTH * SLOT_BYTES);
float* const sums = (float*)((char*)(laid_rows + SUMMED * LAID) + WARPS * DEPTH * SLOT_BYTES);

#include "codec.cu"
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
  else if (!EXPERTS) AWAIT();
#if STAGED
  const uint4* source = (const uint4*)staged + (first_token / REUSED * PHASES + phase) * LAID;
  for (int i = t; i < LAID; i += THREADS) start_copy<16>(laid_rows + i, source + i);
  end_copies();
  await_copies<0>();
#else
  constexpr int token = 0, first_chunk = 0, ROW = SUMMED > 1 ? PADDED / 8 : THREADS;  // its threads
  UNROLL for (int round = 0; round < (SUMMED * ROW + THREADS - 1) / THREADS; round++) {
    const int all = round * THREADS + thread, t = all % ROW, choice = min(all / ROW, SUMMED - 1);
    const i64 first = (first_token / REUSED * SUMMED + choice) * (WIDTH / 8), end = first + WIDTH / 8;
    uint4* const laid = laid_rows + choice * LAID;
#include "prepare.h"
#include "lay_out.cu"
  }
#endif
  ROLLED for (int slot = EARLY; slot < DEPTH; slot++) refill(slot);
  BARRIER();

  ROLLED for (int tile = start / STEPS, slot = 0; max(tile * STEPS, start) < stop; tile++) {
    enter(tile);
    const int end_step = min(stop - tile * STEPS, STEPS);
    ROLLED for (int step = max(start - tile * STEPS, 0); step < end_step; step++) {
      await_copies<DEPTH - 1>();
      __syncwarp();
      multiply(ring + slot * SLOT_BYTES, within_row(step), laid_rows + tile % SUMMED * LAID + step * (LAID / STEPS));
      __syncwarp();
      refill(slot);
      slot = slot + 1 < DEPTH ? slot + 1 : 0;
    }
    // Stretches do not overlap, so each warp's part of each tile has a place of its own.
    put_totals(sums + (tile + warp) * (TOKENS * TILE), TILE, phase);
  }
}
BARRIER();

ROLLED for (int i = t; i < own_places * TOKENS * TILE; i += THREADS) {
  const int first = i / (TOKENS * TILE) * SUMMED, within = i % (TOKENS * TILE);
  const i64 token = min(first_token + within / TILE, (i64)tokens - 1);
  const Output output = output_of(first, i % TILE);
  const i64 at = token * outputs + output.row;
  float value = 0.0f, parts[SUMMED] = {};
#if RESIDUAL
  value += (float)residual[at];
#endif
#if HOT  // a head's: the products with what some rows lost, and with the mean of all
  if (const int slot = hot_slots[output.row]; slot >= 0) value += (float)hot[token * hot_shape[hot_ndim - 1] + slot];
#endif
#if CENTRED
  value += (float)centre[token];
#endif
#if SHARED_EXPERT
  value += logistic_times((float)shared[at], (float)shared_gate[token]);
#endif
  UNROLL for (int choice = 0; choice < SUMMED; choice++) {
    const int tile = first + choice, last = ((tile + 1) * STEPS - 1) / stretch;
    ROLLED for (int other = tile * STEPS / stretch; other <= last; other++)
      parts[choice] += sums[(tile + other) * (TOKENS * TILE) + within];
  }
  UNROLL for (int choice = 0; choice < SUMMED; choice++) {
    float part = finished(first + choice, output.row, parts[choice]);
#if ROUTED && WEIGHTED
    part *= chosen_weights[choice];
#endif
    value += part;
  }
  if (output.stored && first_token + within / TILE < tokens) y[at] = (T)value;
}
