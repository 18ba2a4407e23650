// Affine weights times a few rows of x. A vector takes 64 columns, of which each side takes 32.
// The vectors have 256 bits: memory is the limit, so wider ones and VNNI gain under 5%.
#include "kernels.h"
#include "wide.h"

#define TOGETHER 2          // rows of W that share the loads of x
#define SHARING 4           // rows of x that share the unpacking of codes
#define AHEAD 1024          // bytes of codes on their way: a processor's own prefetcher stops at each page
#define RANGES_AT_ONCE 128  // are widened, so that the next ones arrive during the arithmetic

INLINE bool fits(const matrix *w) { return w->bits && !w->levels && !w->trellis && w->columns % 64 == 0; }

#ifdef __AVX2__
// Each group of x becomes 16-bit integers, which are 100 times finer than bfloat16. Activations
// that are rounded already meet 4-bit codes as bytes, in half the steps.
typedef struct {
  __m256i_u levels[4];
} block;

INLINE bool in_bytes(const matrix *w) { return w->input && w->bits == 4 && w->input->group % w->group == 0; }
INLINE int codes_in_16_bits(int bits) { return bits <= 4 ? 4 : 2; }

i64 most_packed_rows(const matrix *w) { return !fits(w) ? 0 : in_bytes(w) ? 16 : 8; }

INLINE float step_at(const matrix *w, const float *x, i64 at) {
  const rounding r = in_bytes(w) ? (rounding){.group = w->input->group, .steps = w->input->largest}
                                 : (rounding){.group = w->group, .steps = 32767};
  return group_step(r, x + (at & -r.group));
}

// Returns the sum of the side's values, in steps.
INLINE float lay_out_side(const matrix *w, const float *x, float step, block *to, int side) {
  float sum = 0, inverse = 1 / step;
  int32_t q[32];
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < 32; i++) {
    float whole = round_even(x[i] * inverse);
    q[i] = whole, sum += whole;
  }
  int16_t *halves = (int16_t *)to->levels + 8 * side;
  if (in_bytes(w)) {
    for (int i = 0; i < 16; i++) ((int8_t *)halves)[i] = q[2 * i], ((int8_t *)halves)[32 + i] = q[2 * i + 1];
  } else if (codes_in_16_bits(w->bits) == 4) {
    for (int v = 0; v < 4; v++)
      for (int i = 0; i < 8; i++) halves[16 * v + i] = q[4 * i + v];
  } else {
    for (int v = 0; v < 4; v++)
      for (int i = 0; i < 8; i++) halves[16 * v + i] = q[v / 2 * 16 + 2 * i + v % 2];
  }
  return sum;
}

// Where to load 16 bytes for a side's `part`, without leaving the vector's own codes.
INLINE int source_of(int bits, int side, int part) { return MIN((4 * side + 2 * part) * bits, 8 * bits - 16); }

// For each part, the two bytes that each 16 bits take, and the factor that lifts their codes to the top.
typedef struct {
  __m256i bytes[2], lifts[2];
} spreading;

INLINE spreading spreading_of(const int bits) {
  const int held = codes_in_16_bits(bits);
  uint16_t bytes[2][16] = {0}, lifts[2][16] = {0};
  for (int i = 0; i < 64 / held; i++) {
    const int part = i / 16, side = i / 8 % 2, bit = (32 * side + 16 * part + i % 8 * held) * bits;
    bytes[part][i % 16] = (bit / 8 - source_of(bits, side, part)) * 0x101 + 0x100;
    lifts[part][i % 16] = 1 << (16 - held * bits - bit % 8);
  }
  spreading s;
  memcpy(s.bytes, bytes, sizeof bytes), memcpy(s.lifts, lifts, sizeof lifts);
  return s;
}

// With `bits` of -4, x is in bytes.
INLINE void dots(const uint8_t *codes, const block *x, const spreading *s, const int bits, f32x8 *y) {
  __m256i sum = {0}, whole = bits == 4 || bits == -4 ? *(const __m256i_u *)codes : sum;
  if (bits < 0) {
    const __m256i low = _mm256_set1_epi8(15), even = _mm256_maddubs_epi16(whole & low, x->levels[0]);
    sum = _mm256_add_epi16(even, _mm256_maddubs_epi16(_mm256_srli_epi16(whole, 4) & low, x->levels[1]));
    sum = _mm256_madd_epi16(sum, _mm256_set1_epi16(1));
  }
  const int held = codes_in_16_bits(bits);
#pragma GCC unroll 4
  for (int v = 0; v < 4; v++) {
    if (bits < 0) break;
    const int part = v / held, above = (held - 1 - v % held) * bits;
    if (bits != 4 && v % held == 0) {
      whole = _mm256_loadu2_m128i((const __m128i_u *)(codes + source_of(bits, 1, part)),
                                  (const __m128i_u *)(codes + source_of(bits, 0, part)));
      whole = _mm256_mullo_epi16(_mm256_shuffle_epi8(whole, s->bytes[part]), s->lifts[part]);
    }
    __m256i code = above + bits < 16 ? _mm256_srli_epi16(whole, 16 - above - bits) : whole;
    if (above) code &= _mm256_set1_epi16((1 << bits) - 1);
    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(code, x->levels[v]));
  }
  *y = _mm256_cvtepi32_ps(sum);
}

