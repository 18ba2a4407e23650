// Functions for both dialects. A warp, which Metal calls a SIMD group, has 32 threads.
#define SILU 1
#define GELU 2
#define GELU_TANH 3
#define RMS_NORM 1
#define LAYER_NORM 2

FUNCTION float larger(float a, float b) { return a > b ? a : b; }

FUNCTION float warp_sum(float value) {
  UNROLL for (int mask = 16; mask > 0; mask /= 2) value += SHUFFLE_XOR(value, mask);
  return value;
}

template <int WARPS>
FUNCTION float group_sum(float value, SHARED_POINTER float* partial, int t) {
  value = warp_sum(value);
  if (WARPS == 1) return value;
  if (t % 32 == 0) partial[t / 32] = value;
  BARRIER();
  return warp_sum(t % 32 < WARPS ? partial[t % 32] : 0.0f);
}

// x / (1 + exp(-u)). Both GELUs avoid tanh, which Metal's fast math turns into NaN above 10.
FUNCTION float logistic_times(float x, float u) {
  return u < -80.0f ? 0.0f : DIVIDE(x, 1.0f + EXP(-u));
}

template <int KIND>
FUNCTION float activate(float x) {
  if (KIND == SILU) return logistic_times(x, x);
  if (KIND == GELU_TANH) return logistic_times(x, x * (1.59576912f + 0.07135482f * x * x));
  // Metal has no erf. This is Abramowitz and Stegun's 7.1.26, with an absolute error of 1e-7.
  float s = DIVIDE(1.0f, 1.0f + 0.23164189f * (x < 0.0f ? -x : x));
  float p = (((0.530702715f * s - 0.726576014f) * s + 0.710706871f) * s - 0.142248368f) * s;
  float tail = (p + 0.127414796f) * s * EXP(-0.5f * x * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// gpt-oss's gate.
FUNCTION float clamped(float gate, float up, float slope, float limit) {
  gate = -larger(-gate, -limit);
  return logistic_times(gate, slope * gate) * (1.0f - larger(-larger(up, -limit), -limit));
}

template <int N>
FUNCTION void butterflies(PRIVATE float* v) {
  UNROLL for (int gap = 1; gap < N; gap *= 2) {
    UNROLL for (int i = 0; i < N; i++) {
      if (i & gap) continue;
      float a = v[i], b = v[i + gap];
      v[i] = a + b;
      v[i + gap] = a - b;
    }
  }
}

// The unnormalized Hadamard transform of each LENGTH values, where v[item] of thread t holds the
// 8 values from `8 * (item * COUNT + t)`. Three stages run in registers, and five between the lanes
// of a warp. Any more run between warps through shared memory, and last between a thread's items.
template <int LENGTH, int COUNT, int MANY>
FUNCTION void hadamard(PRIVATE float (*v)[8], SHARED_POINTER float* exchange, int t) {
  constexpr int SHARING = LENGTH / 8 < COUNT ? LENGTH / 8 : COUNT;  // threads that share a block
  constexpr int WARPS = SHARING > 32 ? SHARING / 32 : 1;
  UNROLL for (int item = 0; item < MANY; item++) {
    butterflies<8>(v[item]);
    UNROLL for (int mask = 1; mask < 32 && mask < SHARING; mask *= 2) {
      float sign = t & mask ? -1.0f : 1.0f;
      UNROLL for (int i = 0; i < 8; i++)
        v[item][i] = sign * v[item][i] + SHUFFLE_XOR(v[item][i], mask);
    }
    if (WARPS == 1) continue;
    UNROLL for (int i = 0; i < 8; i++) exchange[i * COUNT + t] = v[item][i];
    BARRIER();
    for (int column = t; column < 8 * COUNT / WARPS; column += COUNT) {
      int first = column / 32 * 32 * WARPS + column % 32;
      float across[WARPS];
      UNROLL for (int w = 0; w < WARPS; w++) across[w] = exchange[first + 32 * w];
      butterflies<WARPS>(across);
      UNROLL for (int w = 0; w < WARPS; w++) exchange[first + 32 * w] = across[w];
    }
    BARRIER();
    UNROLL for (int i = 0; i < 8; i++) v[item][i] = exchange[i * COUNT + t];
  }
  UNROLL for (int gap = 1; gap < LENGTH / 8 / COUNT; gap *= 2) {
    UNROLL for (int item = 0; item < MANY; item++) {
      if (item & gap) continue;
      UNROLL for (int i = 0; i < 8; i++) {
        float a = v[item][i], b = v[item + gap][i];
        v[item][i] = a + b;
        v[item + gap][i] = a - b;
      }
    }
  }
}

// Trellis codes, as model_file/trellis.py describes them.
#define BAND 64
#define HASH_SCALE 4096.0f
#define MIXING_SCALE 0.176776695f  // 1 / sqrt(32)

FUNCTION unsigned window_hash(unsigned window) { return window * 0x51C58871u & 0x8FF88FF8u; }

// A window's value over HASH_SCALE. The two halves add up exactly in float16.
FUNCTION float window_value(unsigned window) {
  const unsigned hashed = window_hash(window);
  return (float)(HALF(hashed) + HALF(hashed >> 16));
}
