// Affine or MXFP4 codes for codec.cu, or with BITS of 16 dense weights. A unit has 16 rows, and then
// their scales and biases. In each block of 128 columns, a lane has 32 codes from each of 2 rows.
constexpr int BLOCKS = COLUMNS / 128, UNIT_ROW = COLUMNS * BITS / 8, CODE_BYTES = 16 * UNIT_ROW;
constexpr int ROW_BYTES = WIDTH * BITS / 8, PIECE = ROW_BYTES % 16 == 0 ? 16 : ROW_BYTES % 8 == 0 ? 8 : 4;
// In bfloat16 the codes are read as subnormal numbers, and the weights come out 2^64 too small.
constexpr bool SUBNORMAL = T::BFLOAT && BITS < 16;
constexpr float FACTOR = SUBNORMAL ? 0x1p64f : 1.0f;
// The last tile is moved back to end with the matrix. One with FEW_ROWS repeats its last.
auto first_row_of = [&](int tile) -> int { return FEW_ROWS ? 0 : min(place_of(tile) * TILE, outputs - TILE); };
auto held = [&](unsigned row) -> unsigned { return FEW_ROWS ? min((int)row, outputs - 1) : row; };

// Where a byte of a row lies in a slot. Lanes that read together find theirs in different banks.
auto slot_byte = [](unsigned row, unsigned byte) -> unsigned {
  const unsigned swapped = BITS == 16 ? row % 2 * 32 + byte / 128 % 2 * 16 : BITS == 8 ? row % 2 * 16
                         : UNIT_ROW == 128 ? row % 2 * 64 : BITS == 2 && BLOCKS == 2 ? row / 2 % 2 * 32 : 0;
  return row * UNIT_ROW + (byte ^ swapped);
};

const char* codes;
constexpr int RANGES = WIDTH / GROUP_SIZE, UNIT_RANGES = COLUMNS / GROUP_SIZE;
// Copies take whole words, so a row's first scale may not be the first in its slot.
#if MXFP4
constexpr int RANGE_WORDS = UNIT_RANGES / 4 + 1;
const unsigned char* exponents;
#elif BITS < 16
constexpr bool ODD = RANGES % 2 || UNIT_RANGES % 2;
constexpr int RANGE_WORDS = UNIT_RANGES / 2 + ODD;
const T* ranges[2];
#endif
int entered_row;
auto enter = [&](int tile) { entered_row = expert_of(tile) * outputs + first_row_of(tile); };
auto aim_at = [&](int tile) {
  const i64 row = expert_of(tile) * outputs + first_row_of(tile);
  codes = (const char*)weight + row * ROW_BYTES;
#if MXFP4
  exponents = scales + row * RANGES;
#elif BITS < 16
  ranges[0] = scales + row * RANGES, ranges[1] = biases + row * RANGES;
#endif
};

auto fetch = [&](char* slot, int step) {
  constexpr int PIECES = UNIT_ROW / PIECE;  // of a row
  UNROLL for (int round = 0; round < PIECES / 2; round++) {
    const unsigned own = 32 * round % PIECES + lane, row = 32 * round / PIECES + own / PIECES, byte = own % PIECES * PIECE;
    unsigned from = step * (PIECES * PIECE) + byte;
    if (WIDTH % COLUMNS) from = min(from, (unsigned)(ROW_BYTES - PIECE));
    start_copy<PIECE>(slot + slot_byte(row, byte), codes + from + (i64)held(row) * ROW_BYTES);
  }
#if MXFP4
  UNROLL for (int round = 0; round < (RANGE_WORDS + 1) / 2; round++) {
    const int i = 32 * round + lane, range = min(step * UNIT_RANGES + i % RANGE_WORDS * 4, RANGES - 1);
    const unsigned char* source = exponents + (held(i / RANGE_WORDS) * RANGES + range);
    if (i < 16 * RANGE_WORDS) start_copy<4>(slot + CODE_BYTES + 4 * i, source - ((i64)source & 3));
  }
#elif BITS < 16
  UNROLL for (int round = 0; round < RANGE_WORDS; round++) {
    const unsigned i = 32 * round + lane, row = i / RANGE_WORDS % 16;
    int range = step * UNIT_RANGES + i % RANGE_WORDS * 2;
    if (WIDTH % COLUMNS || ODD) range = min(range, RANGES - 2 + ODD);
    const T* source = (i / RANGE_WORDS < 16 ? ranges[0] : ranges[1]) + (held(row) * RANGES + range);
    start_copy<4>(slot + CODE_BYTES + 4 * i, source - ((i64)source / 2 & ODD));
  }
#endif
};