#define EACH_KIND CASE(-4) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(8)
#else
// Without integer dot products, only 4 bits are read in place. Nibble i of each word is masked where
// it lies, 16^i times too large, and meets an x that has been moved to that lane and divided by 16^i.
typedef struct {
  f32x8 values[8];
} block;
typedef int spreading;

INLINE bool in_bytes(const matrix *w) { return false; }
INLINE spreading spreading_of(int bits) { return 0; }

i64 most_packed_rows(const matrix *w) { return fits(w) && w->bits == 4 ? 4 : 0; }

INLINE float step_at(const matrix *w, const float *x, i64 at) { return 1; }

INLINE float lay_out_side(const matrix *w, const float *x, float step, block *to, int side) {
  const float shrink[8] = {1, 0x1p-4f, 0x1p-8f, 0x1p-12f, 0x1p-16f, 0x1p-20f, 0x1p-24f, 1};
  float sum = 0;
  for (int word = 4 * side; word < 4 * side + 4; word++, x += 8) {
    for (int i = 0; i < 8; i++) to->values[i][word] = x[i] * shrink[i];
    sum += lane_sum((const f32x8 *)x);
  }
  return sum;
}

#define NIBBLE(i) __builtin_convertvector((i32x8)(*q & 15u << 4 * i), f32x8) * x->values[i]
INLINE void dots(const uint8_t *codes, const block *x, const spreading *s, const int bits, f32x8 *y) {
  const u32x8 *q = (const u32x8 *)codes;
  f32x8 top = __builtin_convertvector((i32x8)(*q >> 28), f32x8) * x->values[7];  // clear of the sign bit
  *y = (NIBBLE(0) + NIBBLE(2) + NIBBLE(4) + NIBBLE(6)) + (NIBBLE(1) + NIBBLE(3) + NIBBLE(5) + top);
}

#define EACH_KIND CASE(4)
#endif

// A laid-out row of x is its blocks, then each group's step, then each group's sum. Zeros fill the
// last two up to whole vectors.
INLINE i64 steps_start(const matrix *w) { return w->columns / 64 * sizeof(block) / sizeof(float); }
INLINE i64 padded_groups(const matrix *w) { return ceil_div(w->columns / w->group, 8) * 8; }
INLINE i64 laid_size(const matrix *w) { return steps_start(w) + 2 * padded_groups(w); }

void lay_out_for_packed(const matrix *w, const float *x, i64 rows, float *laid) {
  for (i64 row = 0; row < rows; row++, x += w->columns, laid += laid_size(w)) {
    float *step = laid + steps_start(w), *sum = step + padded_groups(w);
    memset(step, 0, 2 * padded_groups(w) * sizeof(float));
    for (i64 start = 0; start < w->columns; start += w->group, step++, sum++) {
      *step = step_at(w, x, start);
      for (i64 at = start; at < start + w->group; at += 32)
        *sum += *step * lay_out_side(w, x + at, *step, (block *)laid + at / 64, at / 32 % 2);
    }
  }
}

// The scales or biases of `count` rows, with zeros for the last row's last vector to end in.
INLINE void widen_ranges(const matrix *w, const uint8_t *ranges, i64 first, i64 count, i64 groups, float *to) {
  *(f32x8 *)(to + count * groups) = (f32x8){0};
  widen(ranges, w->dtype, first * groups, count * groups, to);
}

#define SIDES(p) ((f32x8){(p)[left], (p)[left], (p)[left], (p)[left], (p)[right], (p)[right], (p)[right], (p)[right]})

