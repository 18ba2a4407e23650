// The products of 64 columns of affine or MXFP4 codes, of which each side of 256 bits takes 32.
#pragma once

#include "kernels.h"
#include "wide.h"

// A kind of product is the bits of affine codes, or one of these. Both have 4 bits.
enum { X_IN_BYTES = -1, MXFP4 = -2 };
INLINE int bits_of(int kind) { return kind < 0 ? 4 : kind; }

INLINE bool is_mxfp4(const matrix *w) { return w->levels && w->bits == 4 && w->group == 32; }
INLINE bool fits(const matrix *w) { return w->bits && (!w->levels || is_mxfp4(w)) && w->columns % 64 == 0; }

// AVX-512 takes two rows of W abreast, each in 256 bits, so that any multiple of 64 columns serves.
#ifdef __AVX512F__
#define ABREAST 2
#define VECTOR(operation) _mm512_##operation
#define JOINED(a, b) _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)(a)), (__m256i)(b), 1)
#define REPEATED(a) _mm512_broadcast_i64x4(a)
#define ROW_OF(v, i) ((i) ? _mm512_extractf32x8_ps(v, 1) : _mm512_castps512_ps256(v))
typedef wide products;
#else
#define ABREAST 1
#define VECTOR(operation) _mm256_##operation
#define JOINED(a, b) (a)
#define REPEATED(a) (a)
#define ROW_OF(v, i) (v)
typedef f32x8 products;
#endif

#ifdef __AVX2__
// Each group of x becomes 16-bit integers, which are 100 times finer than bfloat16. Activations
// that are rounded already meet 4-bit codes as bytes, in half the steps.
typedef struct {
  __m256i_u levels[4];
} block;
typedef __typeof__(VECTOR(set1_epi16)(0)) integers;

INLINE bool in_bytes(const matrix *w) {
  return w->input && w->bits == 4 && !w->levels && w->input->group % w->group == 0;
}
INLINE int codes_in_16_bits(int bits) { return bits <= 4 ? 4 : 2; }

INLINE i64 most_rows(const matrix *w) { return !fits(w) ? 0 : in_bytes(w) ? 16 : 8; }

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

// The level of the code that each 16 bits have from bit `at` on, times 512.
INLINE integers mxfp4_levels(integers whole, const int at) {
  const __m128i doubled = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
  const integers moved = at > 8 ? VECTOR(srli_epi16)(whole, at - 8) : VECTOR(slli_epi16)(whole, 8 - at);
  return VECTOR(shuffle_epi8)(REPEATED(_mm256_broadcastsi128_si256(doubled)), moved & VECTOR(set1_epi16)(0x0F00));
}

INLINE __m256i part_of(const uint8_t *codes, const int bits, const int part) {
  if (bits == 4) return *(const __m256i_u *)codes;
  return _mm256_loadu2_m128i((const __m128i_u *)(codes + source_of(bits, 1, part)),
                             (const __m128i_u *)(codes + source_of(bits, 0, part)));
}

// `codes` has a pointer for each row abreast.
INLINE void dots(const uint8_t **codes, const block *x, const spreading *s, const int kind, products *y) {
  const int bits = bits_of(kind), held = codes_in_16_bits(bits), vectors = kind == X_IN_BYTES ? 2 : 4;
  integers sum = {0}, whole;
#pragma GCC unroll 4
  for (int v = 0; v < vectors; v++) {
    const int part = v / held, above = (held - 1 - v % held) * bits;
    const integers levels = REPEATED(x->levels[v]);
    if (v % held == 0) {
      whole = JOINED(part_of(codes[0], bits, part), part_of(codes[1], bits, part));
      if (bits != 4)
        whole = VECTOR(mullo_epi16)(VECTOR(shuffle_epi8)(whole, REPEATED(s->bytes[part])), REPEATED(s->lifts[part]));
    }
    integers code = above + bits < 16 ? VECTOR(srli_epi16)(whole, 16 - above - bits) : whole;
    if (kind == X_IN_BYTES) {
      sum = VECTOR(add_epi16)(sum, VECTOR(maddubs_epi16)(code & VECTOR(set1_epi8)(15), levels));
      continue;
    }
    if (above) code &= VECTOR(set1_epi16)((1 << bits) - 1);
    if (kind == MXFP4) code = mxfp4_levels(whole, 4 * v);
    sum = VECTOR(add_epi32)(sum, VECTOR(madd_epi16)(code, levels));
  }
  *y = VECTOR(cvtepi32_ps)(kind == X_IN_BYTES ? VECTOR(madd_epi16)(sum, VECTOR(set1_epi16)(1)) : sum);
}

// Left to itself, GCC would build this in memory, and stall on reading it back.
#define SIDES(left, right) _mm256_blend_ps(_mm256_set1_ps(left), _mm256_set1_ps(right), 0xF0)

#define EACH_KIND CASE(X_IN_BYTES) CASE(MXFP4) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(8)
#else
// Without integer dot products, only 4 bits are read in place. Nibble i of each word is masked where
// it lies, 16^i times too large, and meets an x that has been moved to that lane and divided by 16^i.
typedef struct {
  f32x8 values[8];
} block;
typedef int spreading;

INLINE bool in_bytes(const matrix *w) { return false; }
INLINE spreading spreading_of(int bits) { return 0; }

INLINE i64 most_rows(const matrix *w) { return fits(w) && w->bits == 4 && !w->levels ? 4 : 0; }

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
INLINE void dots(const uint8_t **codes, const block *x, const spreading *s, const int kind, products *y) {
  const u32x8 *q = (const u32x8 *)*codes;
  f32x8 top = __builtin_convertvector((i32x8)(*q >> 28), f32x8) * x->values[7];  // clear of the sign bit
  *y = (NIBBLE(0) + NIBBLE(2) + NIBBLE(4) + NIBBLE(6)) + (NIBBLE(1) + NIBBLE(3) + NIBBLE(5) + top);
}

#define SIDES(left, right) ((f32x8){left, left, left, left, right, right, right, right})
#define EACH_KIND CASE(4)
#endif
