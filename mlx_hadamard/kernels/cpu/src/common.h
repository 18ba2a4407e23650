// Shared by the CPU kernels. Loops are written for the compiler's vectorizer, and the library is
// built once for each instruction set, so only integer dot products name an instruction.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t i64;
typedef float f32x8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t i32x8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef uint32_t u32x8 __attribute__((vector_size(32), aligned(4), may_alias));

// pool.c
typedef void (*task)(const void *job, i64 index);
extern int thread_count;
void parallel(i64 count, task run, const void *job);
// Memory that belongs to this thread, valid until it asks for the same slot again.
enum slot { LAYER_SLOT, OPERATION_SLOT, EXPERT_SLOT, CALLER_SLOT, TASK_SLOT, CODES_SLOT, SLOTS };
float *scratch(enum slot slot, i64 floats);

// blas.c: single-threaded, row-major `c = alpha * op(a) @ op(b) + beta * c`.
void gemm(bool transpose_a, bool transpose_b, i64 m, i64 n, i64 k, float alpha, const float *a,
          i64 lda, const float *b, i64 ldb, float beta, float *c, i64 ldc);

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE float from_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

INLINE uint32_t to_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

// Adding this leaves no fraction bits, so it rounds to even for |x| < 2^22.
#define ROUNDER 12582912.0f
INLINE float round_even(float x) { return (x + ROUNDER) - ROUNDER; }

// exp(x) to about 2 ulp. Zero below -87, finite above 88, and NaN stays NaN.
INLINE float fast_exp(float x) {
  float clamped = x > 88.0f ? 88.0f : x;
  float shifted = clamped * 1.44269504f + ROUNDER;
  float n = shifted - ROUNDER;
  float r = (clamped - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts
  float p = 1.0f / 720;
  p = p * r + 1.0f / 120;
  p = p * r + 1.0f / 24;
  p = p * r + 1.0f / 6;
  p = p * r + 0.5f;
  p = p * r + 1.0f;
  p = p * r + 1.0f;
  return x < -87.0f ? 0.0f : p * from_bits((to_bits(shifted) + 127) << 23);
}

INLINE float sigmoid(float x) { return 1 / (1 + fast_exp(-x)); }

INLINE float row_max(const float *x, i64 n) {
  float top = x[0];
#pragma omp simd reduction(max : top)
  for (i64 i = 0; i < n; i++) top = x[i] > top ? x[i] : top;
  return top;
}

INLINE float dot(const float *a, const float *b, i64 n) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (i64 i = 0; i < n; i++) sum += a[i] * b[i];
  return sum;
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (i32x8){__VA_ARGS__})
#endif

INLINE float lane_sum(const f32x8 *lanes) {
  typedef float f32x4 __attribute__((vector_size(16), aligned(4), may_alias));
  f32x4 v = ((const f32x4 *)lanes)[0] + ((const f32x4 *)lanes)[1];
  return (v[0] + v[1]) + (v[2] + v[3]);
}
