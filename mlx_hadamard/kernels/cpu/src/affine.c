// Affine weights times a few rows of x. A vector takes 64 columns, of which each side takes 32.
#include "kernels.h"
#include "wide.h"

#define TOGETHER 2  // rows of W that share the loads of x

INLINE bool fits(const matrix *w) { return w->bits && !w->levels && !w->trellis && w->columns % 64 == 0; }

#ifdef __AVX2__
// Each 32 values of x become 16-bit integers, which are 100 times finer than bfloat16. Activations
// that are rounded already meet 4-bit codes as bytes, in half the steps.
typedef struct {
  __m256i_u levels[4];
  f32x8 steps, sums;
} block;

INLINE bool in_bytes(const matrix *w) { return w->input && w->bits == 4; }
INLINE int codes_in_16_bits(int bits) { return bits <= 4 ? 4 : 2; }

i64 most_packed_rows(const matrix *w) { return !fits(w) ? 0 : in_bytes(w) ? 16 : 6; }

void lay_out_for_packed(const matrix *w, const float *x, i64 size, float *laid) {
  for (i64 at = 0; at < size; at += 32) {
    block *to = (block *)laid + at / 64;
    const int side = at / 32 % 2;
    float step = group_step((rounding){.group = 32, .steps = 32767}, x + at);
    if (in_bytes(w)) step = group_step((rounding){.group = w->input->group, .steps = w->input->largest}, x + at - at % w->input->group);
    float sum = 0, inverse = 1 / step;
    int32_t q[32];
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < 32; i++) {
      float whole = round_even(x[at + i] * inverse);
      q[i] = whole, sum += whole;
    }
    for (int i = 4 * side; i < 4 * side + 4; i++) to->steps[i] = step, to->sums[i] = step * sum / 4;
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
  }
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
  *y = _mm256_cvtepi32_ps(sum) * x->steps;
}

#define EACH_KIND CASE(-4) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(8)
#else
// Without integer dot products, only 4 bits are read in place. Nibble i of each word is masked where
// it lies, 16^i times too large, and meets an x that has been moved to that lane and divided by 16^i.
typedef struct {
  f32x8 values[8], sums;
} block;
typedef int spreading;

INLINE bool in_bytes(const matrix *w) { return false; }
INLINE spreading spreading_of(int bits) { return 0; }

i64 most_packed_rows(const matrix *w) { return fits(w) && w->bits == 4 ? 4 : 0; }

void lay_out_for_packed(const matrix *w, const float *x, i64 size, float *laid) {
  const float shrink[8] = {1, 0x1p-4f, 0x1p-8f, 0x1p-12f, 0x1p-16f, 0x1p-20f, 0x1p-24f, 1};
  for (i64 at = 0; at < size; at += 64, laid += 72)
    for (int word = 0; word < 8; word++) {
      const float *eight = x + at + 8 * word;
      for (int i = 0; i < 8; i++) laid[8 * i + word] = eight[i] * shrink[i];
      laid[64 + word] = lane_sum((const f32x8 *)eight);
    }
}

#define NIBBLE(i) __builtin_convertvector((i32x8)(*q & 15u << 4 * i), f32x8) * x->values[i]
INLINE void dots(const uint8_t *codes, const block *x, const spreading *s, const int bits, f32x8 *y) {
  const u32x8 *q = (const u32x8 *)codes;
  f32x8 top = __builtin_convertvector((i32x8)(*q >> 28), f32x8) * x->values[7];  // clear of the sign bit
  *y = (NIBBLE(0) + NIBBLE(2) + NIBBLE(4) + NIBBLE(6)) + (NIBBLE(1) + NIBBLE(3) + NIBBLE(5) + top);
}

#define EACH_KIND CASE(4)
#endif

#define SIDES(p) ((f32x8){(p)[left], (p)[left], (p)[left], (p)[left], (p)[right], (p)[right], (p)[right], (p)[right]})

INLINE void add_dots(const matrix *w, i64 first, i64 count, const float *laid, i64 rows, float *y,
                     const int bits, const bool split) {
  const i64 groups = w->columns / w->group, vectors = w->columns / 64, bytes = 8 * w->bits;
  const int halving = w->group / 128;
  const spreading s = spreading_of(bits < 0 ? 4 : bits);
  float *scales = scratch(TASK_SLOT, 2 * count * groups), *biases = scales + count * groups;
  widen(w->scales, w->dtype, first * groups, count * groups, scales);
  widen(w->biases, w->dtype, first * groups, count * groups, biases);
  // The rows that go together lie far apart, so that each is one long run through memory.
  const i64 apart = ceil_div(count, TOGETHER);
  for (i64 n = 0; n < apart; n++)
    for (i64 row = 0; row < rows; row++) {
      f32x8 totals[TOGETHER] = {0}, shifts[TOGETHER] = {0};
      const block *x = (const block *)laid + row * vectors;
      for (i64 v = 0; v < vectors; v++, x++) {
        const i64 left = split ? 2 * v : v >> halving, right = left + split;  // the sides' groups
#pragma GCC unroll 2
        for (int i = 0; i < TOGETHER; i++) {
          const i64 own = MIN(n + i * apart, count - 1);
          const uint8_t *codes = w->weight + (first + own) * vectors * bytes + v * 8 * (bits < 0 ? 4 : bits);
          f32x8 products;
          dots(codes, x, &s, bits, &products);
          shifts[i] += x->sums * SIDES(biases + own * groups);
          totals[i] += products * SIDES(scales + own * groups);
        }
      }
#pragma GCC unroll 2
      for (int i = 0; i < TOGETHER; i++) {
        totals[i] += shifts[i];
        if (n + i * apart < count) y[row * w->rows + n + i * apart] += lane_sum(totals + i);
      }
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
