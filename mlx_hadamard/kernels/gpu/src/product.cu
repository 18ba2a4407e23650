// y = transform(x) @ W.T + bias + residual on tensor cores, for up to 16 tokens at once.
//
// A thread group takes `share` tiles of rows. It cuts them into units of COLUMNS, of which each
// warp takes a `stretch`. A warp copies its units through a ring of DEPTH slots in shared
// memory: loads into registers would all be waited for together, and could not start before x.
//
// With TOKENS of 1, each row of y has thread groups of its own. They transform x for themselves,
// unless it is STAGED by stage.cu. A staged x is copied in PHASES, each of STEPS units' columns.
//
// EXPERTS are listed, or ROUTED from so many logits. A row of y is then that of one choice, or the
// WEIGHTED sum of SUMMED listed choices and a shared expert's, with a row of x for each.
constexpr int WARPS = THREADS / 32, TILE = TRELLIS ? 32 : 16, SUMS = TOKENS * TILE;
constexpr int LAST_STEP = (WIDTH - 1) / COLUMNS, LAID = LAID_BYTES / 16;
const int warp = SHUFFLE(t / 32, 0);  // so that the compiler knows a warp's branches to be alike
const int lane = t % 32, tiles = (outputs + TILE - 1) / TILE;
const int first_token = EXPERTS ? (int)group / sharing : 0, first_tile = ((int)group - first_token * sharing) * share;
const int own_places = min(share, tiles - first_tile), own_tiles = own_places * SUMMED;
const int start = warp * stretch, stop = min(start + stretch, own_tiles * STEPS);
char* const ring = pinned_address((char*)dynamic_shared + warp * (DEPTH * SLOT_BYTES));
uint4* const laid = (uint4*)pinned_address(dynamic_shared + WARPS * DEPTH * SLOT_BYTES / 16);
float* const sums = (float*)(laid + SUMMED * LAID);

// Filling the ring holds up the loads of x. So only `early` slots are asked for before those,
// unless the matrix is small. A norm or a route means that the wave before has left no time to spare.
#if STAGED
constexpr int early = 1;
#else
const int early = EXPERTS ? 0 : tiles <= WARPS ? DEPTH : NORM ? 0 : 1;
#endif
auto lay_out = [&](int phase, auto await_x, auto meanwhile) {
#if STAGED
  await_x();
  const uint4* source = (const uint4*)staged + ((i64)first_token / REUSED * PHASES + phase) * LAID;
  UNROLL for (int first = 0; first < LAID; first += THREADS) start_copy<16>(laid + first + t, source + first + t, first + t < LAID);
  end_copies();
  meanwhile();
  await_copies<DEPTH - early>();
#else
  constexpr int token = 0, first_chunk = 0;
  const i64 first_row = first_token / REUSED * SUMMED;
#include "lay_out.cu"
#endif
};

#if X_IS_EARLY  // by a wave, since the logits are made from it
lay_out(0, [&] { AWAIT_EARLY(); }, [] {});
#elif EXPERTS && BLOCK
prefetch_all(multiplier, WIDTH);
#endif
#if EXPERTS
AWAIT();
#endif
#if ROUTED
#include "choose.cu"
auto expert_of = [expert = (i64)chosen](int) -> i64 { return expert; };
#elif WEIGHTED
auto expert_of = [&](unsigned tile) -> i64 { return experts[first_token * SUMMED + tile % SUMMED]; };
#elif EXPERTS
auto expert_of = [expert = (i64)experts[first_token]](int) -> i64 { return expert; };
#else
auto expert_of = [](int) -> i64 { return 0; };
#endif
auto place_of = [&](int tile) -> int { return first_tile + tile / SUMMED; };

#include "codec.cu"

struct Result {  // the group's `i`-th, and what other launches add to it
  i64 at;
  int row, token;
  bool stored;
  T residual, shared, shared_gate;
} result = {};
auto look_up = [&](int i) {
  const int token = first_token + i % SUMS / TILE;
  const Output output = output_of(min(i / SUMS, own_places - 1) * SUMMED, i % TILE);
  result.row = output.row, result.token = min(token, tokens - 1), result.stored = output.stored && token < tokens;
  result.at = (i64)result.token * outputs + output.row;
#if RESIDUAL
  result.residual = residual[result.at];
#endif
#if SHARED_EXPERT
  result.shared = shared[result.at], result.shared_gate = shared_gate[result.token];
#endif
};

