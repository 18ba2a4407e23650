// y = x @ W.T + bias + residual for TOKENS rows of x, which share the unpacking of W's trellis codes.
//
// A thread group takes 32 rows of W, which is half a band and one Hadamard block, so that it can
// also mix their products. It goes through the columns once for each ROWS of them.
//
// On Apple's GPUs a shift by a run-time amount is slow. So the code is there once for each of the
// matrix's RATES, and for either place in a word at which half a band can start.
constexpr int WARPS = THREADS / 32, CELLS = WIDTH / GROUP_SIZE, ROWS = TOKENS > 4 ? 8 : 16;
const int tiles = 2 * bands_shape[0], tile = group % tiles, outputs = output_scales_shape[1];
const i64 first_token = group / tiles * TOKENS;
const int last_token = x_shape[0] - 1 - (int)first_token;
#if EXPERTS
const i64 expert = experts[first_token];
#else
const i64 expert = 0;
#endif
const int words = bands[tile / 2 * 3 + 1], start = tile % 2 * words;  // in halves of a word
const unsigned mask = bands[tile / 2 * 3 + 2];
const auto ring = weight + (expert * weight_shape[1] + bands[tile / 2 * 3]) * WIDTH;
const auto scales = cell_scales + (expert * (tiles / 2) + tile / 2) * CELLS;
const auto inputs = x + first_token * WIDTH;

SHARED float parts[WARPS][TOKENS][32];
UNROLL for (int kind = 0; kind < 34; kind++) {
  const int rate = kind / 2, lead = kind % 2 * 16;
  if (!(RATES >> rate & 1) || kind % 2 > rate % 2 || kind != 2 * words + start % 2) continue;
  UNROLL for (int top = 0; top < 32; top += ROWS) {
    const int first_word = (lead + top * rate / 2) / 32;
    const int needed = (lead + (top + ROWS - 1) * rate / 2 + 15) / 32 + 1 - first_word;
    float sums[TOKENS][ROWS] = {};
    for (int column = t; column < WIDTH; column += THREADS) {
      unsigned held[ROWS / 4 + 2] = {};
      UNROLL for (int i = 0; i < ROWS / 4 + 2; i++) {
        const int word = start / 2 + first_word + i;
        if (i < needed) held[i] = ring[(word < rate ? word : word - rate) * WIDTH + column];
      }
      const float scale = (float)scales[column / GROUP_SIZE];
      float scaled[TOKENS];
      UNROLL for (int n = 0; n < TOKENS; n++)
        scaled[n] = scale * (float)inputs[(n < last_token ? n : last_token) * WIDTH + column];
      UNROLL for (int row = 0; row < ROWS; row++) {
        const int bit = lead + (top + row) * rate / 2, at = bit / 32 - first_word;
        const unsigned bits = bit % 32 > 16 ? FUNNEL(held[at], held[at + 1], bit % 32) : held[at] >> bit % 32;
        const float value = window_value(bits & mask);
        UNROLL for (int n = 0; n < TOKENS; n++) sums[n][row] += value * scaled[n];
      }
    }
    // Halve the values that a lane holds while doubling the lanes that each has summed.
    UNROLL for (int n = 0; n < TOKENS; n++) {
      UNROLL for (int gap = ROWS / 2; gap > 0; gap /= 2) {
        UNROLL for (int i = 0; i < gap; i++) {
          const float low = sums[n][i], high = sums[n][i + gap];
          sums[n][i] = (t & gap ? high : low) + SHUFFLE_XOR(t & gap ? low : high, gap);
        }
      }
      UNROLL for (int gap = ROWS; gap < 32; gap *= 2) sums[n][0] += SHUFFLE_XOR(sums[n][0], gap);
      if (t % 32 < ROWS) parts[t / 32][n][top + t % 32] = sums[n][0];
    }
  }
}
BARRIER();

for (int n = t / 32; n < TOKENS && n <= last_token; n += WARPS) {
  float total = 0.0f;
  UNROLL for (int warp = 0; warp < WARPS; warp++) total += parts[warp][n][t % 32];
#if MIXED
  UNROLL for (int gap = 1; gap < 32; gap *= 2)
    total = (t & gap ? -total : total) + SHUFFLE_XOR(total, gap);
  total *= MIXING_SCALE;
#endif
  if (32 * tile + t % 32 >= outputs) continue;
#if REORDERED
  const int row = order[32 * tile + t % 32];
#else
  const int row = 32 * tile + t % 32;
#endif
  total *= HASH_SCALE * (float)output_scales[expert * outputs + row];
#if BIASED
  total += (float)bias[expert * outputs + row];
#endif
#if RESIDUAL
  total += (float)residual[(first_token + n) * outputs + row];
#endif
  y[(first_token + n) * outputs + row] = (T)total;
}
