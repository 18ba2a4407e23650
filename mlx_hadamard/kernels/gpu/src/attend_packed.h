// One new token's attention over one part of a packed cache: a segment, or last the precise tokens.
// A thread group takes a part of a key head, for all the query heads that share it. join_parts.h
// makes one softmax of the parts.
const int far = lengths[0], near = keys_shape[2], parts = (far + THREADS - 1) / THREADS + 1;
const i64 head = group / parts;
const int part = group % parts, left = far - part * THREADS;
const bool packed = part < parts - 1;
const int count = !packed ? near : left < THREADS ? left : THREADS;
const i64 first = packed ? head * key_codes_shape[2] + part * THREADS : head * near;

// Element `c` of row `row`. A code of 3 bits may lie across two words.
#define WORD(c, BITS) ((c) * BITS / 32)
#define SHIFT(c, BITS) ((c) * BITS % 32)
#define CODE(codes, at, c, BITS)                                                               \
  ((codes[(at) + WORD(c, BITS)] >> SHIFT(c, BITS) |                                            \
    (32 % BITS && SHIFT(c, BITS) + BITS > 32                                                   \
         ? codes[(at) + WORD(c, BITS) + 1] << (32 - SHIFT(c, BITS)) % 32 : 0u)) & ((1u << BITS) - 1))
#define UNPACKED(codes, scales, biases, row, c, BITS)                                          \
  ((float)CODE(codes, (row) * WORD(SIZE, BITS), c, BITS) *                                     \
       (float)scales[(row) * (SIZE / BLOCK) + (c) / BLOCK] +                                   \
   (float)biases[(row) * (SIZE / BLOCK) + (c) / BLOCK])
#define HADAMARD(x)                                                                            \
  for (int gap = 1; gap < BLOCK; gap *= 2) {                                                   \
    for (int pair = t; pair < QUERIES * SIZE / 2; pair += THREADS) {                           \
      const int i = pair + (pair & -gap);                                                      \
      const float a = x[i], b = x[i + gap];                                                    \
      x[i] = a + b, x[i + gap] = a - b;                                                        \
    }                                                                                          \
    BARRIER();                                                                                 \
  }

SHARED float rows[QUERIES * SIZE], weights[QUERIES][THREADS], peaks[QUERIES], totals[QUERIES];
for (int i = t; i < QUERIES * SIZE; i += THREADS) {
  const float factor = packed ? BLOCK_SCALE / key_multiplier[head * SIZE + i % SIZE] : 1.0f;
  rows[i] = (float)q[head * QUERIES * SIZE + i] * SCALE * factor;
}
BARRIER();
if (packed) HADAMARD(rows)

float sum[QUERIES] = {};
if (t < count && packed) {
  UNROLL for (int c = 0; c < SIZE; c++) {
    const float key = UNPACKED(key_codes, key_scales, key_biases, first + t, c, KEY_BITS);
    UNROLL for (int r = 0; r < QUERIES; r++) sum[r] += key * rows[r * SIZE + c];
  }
} else if (t < count) {
  for (int c = 0; c < SIZE; c++) {
    const float key = (float)keys[(first + t) * SIZE + c];
    UNROLL for (int r = 0; r < QUERIES; r++) sum[r] += key * rows[r * SIZE + c];
  }
}
UNROLL for (int r = 0; r < QUERIES; r++) weights[r][t] = t < count ? sum[r] : -3e38f;
BARRIER();

// A warp takes each query head's softmax. The key offset moves all of a segment's scores alike.
for (int top = 0; top < QUERIES; top += THREADS / 32) {
  const int lane = t % 32, r = top + t / 32;
  const bool spare = r >= QUERIES;  // such a warp still shuffles
  float peak = -3e38f, mass = 0.0f, shift = 0.0f;
  for (int i = lane; i < THREADS && !spare; i += 32) peak = larger(peak, weights[r][i]);
  UNROLL for (int mask = 16; mask > 0; mask /= 2) peak = larger(peak, SHUFFLE_XOR(peak, mask));
  for (int i = lane; i < count && !spare; i += 32) mass += weights[r][i] = EXP(weights[r][i] - peak);
  for (int c = lane; c < SIZE && packed && !spare; c += 32)
    shift += (float)q[(head * QUERIES + r) * SIZE + c] * (float)key_offsets[first / THREADS * SIZE + c];
  mass = warp_sum(mass), shift = warp_sum(shift);
  if (lane == 0 && !spare) peaks[r] = peak + shift * SCALE, totals[r] = mass;
}
BARRIER();

for (int c = t; c < SIZE; c += THREADS) {
  UNROLL for (int r = 0; r < QUERIES; r++) sum[r] = 0.0f;
  for (int start = 0; start < count; start += 16) {
    float value[16];
    UNROLL for (int j = 0; j < 16; j++) {  // packed tokens come in whole sixteens
      const i64 row = first + start + j;
      if (packed) value[j] = UNPACKED(value_codes, value_scales, value_biases, row, c, VALUE_BITS);
      else value[j] = start + j < count ? (float)values[row * SIZE + c] : 0.0f;
    }
    UNROLL for (int j = 0; j < 16; j++) {
      UNROLL for (int r = 0; r < QUERIES; r++) sum[r] += value[j] * weights[r][start + j];
    }
  }
  UNROLL for (int r = 0; r < QUERIES; r++) rows[r * SIZE + c] = sum[r];
}
BARRIER();
if (packed) HADAMARD(rows)

for (int i = t; i < QUERIES * SIZE; i += THREADS) {
  const int r = i / SIZE, c = i % SIZE;
  const i64 slot = (head * QUERIES + r) * parts + part;
  float mean = rows[i] / totals[r];
  if (packed)
    mean = mean * BLOCK_SCALE / value_multiplier[head * SIZE + c] +
           (float)value_offsets[first / THREADS * SIZE + c];
  means[slot * SIZE + c] = mean;
  if (c == 0) tops[slot] = peaks[r], masses[slot] = totals[r];
}
