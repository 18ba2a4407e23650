// y = transform(x) @ W.T + bias + residual for one row of x, with W affine-packed.
// This is for float32 and for GPUs before Ampere, which product.cu does not serve.
// Every thread block transforms x for itself, into shared memory: that is cheaper than a launch.
//
// A lane reads 32 codes at a time, and never converts one. A code masked in place, within the low
// 24 bits, is the float `code * 2^(place - 149)`. Shared memory holds x times `2^(80 - place)`.
constexpr int RUNS = WIDTH / 32, GROUPS = WIDTH / GROUP_SIZE, WORDS = RUNS * BITS;
#define OFFSET(i) ((i) * BITS % 32)
#define PLACE(i) (OFFSET(i) + BITS <= 24 ? OFFSET(i) : OFFSET(i) - 16)
const int outputs = weight_shape[0], lane = t % 32;
const i64 token = group / sharing;
const int first_output = (group % sharing * (THREADS / 32) + t / 32) * ROWS;
const int stride = sharing * (THREADS / 32) * ROWS;

// Start the first weights on their way while x is prepared.
ROLLED for (int at = lane * 32; at < ROWS * WORDS; at += 32 * 32)
  if ((i64)first_output * WORDS + at < (i64)outputs * WORDS)
    prefetch(weight + (i64)first_output * WORDS + at);

const i64 first = token * (WIDTH / 8), end = first + WIDTH / 8;

#include "prepare.h"

float4* staged = (float4*)dynamic_shared;  // [8][RUNS], so that a warp reads consecutive addresses
float* run_sums = (float*)(staged + 8 * RUNS);
UNROLL for (int item = 0; item < ITEMS; item++) {
  const int chunk = item * THREADS + t, run = chunk / 4, quarter = chunk % 4;
  float sum = 0.0f, *u = v[item];
  UNROLL for (int i = 0; i < 8; i++) {
    sum += u[i];
    u[i] *= BITS_FLOAT((127 + 80 - PLACE(8 * quarter + i)) << 23);
  }
  sum += SHUFFLE_XOR(sum, 1);
  sum += SHUFFLE_XOR(sum, 2);
  if (run >= RUNS) continue;
  staged[2 * quarter * RUNS + run] = make_float4(u[0], u[1], u[2], u[3]);
  staged[(2 * quarter + 1) * RUNS + run] = make_float4(u[4], u[5], u[6], u[7]);
  if (quarter == 0) run_sums[run] = sum;
}
BARRIER();

struct alignas(BITS % 4 == 0 ? 16 : BITS % 2 == 0 ? 8 : 4) Run {
  unsigned words[BITS];
};
for (int top = first_output; top < outputs; top += stride) {
  float totals[ROWS] = {};
#pragma unroll 2
  for (int run = lane; run < RUNS; run += 32) {
    Run codes[ROWS];
    float scale[ROWS], offset[ROWS], dots[ROWS] = {};
    UNROLL for (int r = 0; r < ROWS; r++) {
      const i64 row = min(top + r, outputs - 1);
      codes[r] = ((const Run*)weight)[row * RUNS + run];
      scale[r] = (float)scales[row * GROUPS + run / (GROUP_SIZE / 32)];
      offset[r] = (float)biases[row * GROUPS + run / (GROUP_SIZE / 32)];
    }
    UNROLL for (int four = 0; four < 8; four++) {
      const float4 f = staged[four * RUNS + run];
      const float values[4] = {f.x, f.y, f.z, f.w};
      UNROLL for (int j = 0; j < 4; j++) {
        const int i = 4 * four + j, word = i * BITS / 32;
        UNROLL for (int r = 0; r < ROWS; r++) {
          unsigned bits = codes[r].words[word];
          if (PLACE(i) != OFFSET(i))
            bits = __funnelshift_r(bits, codes[r].words[word + 1 < BITS ? word + 1 : word], 16);
          dots[r] += BITS_FLOAT(bits & (((1u << BITS) - 1) << PLACE(i))) * values[j];
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++)
      totals[r] += dots[r] * 0x1p69f * scale[r] + offset[r] * run_sums[run];
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    float total = warp_sum(totals[r]);
    if (lane != r || top + r >= outputs) continue;
    const i64 at = token * outputs + top + r;
#if BIASED
    total += (float)bias[top + r];
#endif
#if RESIDUAL
    total += (float)residual[at];
#endif
    y[at] = (T)total;
  }
}
