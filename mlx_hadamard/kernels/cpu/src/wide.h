// The widest vectors of the instruction set that is being built.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "common.h"

#ifdef __AVX512F__
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float wide __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t wide_bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE wide smaller(wide a, wide b) {
#ifdef __AVX512F__
  return _mm512_min_ps(a, b);
#elif defined(__AVX__)
  return _mm256_min_ps(a, b);
#elif defined(__x86_64__)
  return _mm_min_ps(a, b);
#else
  wide_bits first = (wide_bits)(a < b);
  return (wide)(((wide_bits)a & first) | ((wide_bits)b & ~first));
#endif
}

INLINE wide permuted(wide v, wide_bits lanes) {
#ifdef __clang__
  wide result;
  for (int i = 0; i < LANES; i++) result[i] = v[lanes[i]];
  return result;
#else
  return __builtin_shuffle(v, lanes);
#endif
}

INLINE float wide_sum(wide v) {
#ifdef __AVX512F__
  return _mm512_reduce_add_ps(v);
#elif defined(__AVX__)
  return lane_sum((const f32x8 *)&v);
#else
  return (v[0] + v[2]) + (v[1] + v[3]);
#endif
}

// On x86, a count for each lane is quicker than one count for all.
INLINE wide_bits shifted(wide_bits bits, uint32_t count) {
#ifdef __AVX512F__
  return (wide_bits)_mm512_srlv_epi32((__m512i)bits, _mm512_set1_epi32(count));
#elif defined(__AVX2__)
  return (wide_bits)_mm256_srlv_epi32((__m256i)bits, _mm256_set1_epi32(count));
#else
  return bits >> count;
#endif
}

// 32 bits of `high` and `low` side by side, from bit `count` on.
INLINE wide_bits funnel(wide_bits low, wide_bits high, uint32_t count) {
#ifdef __AVX512F__
  return shifted(low, count) | (wide_bits)_mm512_sllv_epi32((__m512i)high, _mm512_set1_epi32(32 - count));
#elif defined(__AVX2__)
  return shifted(low, count) | (wide_bits)_mm256_sllv_epi32((__m256i)high, _mm256_set1_epi32(32 - count));
#else
  return low >> count | high << 1 << (31 - count);
#endif
}

#ifdef __F16C__
// Each four lanes get the sums of two pairs of `a`, and then of two pairs of `b`.
INLINE wide pair_sums(wide a, wide b) {
#ifdef __AVX512F__
  return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xDD);
#else
  return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
#endif
}

INLINE wide from_halves(const uint16_t *halves) {
#ifdef __AVX512F__
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i_u *)halves));
#else
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)halves));
#endif
}
#endif
