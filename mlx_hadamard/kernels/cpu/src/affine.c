// Affine or MXFP4 weights times a few rows of x.
#include "affine.h"

#define TOGETHER 2          // rows of W that share the loads of x
#define SHARING 4           // rows of x that share the unpacking of codes
#define AHEAD 2048          // bytes of codes on their way: a processor's own prefetcher stops at each page
#define RANGES_AT_ONCE 128  // are widened, so that the next ones arrive during the arithmetic

i64 most_packed_rows(const matrix *w) { return most_rows(w); }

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

// The scales and biases of `n` groups, with zeros for the last row's last vector to end in.
INLINE void widen_ranges(const matrix *w, i64 first, i64 n, float *restrict scales, float *biases, const int kind) {
  *(f32x8 *)(scales + n) = *(f32x8 *)(biases + n) = (f32x8){0};
  if (kind == MXFP4)  // powers of two, over the 512 in its levels
    for (i64 i = 0; i < n; i++) scales[i] = from_bits((uint32_t)MAX(w->scales[first + i] - 9, 0) << 23);
  else widen(w->scales, w->dtype, first, n, scales), widen(w->biases, w->dtype, first, n, biases);
}

// Two rows of W, whose ranges are widened, times `tokens` rows of x. These share the unpacking.
INLINE void pair_dots(const matrix *w, const i64 *own, const float *ranges, i64 room, const float *laid,
                      float *factors, f32x8 (*totals)[TOGETHER], const spreading *s, const int kind,
                      const bool split, const int tokens) {
  const i64 padded = padded_groups(w), vectors = w->columns / 64, size = laid_size(w);
  const i64 bytes = 8 * bits_of(kind), halving = w->group / 128;
#pragma GCC unroll 8
  for (int at = 0; at < tokens * TOGETHER; at++) totals[at / TOGETHER][at % TOGETHER] = (f32x8){0};
  for (i64 g = 0; g < padded; g += 8)
#pragma GCC unroll 8
    for (int at = 0; at < tokens * TOGETHER; at++) {
      const float *scales = ranges + at % TOGETHER * 2 * room + g;
      const float *steps = laid + at / TOGETHER * size + steps_start(w) + g;
      *(f32x8 *)(factors + at * padded + g) = *(const f32x8 *)scales * *(const f32x8 *)steps;
      if (kind == MXFP4) continue;  // it has no biases
      totals[at / TOGETHER][at % TOGETHER] += *(const f32x8 *)(scales + room) * *(const f32x8 *)(steps + padded);
    }
  products sums[SHARING][TOGETHER];
#pragma GCC unroll 8
  for (int at = 0; at < tokens * TOGETHER; at += ABREAST) {
    const f32x8 *total = totals[at / TOGETHER] + at % TOGETHER;
    sums[at / TOGETHER][at % TOGETHER] = (products)JOINED(total[0], total[1]);
  }
  for (i64 v = 0; v < vectors; v++) {
    const i64 left = split ? 2 * v : v >> halving;  // the first side's group
    const uint8_t *codes[TOGETHER];
#pragma GCC unroll 2
    for (int i = 0; i < TOGETHER; i++) {
      codes[i] = w->weight + (own[i] * vectors + v) * bytes;
      __builtin_prefetch(codes[i] + AHEAD);
    }
#pragma GCC unroll 2
    for (int i = 0; i < TOGETHER; i += ABREAST)
#pragma GCC unroll 4
      for (int t = 0; t < tokens; t++) {
        const float *f = factors + (t * TOGETHER + i) * padded + left;
        products unscaled;
        dots(codes + i, (const block *)(laid + t * size) + v, s, kind, &unscaled);
        sums[t][i] += unscaled * (products)JOINED(SIDES(f[0], f[split]), SIDES(f[padded], f[padded + split]));
      }
  }
#pragma GCC unroll 8
  for (int at = 0; at < tokens * TOGETHER; at++)
    totals[at / TOGETHER][at % TOGETHER] = ROW_OF(sums[at / TOGETHER][at % TOGETHER / ABREAST * ABREAST], at % ABREAST);
}

INLINE void add_dots(const matrix *w, i64 first, i64 count, const float *laid, i64 rows, float *y,
                     const int kind, const bool split) {
  const i64 groups = w->columns / w->group, padded = padded_groups(w);
  const i64 range_bytes = groups * (kind == MXFP4 ? 1 : w->dtype == FLOAT32 ? 4 : 2);
  const i64 batch = ceil_div(RANGES_AT_ONCE, groups), room = batch * groups + 8, size = laid_size(w);
  const spreading s = spreading_of(bits_of(kind));
  float *ranges = scratch(TASK_SLOT, TOGETHER * (2 * room + SHARING * padded)), *factors = ranges + TOGETHER * 2 * room;
  // The rows that go together lie far apart, so that each is one long run through memory. If `count`
  // is odd, both runs take the middle row.
  const i64 run = ceil_div(count, TOGETHER), apart = count - run;
  for (i64 n = 0, held = batch; n < run; n++, held++) {
    if (held == batch) held = 0;
#pragma GCC unroll 2
    for (int i = 0; i < TOGETHER; i++) {
      const i64 own = first + n + i * apart;
      float *scales = ranges + 2 * i * room;
      if (held == 0) widen_ranges(w, own * groups, MIN(batch, run - n) * groups, scales, scales + room, kind);
      for (i64 at = (own + 2 * batch) * range_bytes, end = at + range_bytes; at < end; at += 64) {
        __builtin_prefetch(w->scales + at);
        if (kind != MXFP4) __builtin_prefetch(w->biases + at);
      }
    }
    const i64 own[TOGETHER] = {first + n, first + n + apart};
#define TOKENS(tokens)                                                                                     \
  for (; row + tokens <= rows; row += tokens) {                                                            \
    f32x8 totals[tokens][TOGETHER];                                                                        \
    pair_dots(w, own, ranges + held * groups, room, laid + row * size, factors, totals, &s, kind, split, tokens); \
    _Pragma("GCC unroll 8") for (int at = 0; at < tokens * TOGETHER; at++) {                               \
      const int t = at / TOGETHER, i = at % TOGETHER;                                                      \
      if (n + i * apart >= i * run) y[(row + t) * w->rows + n + i * apart] += lane_sum(totals[t] + i);     \
    }                                                                                                      \
  }
    i64 row = 0;
    TOKENS(SHARING) TOKENS(2) TOKENS(1)
  }
}

void add_packed_dots(const matrix *shared, i64 first, i64 count, const float *laid, i64 rows, float *y) {
  const matrix copy = *shared, *w = &copy;  // no store can reach it, so its sizes are worked out once
  switch (w->levels ? MXFP4 : in_bytes(w) ? X_IN_BYTES : w->bits) {
#define CASE(kind)                                                                             \
  case kind:                                                                                   \
    if (w->group == 32 || kind == MXFP4) add_dots(w, first, count, laid, rows, y, kind, true); \
    else add_dots(w, first, count, laid, rows, y, kind, false);                                \
    break;
    EACH_KIND
  }
}
