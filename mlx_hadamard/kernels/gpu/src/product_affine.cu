// Affine codes for product.cu. In a unit of 16 rows and 128 columns, a lane has a run of 32 codes
// from each of two rows.
constexpr int RUNS = WIDTH / 32;
struct Unit {
  unsigned words[2][BITS];
  unsigned short scale[2], bias[2];
};
const unsigned* const codes = weight + expert * outputs * (RUNS * BITS);
const i64 first_range = expert * outputs * (WIDTH / GROUP_SIZE);

auto run_of = [&](int tile, int step, int half) -> unsigned {
  return min(tile * TILE + 8 * half + lane / 4, outputs - 1) * RUNS + min(4 * step + lane % 4, RUNS - 1);
};

auto announce = [&](int tile, int step) {
  UNROLL for (int half = 0; half < 2; half++) {
    const unsigned run = run_of(tile, step, half);
    prefetch(codes + (i64)run * BITS);
    prefetch((lane % 2 ? scales : biases) + first_range + run / (GROUP_SIZE / 32));
  }
};

auto fetch = [&](Unit& unit, int tile, int step) {
  UNROLL for (int half = 0; half < 2; half++) {
    const unsigned run = run_of(tile, step, half), *source = codes + (i64)run * BITS;
    unsigned* words = unit.words[half];
    UNROLL for (int i = 0; i < BITS; i += BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1) {
#if BITS % 4 == 0
      const uint4 four = load_once(source + i);
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
#elif BITS % 2 == 0
      const uint2 two = *(const uint2*)(source + i);
      words[i] = two.x, words[i + 1] = two.y;
#else
      words[i] = source[i];
#endif
    }
    unit.scale[half] = (scales + first_range)[run / (GROUP_SIZE / 32)].bits;
    unit.bias[half] = (biases + first_range)[run / (GROUP_SIZE / 32)].bits;
  }
};

// Weights i and i + 16 of a run. A code under the exponent of 128, or of 1024 in float16, reads as
// that much more than itself.
auto pair_of = [&](const Unit& unit, int half, int i) -> unsigned {
  constexpr unsigned ONES = 0x00010001, ONE = T::BFLOAT ? 0x3f80 : 0x3c00, BASE = T::BFLOAT ? 0x4300 : 0x6400;
  constexpr int TOGETHER = 16 / BITS, HELD = T::BFLOAT && BITS == 8 ? 7 : BITS;
  unsigned sides[2];
  int selector = 0;
  UNROLL for (int side = 0; side < 2; side++) {
    const int bit = (i / TOGETHER * TOGETHER + 16 * side) * BITS, word = bit / 32;
    const unsigned* words = unit.words[half];
    sides[side] = bit % 16 ? FUNNEL(words[word], words[min(word + 1, BITS - 1)], bit % 32) : words[word];
    selector |= ((bit % 32 == 16 ? 0x32 : 0x10) + 0x44 * side) << 8 * side;
  }
  const unsigned both = __byte_perm(sides[0], sides[1], selector) >> i % TOGETHER * BITS;
  const unsigned raised = masked_into(both, ((1 << HELD) - 1) * ONES, BASE * ONES);
  const unsigned excess = (HELD < BITS ? ~both >> 7 & ONES : ONES) * (BASE | 0x8000);
  const unsigned levels = fma_pairs<T::BFLOAT>(raised, ONE * ONES, excess);
  return fma_pairs<T::BFLOAT>(levels, unit.scale[half] * ONES, unit.bias[half] * ONES);
};

auto multiply = [&](const Unit& unit, int step) {
  UNROLL for (int quarter = 0; quarter < 4; quarter++) {
    unsigned a[8];
    UNROLL for (int i = 0; i < 8; i++) a[i] = pair_of(unit, i % 2, 4 * quarter + i / 2);
    UNROLL for (int n = 0; n < EIGHTS; n++) {
      const uint4 b = laid[((4 * step + quarter) * TOKENS + (8 * n + lane / 4) % TOKENS) * 4 + lane % 4];
      mma<T::BFLOAT>(totals[n], a[0], a[1], a[2], a[3], b.x, b.y);
      mma<T::BFLOAT>(totals[n], a[4], a[5], a[6], a[7], b.z, b.w);
    }
  }
};
#define ROW_OF(i) (lane / 4 + 8 * (i))
