// The packed part of a cache for attend_new.cu, which `CachedTokens` describes. Scores and sums stay
// in the packed basis. If it is `packing` the oldest precise tokens, it appends them in place.
const bool far = own_part < parts - 1;
const int span = ((packed + parts - 2) / (parts - 1) + 31) / 32 * 32;
const int from = far ? own_part * span : 0, to = far ? min(from + span, packed) : length;
constexpr int new_capacity = MOST_PRECISE;
const i64 first_packed = key_head * room;
struct Side {
  const T *precise, *offsets;
  const unsigned* codes;
  const bfloat16_t *scales, *biases;
  const float* multiplier;
  int bits;
};
const Side sides[] = {
    {keys, key_offsets, key_codes, key_scales, key_biases, key_multiplier, KEY_BITS},
    {values, value_offsets, value_codes, value_scales, value_biases, value_multiplier, VALUE_BITS}};

auto multiplier_of = [&](const Side& side, int i) -> float { return side.multiplier[key_head * SIZE + channel + i]; };
auto offsets_of = [&](const Side& side, int position) -> Channels* {
  return (Channels*)(side.offsets + (first_packed + position) / SEGMENT * SIZE + channel);
};
auto rotate = [&](const Side& side, float (*x)[8]) {
  UNROLL for (int i = 0; i < 8; i++) x[0][i] *= multiplier_of(side, i) * BLOCK_SCALE;
  hadamard<BLOCK, THREADS, 1>(x, nullptr, t);
};
auto into_packed_basis = [&](float (*queries)[8]) {
  UNROLL for (int i = 0; i < 8 * BUNDLE; i++) queries[i / 8][i % 8] *= DIVIDE(BLOCK_SCALE, multiplier_of(sides[0], i % 8));
  hadamard<BLOCK, THREADS, BUNDLE>(queries, nullptr, t);
};
auto out_of_packed_basis = [&](float (*sums)[8]) {
  hadamard<BLOCK, THREADS, BUNDLE>(sums, nullptr, t);
  UNROLL for (int i = 0; i < 8 * BUNDLE; i++) sums[i / 8][i % 8] *= DIVIDE(BLOCK_SCALE, multiplier_of(sides[1], i % 8));
};

// The offsets of both sides for SLOTS / 2 segments from `first`, in the packed basis. Gives their end.
float4* const turned_offsets = (float4*)dynamic_shared + BUNDLE * WARPS * SIZE / 4;  // [SLOTS][2][LANES]
auto turn_offsets = [&](int first) -> int {
  const int slot = t / LANES, segment = min(first / SEGMENT + slot / 2, (to - 1) / SEGMENT);
  const Side side = {nullptr, slot % 2 ? value_offsets : key_offsets, nullptr, nullptr, nullptr, slot % 2 ? value_multiplier : key_multiplier};
  const Channels offsets = *offsets_of(side, segment * SEGMENT);
  float x[1][8];
  UNROLL for (int i = 0; i < 8; i++) x[0][i] = (float)offsets.at[i];
  rotate(side, x);
  BARRIER();
  UNROLL for (int i = 0; i < 8; i += 4)
    turned_offsets[((first / SEGMENT * 2 + slot) % SLOTS * 2 + i / 4) * LANES + t % LANES] = make_float4(x[0][i], x[0][i + 1], x[0][i + 2], x[0][i + 3]);
  BARRIER();
  return min((first / SEGMENT + SLOTS / 2) * SEGMENT, to);
};