ROLLED for (int phase = 0; phase < PHASES; phase++) {
  // A step past the last meets zeros of x, so it may read any weights.
  auto within_row = [&](int step) -> int { return PHASES * STEPS > LAST_STEP + 1 ? min(phase * STEPS + step, LAST_STEP) : phase * STEPS + step; };
  int unfetched = stop - start, next_tile = start / STEPS, next_step = start % STEPS;
  auto refill = [&](int slot) {
    if (unfetched-- > 0) fetch(ring + slot * SLOT_BYTES, within_row(next_step));
    end_copies();
    if (++next_step == STEPS) next_step = 0, aim_at(++next_tile);
  };
  auto await_x = [&] {
    if (!EXPERTS || early) aim_at(next_tile);
    ROLLED for (int slot = 0; slot < early; slot++) refill(slot);
    if (phase) BARRIER();
    else if (!EXPERTS) AWAIT();
  };
  auto meanwhile = [&] {
    if (t < own_places * SUMS) look_up(t);
    if (EXPERTS && !early) aim_at(next_tile);
    ROLLED for (int slot = early; slot < DEPTH; slot++) refill(slot);
  };
  if (X_IS_EARLY) meanwhile();
  else lay_out(phase, await_x, meanwhile);
  if (!X_IS_EARLY) BARRIER();

  ROLLED for (int tile = start / STEPS, slot = 0; max(tile * STEPS, start) < stop; tile++) {
    enter(tile);
    const int end_step = min(stop - tile * STEPS, STEPS);
    ROLLED for (int step = max(start - tile * STEPS, 0); step < end_step; step++) {
      await_copies<DEPTH - 1>();
      __syncwarp();
      multiply(ring + slot * SLOT_BYTES, within_row(step), laid + tile % SUMMED * LAID + step * (LAID / STEPS));
      __syncwarp();
      refill(slot);
      slot = slot + 1 < DEPTH ? slot + 1 : 0;
    }
    // Stretches do not overlap, so each warp's part of each tile has a place of its own.
    put_totals(sums + (tile + warp) * SUMS, TILE, phase);
  }
}
BARRIER();

auto product_at = [&](int i, int row) -> float {
  auto warp_of = [&](unsigned unit) -> int { return unit * inverse_stretch >> 24; };
  const int tile = i / SUMS, last = warp_of((tile + 1) * STEPS - 1);
  float total = 0.0f;
  ROLLED for (int first = warp_of(tile * STEPS); first <= last; first += 4) {
    UNROLL for (int other = first; other < first + 4; other++) total += other <= last ? sums[other * SUMS + i] : 0.0f;
  }
  return finished(tile, row, total);
};
#if WEIGHTED
float* const weighted = (float*)dynamic_shared;
ROLLED for (int i = t; i < own_tiles * TILE; i += THREADS)
  weighted[i] = product_at(i, output_of(i / TILE, i % TILE).row) * weights[first_token * SUMMED + i / TILE % SUMMED];
BARRIER();
#endif
ROLLED for (int i = t; i < own_places * SUMS; i += THREADS) {
  if (i > t) look_up(i);
  float value = 0.0f;
#if HOT  // a head's: the products with what some rows lost, and with the mean of all
  if (const int slot = hot_slots[result.row]; slot >= 0) value += (float)hot[result.token * hot_shape[hot_ndim - 1] + slot];
#endif
#if CENTRED
  value += (float)centre[result.token];
#endif
#if WEIGHTED
  UNROLL for (int choice = 0; choice < SUMMED; choice++) value += weighted[(i / TILE * SUMMED + choice) * TILE + i % TILE];
#else
  value += product_at(i, result.row);
#endif
#if RESIDUAL
  value += (float)result.residual;
#endif
#if SHARED_EXPERT
  value += logistic_times((float)result.shared, (float)result.shared_gate);
#endif
  if (result.stored) y[result.at] = (T)value;
}
