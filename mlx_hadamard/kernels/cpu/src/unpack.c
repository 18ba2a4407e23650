// Rows of a stored matrix, as floats.
#include "kernels.h"
#include "wide.h"

void widen(const uint8_t *source, enum dtype dtype, i64 start, i64 n, float *restrict y) {
  const uint16_t *half = (const uint16_t *)source + start;
  switch (dtype) {
    case FLOAT32:
      memcpy(y, (const float *)source + start, n * sizeof(float));
      break;
    case BFLOAT16:
      for (i64 i = 0; i < n; i++) y[i] = from_bits((uint32_t)half[i] << 16);
      break;
    case FLOAT16:
#ifdef __F16C__
      for (; n >= LANES; n -= LANES, half += LANES, y += LANES) *(wide *)y = from_halves(half);
#endif
      for (i64 i = 0; i < n; i++) {
        uint32_t rest = half[i] & 0x7fff;  // subnormals go by way of an integer: no slow arithmetic
        uint32_t normal = (rest << 13) + (rest >= 0x7c00 ? 0x70000000 : 0x38000000);
        uint32_t magnitude = rest < 0x400 ? to_bits((int32_t)rest * 0x1p-24f) : normal;
        y[i] = from_bits(magnitude | (uint32_t)(half[i] & 0x8000) << 16);
      }
  }
}

// Codes are a little-endian bit stream, so eight of them fill `bits` whole bytes.
INLINE void unpack_groups(const uint8_t *codes, const float *scales, const float *biases,
                          i64 groups, i64 group, float *y, const int bits) {
  const u32x8 lane = {0, 1, 2, 3, 4, 5, 6, 7};
  for (i64 g = 0; g < groups; g++)
    for (i64 i = 0; i < group; i += 8, codes += bits, y += 8) {
      uint32_t low = 0, high = 0;
      u32x8 q;
      if (bits <= 4) {
        for (int b = 0; b < bits; b++) low |= (uint32_t)codes[b] << 8 * b;
        q = ((u32x8){0} + low) >> lane * bits;
      } else {
        memcpy(&low, codes, 4);
        memcpy(&high, codes + bits - 4, 4);
        const u32x8 upper = (u32x8)(lane > 3);
        q = ((low & ~upper) | (high & upper)) >> (lane * bits - (upper & 8 * (bits - 4)));
      }
      q &= (1 << bits) - 1;
      *(f32x8 *)y = __builtin_convertvector((i32x8)q, f32x8) * scales[g] + biases[g];
    }
}

// Eight codes of a sign, two bits of exponent and one of mantissa.
INLINE f32x8 four_bit_levels(const uint8_t *codes) {
  uint32_t word;
  memcpy(&word, codes, sizeof word);
  const u32x8 q = ((u32x8){0} + word) >> (u32x8){0, 4, 8, 12, 16, 20, 24, 28}, size = q & 7;
  const u32x8 half = (u32x8)(size == 1) & to_bits(0.5f), normal = (size << 22) + to_bits(0.5f);
  return (f32x8)(((u32x8)(size > 1) & normal) | half | (q & 8) << 28);
}

static void unpack_minifloats(const matrix *w, i64 first_group, i64 groups, float *restrict y) {
  const uint8_t *codes = w->weight + first_group * w->group * w->bits / 8;
  for (i64 g = first_group; g < first_group + groups; g++) {
    const float scale = w->scale_values[w->scales[g]];
    if (w->bits == 4)
      for (i64 i = 0; i < w->group; i += 8, codes += 4, y += 8) *(f32x8 *)y = scale * four_bit_levels(codes);
    else
      for (i64 i = 0; i < w->group; i++) *y++ = scale * w->levels[*codes++];
  }
}

const float *unpack(const matrix *w, i64 first, i64 count) {
  i64 start = first * w->columns, size = count * w->columns;
  if (w->bits == 0 && w->dtype == FLOAT32) return (const float *)w->weight + start;
  i64 groups = w->bits ? size / w->group : 0;
  float *y = scratch(TASK_SLOT, size + 2 * groups), *scales = y + size, *biases = scales + groups;
  if (w->bits == 0) {
    widen(w->weight, w->dtype, start, size, y);
  } else if (w->levels) {
    unpack_minifloats(w, start / w->group, groups, y);
  } else {
    widen(w->scales, w->dtype, start / w->group, groups, scales);
    widen(w->biases, w->dtype, start / w->group, groups, biases);
    const uint8_t *codes = w->weight + start * w->bits / 8;
    switch (w->bits) {
#define WIDTH(bits) \
  case bits: unpack_groups(codes, scales, biases, groups, w->group, y, bits); break;
      WIDTH(2) WIDTH(3) WIDTH(4) WIDTH(5) WIDTH(6) WIDTH(8)
    }
  }
  return y;
}
