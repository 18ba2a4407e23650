// Trellis codes for product.cu. In a unit of 32 rows and 32 columns, a lane has 4 rows of 8 columns.
// Both float16 halves of a hash meet the same value of x, so the tensor core adds them up.
struct Unit {
  uint4 low[4 / SPAN][2], high[4 / SPAN][2];  // one funnel shift serves SPAN rows
  unsigned words, mask, bit;
  T scale;
};
const unsigned* const codes = weight + expert * weight_shape[1] * WIDTH + 8 * (lane % 4);
const auto cells = cell_scales + expert * bands_shape[0] * (WIDTH / GROUP_SIZE);

int known_tile = -1;
unsigned ring_start, ring_words, ring_mask;
auto first_bit = [&](int tile) -> unsigned {
  if (tile != known_tile) {
    const auto band = bands + tile / 2 * 3;
    known_tile = tile, ring_start = band[0], ring_words = band[1], ring_mask = band[2];
  }
  return (tile % 2 * 16 + lane / 4 * 2) * ring_words;
};

auto announce = [&](int tile, int step) {
  const unsigned word = first_bit(tile) / 32 + (lane / 4 == 7);
  prefetch(codes + (i64)(ring_start + (word == ring_words ? 0 : word)) * WIDTH + 32 * step);
};

auto fetch = [&](Unit& unit, int tile, int step) {
  unit.bit = first_bit(tile), unit.words = ring_words, unit.mask = ring_mask;
  UNROLL for (int span = 0; span < 4 / SPAN; span++) {
    const unsigned word = (unit.bit + span * ring_words) / 32, next = word + 1 == ring_words ? 0 : word + 1;
    UNROLL for (int i = 0; i < 2; i++) {
      unit.low[span][i] = ((const uint4*)(codes + (i64)(ring_start + word) * WIDTH + 32 * step))[i];
      unit.high[span][i] = ((const uint4*)(codes + (i64)(ring_start + next) * WIDTH + 32 * step))[i];
    }
  }
  unit.scale = cells[tile / 2 * (WIDTH / GROUP_SIZE) + step / (GROUP_SIZE / 32)];
};

auto multiply = [&](const Unit& unit, int step) {
  uint4 values[EIGHTS];
  UNROLL for (int n = 0; n < EIGHTS; n++)
    values[n] = laid[(step * TOKENS + (8 * n + lane / 4) % TOKENS) * 4 + lane % 4];
  float dots[EIGHTS][8] = {};
  UNROLL for (int pair = 0; pair < 4; pair++) {
    unsigned hashes[4][2];
    UNROLL for (int i = 0; i < 8; i++) {
      const int row = i / 2, span = row / SPAN, column = 2 * pair + i % 2;
      const unsigned *low = (const unsigned*)unit.low[span], *high = (const unsigned*)unit.high[span];
      const unsigned bits = FUNNEL(low[column], high[column], unit.bit + span * unit.words);
      hashes[row][i % 2] = window_hash(bits >> row % SPAN * unit.words / 2 & unit.mask);
    }
    UNROLL for (int n = 0; n < EIGHTS; n++) {
      const unsigned two = ((const unsigned*)(values + n))[pair];
      const unsigned b0 = __byte_perm(two, 0, 0x1010), b1 = __byte_perm(two, 0, 0x3232);
      UNROLL for (int row = 0; row < 4; row += 2)
        mma<false>(dots[n] + 2 * row, hashes[row][0], hashes[row + 1][0], hashes[row][1], hashes[row + 1][1], b0, b1);
    }
  }
  const float* binades = (const float*)(laid + WIDTH / 8 * TOKENS) + step * TOKENS;
  UNROLL for (int n = 0; n < EIGHTS; n++) {
    UNROLL for (int i = 0; i < 8; i++)
      totals[n][i] += dots[n][i] * (binades[(8 * n + lane % 4 * 2 + i % 2) % TOKENS] * (float)unit.scale);
  }
};
#define ROW_OF(i) (lane / 4 * 4 + (i))
