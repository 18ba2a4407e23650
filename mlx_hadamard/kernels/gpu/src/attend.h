// Attention for one new token over the first `lengths[0]` positions of a cache, in one launch.
// A thread group takes a query head. LANES threads share each position, 8 channels apiece.
constexpr int LANES = SIZE / 8, SLOTS = THREADS / LANES, AHEAD = 4;
const int length = lengths[0], slot = t / LANES;
const unsigned channel = t % LANES * 8;
const i64 start = group / (QUERIES / KEYS) * keys_shape[2] * SIZE;

float query[1][8], top = -3e38f, mass = 0.0f, sum[8] = {};
load8<1>(q + group * SIZE, &channel, query);
for (int first = 0; first < length; first += AHEAD * SLOTS) {
  unsigned at[AHEAD];
  float key[AHEAD][8], value[AHEAD][8];
  UNROLL for (int n = 0; n < AHEAD; n++) {
    const int position = first + n * SLOTS + slot;
    at[n] = (position < length ? position : 0) * SIZE + channel;
  }
  load8<AHEAD>(keys + start, at, key);
  load8<AHEAD>(values + start, at, value);
  UNROLL for (int n = 0; n < AHEAD; n++) {
    float score = 0.0f;
    UNROLL for (int i = 0; i < 8; i++) score += query[0][i] * key[n][i];
    UNROLL for (int mask = 1; mask < LANES; mask *= 2) score += SHUFFLE_XOR(score, mask);
    if (first + n * SLOTS + slot >= length) continue;
    score *= SCALE;
    const float higher = score > top ? score : top;
    const float kept = EXP(top - higher), weight = EXP(score - higher);
    top = higher, mass = mass * kept + weight;
    UNROLL for (int i = 0; i < 8; i++) sum[i] = sum[i] * kept + weight * value[n][i];
  }
}

// Each slot has seen its own positions. Bring them to one scale, and add them up.
SHARED float tops[SLOTS], masses[SLOTS], sums[SLOTS][SIZE];
if (channel == 0) tops[slot] = top;
BARRIER();
float highest = top;
for (int other = 0; other < SLOTS; other++) highest = tops[other] > highest ? tops[other] : highest;
const float share = EXP(top - highest);
if (channel == 0) masses[slot] = mass * share;
UNROLL for (int i = 0; i < 8; i++) sums[slot][channel + i] = sum[i] * share;
BARRIER();
if (t >= SIZE) return;
float total = 0.0f, result = 0.0f;
for (int other = 0; other < SLOTS; other++) total += masses[other], result += sums[other][t];
y[group * SIZE + t] = (T)(result / total);