// Weights i and i + 4 of a run's `quarter`. The low 8 bits of a bfloat16 count in steps of 2^-133.
// A float16 under the exponent of 1024 reads as that much more than its code.
constexpr unsigned ONES = 0x00010001;
auto pair_of = [&](const unsigned* words, int quarter, int i, unsigned scale, unsigned bias) -> unsigned {
#if MXFP4  // With its exponent at the low end of a wider one, a code reads as 2^-126 or 2^-14 of itself.
  const unsigned both = words[quarter] >> 4 * i;
  const unsigned tiny = (both & 7 * ONES) << (SUBNORMAL ? 6 : 9) | (both & 8 * ONES) << 12;
  return fma_pairs<SUBNORMAL>(SUBNORMAL ? tiny : fma_pairs<false>(tiny, 0x7400 * ONES, 0), scale * ONES, 0);
#else
  constexpr int TOGETHER = BITS <= 4 ? 4 : 16 / BITS;
  unsigned sides[2];
  int selector = 0;
  UNROLL for (int side = 0; side < 2; side++) {
    const int bit = (8 * quarter + i / TOGETHER * TOGETHER + 4 * side) * BITS, word = bit / 32;
    sides[side] = bit % 16 ? FUNNEL(words[word], words[min(word + 1, BITS - 1)], bit % 32) : words[word];
    selector |= ((bit % 32 == 16 ? 0x32 : 0x10) + 0x44 * side) << 8 * side;
  }
  const int left = SUBNORMAL && BITS <= 4 ? i % 2 * BITS : 0;  // bits that need no shifting out
  const unsigned both = (BITS == 4 ? words[quarter] : __byte_perm(sides[0], sides[1], selector)) >> (i % TOGETHER * BITS - left);
  const unsigned mask = ((1 << BITS) - 1 << left) * ONES;
  if (BITS == 16) return both;
  if (!SUBNORMAL) return fma_pairs<false>(fma_pairs<false>(masked_into(both, mask, 0x6400 * ONES), 0x3c00 * ONES, 0xe400 * ONES), scale * ONES, bias * ONES);
  auto times_two_to = [&](int power, unsigned x) -> unsigned { return fma_pairs<true>(x * ONES, (127 + power << 7) * ONES, 0); };
  return fma_pairs<true>(both & mask, times_two_to(133 - 64 - left, scale), times_two_to(-64, bias));
#endif
};

constexpr int LOADED = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1;  // words in one load
struct alignas(4 * LOADED) Words {
  unsigned at[LOADED];
};

auto multiply = [&](const char* slot, int step, const uint4* values) {
  float others[EIGHTS][4] = {};  // with few tokens, one chain of sums would keep the tensor cores waiting
  UNROLL for (int block = 0; block < BLOCKS; block++) {
    Words runs[2][BITS / LOADED];
    unsigned range[2][2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
      const int row = 8 * half + lane / 4;
      UNROLL for (int i = 0; i < BITS / LOADED; i++)
        runs[half][i] = *(const Words*)(slot + slot_byte(row, (4 * block + lane % 4) * 4 * BITS + 4 * LOADED * i));
      int index = (128 * block + lane % 4 * 32) / GROUP_SIZE;
      if (WIDTH % COLUMNS) index = min(index, RANGES - 1 - step * UNIT_RANGES);
#if MXFP4
      const int lead = ((i64)scales + (entered_row + held(row)) * RANGES) & 3;
      const int exponent = ((const unsigned char*)slot)[CODE_BYTES + 4 * row * RANGE_WORDS + lead + index];
      range[half][0] = SUBNORMAL ? min(exponent + 126 - 64, 254) << 7 : to_half(BITS_FLOAT((unsigned)exponent << 23));
#elif BITS < 16
      UNROLL for (int kind = 0; kind < 2; kind++) {
        const int lead = ODD ? ((i64)(kind ? biases : scales) / 2 + (entered_row + held(row)) * RANGES + step * UNIT_RANGES) & 1 : 0;
        range[half][kind] = ((const T*)(slot + CODE_BYTES))[(16 * kind + row) * RANGE_WORDS * 2 + lead + index].bits;
      }
#endif
    }
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      unsigned a[8];
      UNROLL for (int i = 0; i < 8; i++) a[i] = pair_of((const unsigned*)runs[i % 2], quarter, i / 2, range[i % 2][0], range[i % 2][1]);
      UNROLL for (int n = 0; n < EIGHTS; n++) {
        const uint4 b = values[((4 * block + quarter) * TOKENS + (8 * n + lane / 4) % TOKENS) * 4 + lane % 4];
        mma<T::BFLOAT>(totals[n], a[0], a[1], a[2], a[3], b.x, b.y);
        mma<T::BFLOAT>(EIGHTS == 1 ? others[n] : totals[n], a[4], a[5], a[6], a[7], b.z, b.w);
      }
    }
  }
  UNROLL for (int i = 0; i < 4 * (EIGHTS == 1); i++) totals[0][i] += others[0][i];
};
#define ROW_OF(i) (lane / 4 + 8 * (i))
