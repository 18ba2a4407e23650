// Affine codes for product.cu, or with BITS of 16 dense weights. A unit has 16 rows, in blocks of
// 128 columns, and then their scales and biases. In a block, a lane has 32 codes from each of 2 rows.
constexpr int BLOCKS = COLUMNS / 128, BLOCK_BYTES = 256 * BITS + 64;  // spare bytes shift the banks
constexpr int ROW_BYTES = WIDTH * BITS / 8, PIECE = ROW_BYTES % 16 == 0 ? 16 : ROW_BYTES % 8 == 0 ? 8 : 4;
const i64 first_row = expert * outputs + first_tile * TILE;
const int last_row = outputs - 1 - first_tile * TILE;
const char* const codes = (const char*)weight + first_row * ROW_BYTES;

#if BITS < 16  // Copies take whole words, so a row's first scale may be the second in its slot.
constexpr int RANGES = WIDTH / GROUP_SIZE, UNIT_RANGES = COLUMNS / GROUP_SIZE;
constexpr bool ODD = RANGES % 2 || UNIT_RANGES % 2;
constexpr int RANGE_WORDS = UNIT_RANGES / 2 + ODD;
const T* const ranges[] = {scales + first_row * RANGES, biases + first_row * RANGES};
#endif

auto fetch = [&](char* slot, int tile, int step) {
  constexpr int PIECES = COLUMNS * BITS / 8 / PIECE;  // of a row
  UNROLL for (int round = 0; round < PIECES / 2; round++) {
    const unsigned i = 32 * round + lane, row = i / PIECES, byte = i % PIECES * PIECE;
    unsigned from = step * (PIECES * PIECE) + byte;
    if (WIDTH % COLUMNS) from = min(from, (unsigned)(ROW_BYTES - PIECE));
    char* target = slot + byte / (16 * BITS) * BLOCK_BYTES + row * (16 * BITS) + byte % (16 * BITS);
    start_copy<PIECE>(target, codes + ((unsigned)min(tile * TILE + (int)row, last_row) * ROW_BYTES + from));
  }
#if BITS < 16
  UNROLL for (int round = 0; round < RANGE_WORDS; round++) {
    const unsigned i = 32 * round + lane, row = i / RANGE_WORDS % 16;
    int range = step * UNIT_RANGES + i % RANGE_WORDS * 2;
    if (WIDTH % COLUMNS || ODD) range = min(range, RANGES - 1);
    const T* source = i / RANGE_WORDS < 16 ? ranges[0] : ranges[1];
    source += (unsigned)(min(tile * TILE + (int)row, last_row) * RANGES + range);
    start_copy<4>(slot + BLOCKS * BLOCK_BYTES + 4 * i, source - ((i64)source / 2 & 1));
  }
#endif
};

// Weights i and i + 4 of a run's `quarter`. A code under the exponent of 128, or of 1024 in
// float16, reads as that much more than itself.
auto pair_of = [&](const unsigned* words, int quarter, int i, unsigned scale, unsigned bias) -> unsigned {
  constexpr unsigned ONES = 0x00010001, ONE = T::BFLOAT ? 0x3f80 : 0x3c00, BASE = T::BFLOAT ? 0x4300 : 0x6400;
  constexpr int TOGETHER = BITS <= 4 ? 4 : 16 / BITS, HELD = T::BFLOAT && BITS == 8 ? 7 : BITS;
  unsigned sides[2];
  int selector = 0;
  UNROLL for (int side = 0; side < 2; side++) {
    const int bit = (8 * quarter + i / TOGETHER * TOGETHER + 4 * side) * BITS, word = bit / 32;
    sides[side] = bit % 16 ? FUNNEL(words[word], words[min(word + 1, BITS - 1)], bit % 32) : words[word];
    selector |= ((bit % 32 == 16 ? 0x32 : 0x10) + 0x44 * side) << 8 * side;
  }
  const unsigned both = (BITS == 4 ? words[quarter] : __byte_perm(sides[0], sides[1], selector)) >> i % TOGETHER * BITS;
  if (BITS == 16) return both;
  const unsigned raised = masked_into(both, ((1 << HELD) - 1) * ONES, BASE * ONES);
  const unsigned excess = (HELD < BITS ? ~both >> 7 & ONES : ONES) * (BASE | 0x8000);
  return fma_pairs<T::BFLOAT>(fma_pairs<T::BFLOAT>(raised, ONE * ONES, excess), scale * ONES, bias * ONES);
};

struct alignas(BITS % 4 == 0 ? 16 : BITS % 2 == 0 ? 8 : 4) Run {
  unsigned words[BITS];
};

auto multiply = [&](const char* slot, int tile, int step, const uint4* values) {
  UNROLL for (int block = 0; block < BLOCKS; block++) {
    Run runs[2];
    unsigned range[2][2] = {};
    UNROLL for (int half = 0; half < 2; half++) {
      runs[half] = ((const Run*)(slot + block * BLOCK_BYTES))[32 * half + lane];
#if BITS < 16
      const int row = 8 * half + lane / 4;
      int index = (128 * block + lane % 4 * 32) / GROUP_SIZE;
      if (WIDTH % COLUMNS) index = min(index, RANGES - 1 - step * UNIT_RANGES);
      UNROLL for (int kind = 0; kind < 2; kind++) {
        const int lead = ODD ? ((i64)ranges[kind] / 2 + min(tile * TILE + row, last_row) * RANGES + step * UNIT_RANGES) & 1 : 0;
        range[half][kind] = ((const T*)(slot + BLOCKS * BLOCK_BYTES))[(16 * kind + row) * RANGE_WORDS * 2 + lead + index].bits;
      }
#endif
    }
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      unsigned a[8];
      UNROLL for (int i = 0; i < 8; i++) a[i] = pair_of(runs[i % 2].words, quarter, i / 2, range[i % 2][0], range[i % 2][1]);
      UNROLL for (int n = 0; n < EIGHTS; n++) {
        const uint4 b = values[((4 * block + quarter) * TOKENS + (8 * n + lane / 4) % TOKENS) * 4 + lane % 4];
        mma<T::BFLOAT>(totals[n], a[0], a[1], a[2], a[3], b.x, b.y);
        mma<T::BFLOAT>(totals[n], a[4], a[5], a[6], a[7], b.z, b.w);
      }
    }
  }
};
#define ROW_OF(i) (lane / 4 + 8 * (i))