auto unpack = [&](int first, int to, float (*key)[8], float (*value)[8], bool*) {
  UNROLL for (int j = 0; j < 2 * AHEAD; j++) {
    const Side& side = sides[j % 2];
    const unsigned position = min(first + j / 2 * SLOTS + t / LANES, to - 1), bits = side.bits;
    const unsigned row = (unsigned)first_packed + position, range = row * (SIZE / BLOCK) + channel / BLOCK, bit = channel * bits;
    const unsigned* word = side.codes + (i64)row * (SIZE * bits / 32) + bit / 32;
    const unsigned long long next = bits != 2 && bits != 4 && bit % 32 + 8 * bits > 32 ? word[1] : 0;
    const unsigned long long codes = (word[0] | next << 32) >> (bits % 4 ? bit % 32 : 0);
    const float scale = (float)side.scales[range] * (1 << bits), low = (float)side.biases[range] - scale;
    UNROLL for (int i = 0; i < 8; i++) {  // a code at the top of the mantissa of 1
      const float4 offsets = turned_offsets[((position / SEGMENT * 2 + j % 2) % SLOTS * 2 + i / 4) * LANES + t % LANES];
      const int lift = 23 - bits - i * bits;
      const unsigned moved = lift > 0 ? codes << lift : codes >> -lift;
      const float raised = BITS_FLOAT(masked_into(moved, ((1 << bits) - 1) << (23 - bits), 0x3f800000));
      (j % 2 ? value : key)[j / 2][i] = raised * scale + low + ((const float*)&offsets)[i % 4];
    }
  }
};

UNROLL for (int s = 0; s < 2; s++) {
  const Side& side = sides[s];
  if (far) {
    prefetch_all(side.codes + (first_packed + from) * (SIZE * side.bits / 32), min(to - from, 1024) * (SIZE * side.bits / 32));
    prefetch_all(side.scales + (first_packed + from) * (SIZE / BLOCK), (to - from) * (SIZE / BLOCK));
    prefetch_all(side.biases + (first_packed + from) * (SIZE / BLOCK), (to - from) * (SIZE / BLOCK));
    prefetch_all(side.offsets + (first_packed + from) / SEGMENT * SIZE, (to - from + SEGMENT - 1) / SEGMENT * SIZE);
    prefetch_all(side.multiplier + key_head * SIZE, SIZE);
  }
  if (!RENEWED || far || !writes || !packing) continue;
  const Channels* const oldest = (const Channels*)(side.precise + start + KEPT_FIRST * SIZE + channel);
  Channels offsets = *offsets_of(side, packed);
  if (packed % SEGMENT == 0) {
    float total[8] = {};
    ROLLED for (int token = 0; token < packing; token++) {
      UNROLL for (int i = 0; i < 8; i++) total[i] += (float)oldest[token * LANES].at[i];
    }
    UNROLL for (int i = 0; i < 8; i++) offsets.at[i] = (T)DIVIDE(total[i], (float)packing);
    if (t < LANES) *offsets_of(side, packed) = offsets;
  }
  ROLLED for (int token = t / LANES; token < packing; token += SLOTS) {
    float x[1][8], low = 3e38f, high = -3e38f;
    UNROLL for (int i = 0; i < 8; i++) x[0][i] = (float)oldest[token * LANES].at[i] - (float)offsets.at[i];
    rotate(side, x);
    UNROLL for (int i = 0; i < 8; i++) low = fminf(low, x[0][i]), high = fmaxf(high, x[0][i]);
    UNROLL for (int other = 1; other < BLOCK / 8; other *= 2)
      low = fminf(low, SHUFFLE_XOR(low, other)), high = fmaxf(high, SHUFFLE_XOR(high, other));
    const float steps = (1 << side.bits) - 1;
    const bfloat16_t scale((high - low) * (1 / (steps + 2 * CLIP))), bias((high + low - steps * scale) / 2);
    unsigned long long codes = 0;
    UNROLL for (int i = 0; i < 8; i++) {
      const float level = ROUND(DIVIDE(x[0][i] - bias, fmaxf(scale, 1e-30f)));
      codes |= (unsigned long long)(unsigned)fminf(fmaxf(level, 0.0f), steps) << i * side.bits;
    }
    const i64 at = (first_packed + packed + token) * SIZE + channel;
    UNROLL for (int i = 0; i < side.bits; i++) ((uint8_t*)side.codes)[at / 8 * side.bits + i] = codes >> 8 * i;
    ((bfloat16_t*)side.scales)[at / BLOCK] = scale, ((bfloat16_t*)side.biases)[at / BLOCK] = bias;
  }
}
