// A block of TOKENS choices of one expert, as stage.cu has laid them out, times some of its rows.
// Each warp takes a tile. A step copies COLUMNS of all the tiles and of x to one of DEPTH slots.
constexpr int WARPS = THREADS / 32, TILE = TRELLIS ? 32 : 16, STEPS = (WIDTH + COLUMNS - 1) / COLUMNS;
constexpr int LAID = COLUMNS / 128 * LAID_BLOCK, SLOT = LAID + WARPS * SLOT_BYTES / 16;
const int lane = t % 32, tiles = (outputs + TILE - 1) / TILE, sharing = (tiles + WARPS - 1) / WARPS;
const int own_block = (int)group / sharing, first_tile = (int)group % sharing * WARPS;
const int own_tiles = min(WARPS, tiles - first_tile), warp = SHUFFLE(t / 32, 0);
const i64 expert = experts[own_block];
if (expert < 0) return;
const int owner = owners[own_block * TOKENS + lane % TOKENS];
auto expert_of = [&](int) -> i64 { return expert; };
auto place_of = [&](int tile) -> int { return first_tile + tile; };

#include "codec.cu"

const bool works = warp < own_tiles;
const uint4* const source = (const uint4*)staged + (i64)own_block * STEPS * LAID;
auto refill = [&](int step) {
  uint4* const slot = dynamic_shared + step % DEPTH * SLOT;
  if (step < STEPS && works) fetch((char*)(slot + LAID) + warp * SLOT_BYTES, step);
  UNROLL for (int first = 0; first < LAID; first += THREADS)
    start_copy<16>(slot + first + t, source + step * LAID + first + t, step < STEPS && first + t < LAID);
  end_copies();
};
if (works) aim_at(warp), enter(warp);
ROLLED for (int step = 0; step < DEPTH - 1; step++) refill(step);
ROLLED for (int step = 0; step < STEPS; step++) {
  await_copies<DEPTH - 2>();
  BARRIER();
  refill(step + DEPTH - 1);
  const uint4* const slot = dynamic_shared + step % DEPTH * SLOT;
  if (works) multiply((const char*)(slot + LAID) + warp * SLOT_BYTES, step, slot);
}
BARRIER();
if (!works) return;

constexpr int STRIDE = TILE + 4;  // spare values shift the banks
float* const sums = (float*)dynamic_shared + warp * TOKENS * STRIDE;
put_totals(sums, STRIDE, false);
__syncwarp();
const Output output = output_of(warp, lane % TILE);
UNROLL for (int first = 0; first < TOKENS; first += 32 / TILE) {
  const int token = first + lane / TILE, choice = SHUFFLE(owner, token);
  const float value = finished(warp, output.row, sums[token * STRIDE + lane % TILE]);
  if (output.stored && choice >= 0) y[(i64)choice * outputs + output.row] = (T)value;
}