// Two rows of W, whose ranges are widened, times `tokens` rows of x. These share the unpacking.
INLINE void pair_dots(const matrix *w, const i64 *own, const float *ranges, i64 room, const float *laid,
                      float *factors, f32x8 (*totals)[TOGETHER], const spreading *s, const int bits,
                      const bool split, const int tokens) {
  const i64 padded = padded_groups(w), vectors = w->columns / 64, size = laid_size(w);
  const i64 bytes = 8 * (bits < 0 ? 4 : bits), halving = w->group / 128;
#pragma GCC unroll 8
  for (int at = 0; at < tokens * TOGETHER; at++) totals[at / TOGETHER][at % TOGETHER] = (f32x8){0};
  for (i64 g = 0; g < padded; g += 8)
#pragma GCC unroll 8
    for (int at = 0; at < tokens * TOGETHER; at++) {
      const float *scales = ranges + at % TOGETHER * 2 * room + g;
      const float *steps = laid + at / TOGETHER * size + steps_start(w) + g;
      *(f32x8 *)(factors + at * padded + g) = *(const f32x8 *)scales * *(const f32x8 *)steps;
      totals[at / TOGETHER][at % TOGETHER] += *(const f32x8 *)(scales + room) * *(const f32x8 *)(steps + padded);
    }
  for (i64 v = 0; v < vectors; v++) {
    const i64 left = split ? 2 * v : v >> halving, right = left + split;  // the sides' groups
#pragma GCC unroll 2
    for (int i = 0; i < TOGETHER; i++) {
      const uint8_t *codes = w->weight + (own[i] * vectors + v) * bytes;
      __builtin_prefetch(codes + AHEAD);
#pragma GCC unroll 4
      for (int t = 0; t < tokens; t++) {
        f32x8 products;
        dots(codes, (const block *)(laid + t * size) + v, s, bits, &products);
        totals[t][i] += products * SIDES(factors + (t * TOGETHER + i) * padded);
      }
    }
  }
}

INLINE void add_dots(const matrix *w, i64 first, i64 count, const float *laid, i64 rows, float *y,
                     const int bits, const bool split) {
  const i64 groups = w->columns / w->group, padded = padded_groups(w);
  const i64 range_bytes = groups * (w->dtype == FLOAT32 ? 4 : 2);
  const i64 batch = ceil_div(RANGES_AT_ONCE, groups), room = batch * groups + 8, size = laid_size(w);
  const spreading s = spreading_of(bits < 0 ? 4 : bits);
  float *ranges = scratch(TASK_SLOT, TOGETHER * (2 * room + SHARING * padded)), *factors = ranges + TOGETHER * 2 * room;
  // The rows that go together lie far apart, so that each is one long run through memory. If `count`
  // is odd, both runs take the middle row.
  const i64 run = ceil_div(count, TOGETHER), apart = count - run;
  for (i64 n = 0, held = batch; n < run; n++, held++) {
    if (held == batch) held = 0;
#pragma GCC unroll 2
    for (int i = 0; i < TOGETHER; i++) {
      const i64 own = first + n + i * apart;
      if (held == 0) {
        widen_ranges(w, w->scales, own, MIN(batch, run - n), groups, ranges + 2 * i * room);
        widen_ranges(w, w->biases, own, MIN(batch, run - n), groups, ranges + (2 * i + 1) * room);
      }
      for (i64 at = (own + 2 * batch) * range_bytes, end = at + range_bytes; at < end; at += 64)
        __builtin_prefetch(w->scales + at), __builtin_prefetch(w->biases + at);
    }
    const i64 own[TOGETHER] = {first + n, first + n + apart};
#define TOKENS(tokens)                                                                                     \
  for (; row + tokens <= rows; row += tokens) {                                                            \
    f32x8 totals[tokens][TOGETHER];                                                                        \
    pair_dots(w, own, ranges + held * groups, room, laid + row * size, factors, totals, &s, bits, split, tokens); \
    _Pragma("GCC unroll 8") for (int at = 0; at < tokens * TOGETHER; at++) {                               \
      const int t = at / TOGETHER, i = at % TOGETHER;                                                      \
      if (n + i * apart >= i * run) y[(row + t) * w->rows + n + i * apart] += lane_sum(totals[t] + i);     \
    }                                                                                                      \
  }
    i64 row = 0;
    TOKENS(SHARING) TOKENS(2) TOKENS(1)
  }
}

void add_packed_dots(const matrix *w, i64 first, i64 count, const float *laid, i64 rows, float *y) {
  switch (in_bytes(w) ? -4 : w->bits) {
#define CASE(bits)                                                            \
  case bits:                                                                  \
    if (w->group == 32) add_dots(w, first, count, laid, rows, y, bits, true); \
    else add_dots(w, first, count, laid, rows, y, bits, false);               \
    break;
    EACH_KIND
  }
}
