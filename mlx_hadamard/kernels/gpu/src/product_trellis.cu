// Trellis codes for codec.cu. A unit has 32 rows and 128 columns: the words of their rings that
// those rows read, and then the cells' scales. In each 32 columns, a lane has 4 rows of 8.
// Both float16 halves of a hash meet the same value of x, so the tensor core adds them up.
// In every other word of the rings, neighbouring 16 bytes change places, which shifts the banks.
constexpr int WORD_BYTES = 4 * COLUMNS, CELLS = WIDTH / GROUP_SIZE;

// Each lane remembers the band of one tile.
const int own_tile = min(lane, own_tiles - 1);
const auto own_band = bands + place_of(own_tile) / 2 * 3;
prefetch(output_scales + expert_of(own_tile) * outputs + place_of(own_tile) * TILE);
const unsigned own_start = own_band[0], own_rate = own_band[1] | __clz(own_band[2]) << 8;

constexpr float FACTOR = HASH_SCALE * (MIXED ? MIXING_SCALE : 1.0f);
auto first_row_of = [&](int tile) -> int { return place_of(tile) * TILE; };
auto cells_of = [&](int tile) -> const T* { return cell_scales + (expert_of(tile) * bands_shape[0] + place_of(tile) / 2) * CELLS; };

const unsigned* next_ring;
const T* next_cells;
unsigned needed, starts[WORDS];  // how many words of its rings the tile reads, and where each lies
auto aim_at = [&](int tile) {
  const unsigned words = SHUFFLE(own_rate, tile) & 255, half = place_of(tile) & 1, first = half * words / 2;
  needed = (16 * half + 15) * words / 32 + 2 - first;
  UNROLL for (int i = 0; i < WORDS; i++) starts[i] = opaque(first + i < words ? (first + i) * WIDTH : 0);
  next_ring = weight + (expert_of(tile) * weight_shape[weight_ndim - 2] + SHUFFLE(own_start, tile)) * WIDTH, next_cells = cells_of(tile);
};

const unsigned copied[] = {pinned(16 * lane), pinned(16 * (lane ^ 1)), pinned(WORDS * WORD_BYTES + 4 * lane)};
const unsigned own_column = pinned(4 * lane), own_cell = pinned(2 * min(lane, 2));

auto fetch = [&](char* slot, int step) {
  const unsigned column = WIDTH % COLUMNS ? min(step * COLUMNS + own_column, WIDTH - 4u) : step * COLUMNS + own_column;
  UNROLL for (int i = 0; i < WORDS; i++)
    start_copy<16>(slot + copied[i % 2] + i * WORD_BYTES, next_ring + (column + starts[i]), i < 2 || i < needed);
  const T* scale = next_cells + min(step * COLUMNS / GROUP_SIZE + own_cell, CELLS - 1u);
  start_copy<4>(slot + copied[2], (const void*)((i64)scale & ~3));  // by every lane, which saves a branch
};

unsigned words, spare, mask, bit, lifts[SPAN], odd_cell, read[4 / SPAN][2];
auto enter = [&](int tile) {
  const unsigned rate = SHUFFLE(own_rate, tile);
  words = rate & 255, spare = pinned(rate >> 8), mask = pinned(~0u >> spare), odd_cell = (i64)cells_of(tile) / 2;
  bit = (place_of(tile) & 1) * words % 2 * 16 + lane / 4 * 2 * words;
  UNROLL for (int span = 0; span < 4 / SPAN; span++) {
    const unsigned own = (bit + span * words) / 32;
    UNROLL for (int i = 0; i < 2; i++) read[span][i] = pinned(own * WORD_BYTES + 16 * (lane % 4 * 2 + (i ^ own % 2)));
  }
  // A product drops the bits above a window. It has a pipeline of its own, which a mask has not.
  UNROLL for (int row = 1; row < SPAN; row++) lifts[row] = opaque(1u << (spare - row * words / 2));
};

auto multiply = [&](const char* slot, int step, const uint4* values) {
  const T* scales = (const T*)(slot + WORDS * WORD_BYTES) + (odd_cell + step * COLUMNS / GROUP_SIZE) % 2;
  UNROLL for (int cell = 0; cell < 4; cell++) {
    uint4 low[4 / SPAN][2], high[4 / SPAN][2], b[EIGHTS + 1];  // one funnel shift serves SPAN rows
    UNROLL for (int span = 0; span < 4 / SPAN; span++) {
      UNROLL for (int i = 0; i < 2; i++) {
        const uint4* const word = (const uint4*)(slot + read[span][i]) + 8 * cell;
        low[span][i] = word[0], high[span][1 - i] = word[WORD_BYTES / 16];
      }
    }
    UNROLL for (int n = 0; n < EIGHTS; n++) b[n] = values[(cell * TOKENS + (8 * n + lane / 4) % TOKENS) * 4 + lane % 4];
    if (TOKENS == 1) b[1] = values[16 + 4 * cell + lane % 4];
    float dots[EIGHTS][8] = {};
    UNROLL for (int pair = 0; pair < 4; pair++) {
      unsigned hashes[4][2];
      UNROLL for (int i = 0; i < 8; i++) {
        const int row = i / 2, span = row / SPAN, column = 2 * pair + i % 2;
        const unsigned bits = FUNNEL(((const unsigned*)low[span])[column], ((const unsigned*)high[span])[column], bit + span * words);
        hashes[row][i % 2] = window_hash(row % SPAN ? bits * lifts[row % SPAN] >> spare : bits & mask);
      }
      UNROLL for (int n = 0; n < EIGHTS; n++) {
        const unsigned two = ((const unsigned*)(b + n))[pair];
        const unsigned b0 = TOKENS == 1 ? ((const unsigned*)b)[2 * pair] : __byte_perm(two, 0, 0x1010);
        const unsigned b1 = TOKENS == 1 ? ((const unsigned*)b)[2 * pair + 1] : __byte_perm(two, 0, 0x3232);
        UNROLL for (int row = 0; row < 4; row += 2)
          mma<false>(dots[n] + 2 * row, hashes[row][0], hashes[row + 1][0], hashes[row][1], hashes[row + 1][1], b0, b1);
      }
    }
    const int index = 32 * cell / GROUP_SIZE;
    const float scale = scales[WIDTH % COLUMNS ? min(index, CELLS - 1 - step * COLUMNS / GROUP_SIZE) : index];
    const float* binades = (const float*)(values + LAID_BLOCK - TOKENS) + cell * TOKENS;
    UNROLL for (int n = 0; n < EIGHTS; n++) {
      UNROLL for (int i = 0; i < 8; i++) totals[n][i] += dots[n][i] * (binades[(8 * n + lane % 4 * 2 + i % 2) % TOKENS] * scale);
    }
  }
};
#define ROW_OF(i) (lane / 4 * 4 + (i))
