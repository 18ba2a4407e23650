// CUDA's spelling of what the shared kernel sources need. See dialect.metal for the other.
#define FUNCTION __device__ __forceinline__
#define PRIVATE
#define SHARED __shared__
#define SHARED_POINTER
#define UNROLL _Pragma("unroll")
// Also for each loop that some lanes of a warp run once more than others. If CUDA 13.0 unrolls one, it
// may leave them apart, and the next barrier counts that warp twice.
#define ROLLED _Pragma("unroll 1")
#define BARRIER() __syncthreads()
#define DEVICE_BARRIER() __syncthreads()
#define FUNNEL(low, high, shift) __funnelshift_r(low, high, shift)
#define HALF(bits) float16_t::from_bits(bits)
#define SHUFFLE(value, lane) __shfl_sync(0xffffffffu, value, lane)
#define SHUFFLE_XOR(value, mask) __shfl_xor_sync(0xffffffffu, value, mask)
#define EXP(x) exponential(x)
#define DIVIDE(a, b) __fdividef(a, b)
#define RSQRT(x) rsqrtf(x)
#define COS(x) __cosf(within_a_turn(x))
#define SIN(x) __sinf(within_a_turn(x))
#define ROUND(x) rintf(x)
#define FLOAT_BITS(x) __float_as_uint(x)
#define BITS_FLOAT(x) __uint_as_float(x)

typedef long long i64;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef int int32_t;
typedef float float32_t;

#include "ptx.cu"

// There the hardware's sine is exact to 4e-7. The library's own reduction is kilobytes of code.
FUNCTION float within_a_turn(float angle) {
  const float turns = rintf(angle * 0.159154943f);
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
}

FUNCTION float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(EXP(-fabsf(x))); }

struct float16_t {
  static constexpr bool BFLOAT = false;
  unsigned short bits;
  float16_t() = default;
  FUNCTION explicit float16_t(float x) : bits(to_half(x)) {}
  FUNCTION static float16_t from_bits(unsigned short bits) {
    float16_t x;
    x.bits = bits;
    return x;
  }
  FUNCTION operator float() const { return from_half(bits); }
  FUNCTION float16_t operator+(float16_t other) const { return from_bits(add_halves(bits, other.bits)); }
};

struct bfloat16_t {
  static constexpr bool BFLOAT = true;
  unsigned short bits;
  bfloat16_t() = default;
  FUNCTION explicit bfloat16_t(float x) : bits(to_bfloat(x)) {}
  FUNCTION operator float() const { return BITS_FLOAT((unsigned)bits << 16); }
};

template <typename T>
struct alignas(16) Eight {
  T at[8];
};

// Values that have been asked for. A thread waits for them only when it widens them.
template <int MANY, typename T>
struct Held {
  Eight<T> items[MANY];
  FUNCTION void widen(int item, float* v) const {
    UNROLL for (int i = 0; i < 8; i++) v[i] = (float)items[item].at[i];
  }
};

// The 8 values from each source[at[item]]. No branch lies between the loads, so all of them are in
// flight together.
template <int MANY, typename T>
FUNCTION Held<MANY, T> hold8(const T* source, const unsigned* at) {
  constexpr int WORDS = 2 * sizeof(T);  // as such, no value is unpacked before the branches join
  unsigned words[MANY][WORDS] = {};
  if ((unsigned long long)source % 16 == 0) {  // a slice of an array may start anywhere
    UNROLL for (int i = 0; i < MANY * WORDS; i += 4) {
      const uint4 four = ((const uint4*)(source + at[i / WORDS]))[i % WORDS / 4];
      memcpy(words[i / WORDS] + i % WORDS, &four, 16);
    }
  } else {
    ROLLED for (int half = 0; half < 2 * WORDS; half++) {  // unrolled, it would lengthen the usual path
      UNROLL for (int i = 0; i < MANY * WORDS; i++) {
        unsigned* const own = words[i / WORDS] + i % WORDS;
        *own = FUNNEL(*own, i % WORDS + 1 < WORDS ? own[1] : ((const uint16_t*)(source + at[i / WORDS]))[half], 16);
      }
    }
  }
  Held<MANY, T> held;
  memcpy(&held, words, sizeof(held));
  return held;
}

template <int MANY, typename T>
FUNCTION void load8(const T* source, const unsigned* at, float (*v)[8]) {
  const Held<MANY, T> held = hold8<MANY>(source, at);
  UNROLL for (int item = 0; item < MANY; item++) held.widen(item, v[item]);
}

template <typename T>
FUNCTION void store8(T* target, const float* v) {
  Eight<T> e;
  UNROLL for (int i = 0; i < 8; i++) e.at[i] = (T)v[i];
  *(Eight<T>*)target = e;
}

// A thread group starts `count` values on their way from memory.
template <typename T>
FUNCTION void prefetch_all(const T* first, int count) {
  if (prefetch_span(first, count * (int)sizeof(T))) return;
  ROLLED for (int at = threadIdx.x * (64 / sizeof(T)); at < count; at += blockDim.x * (64 / sizeof(T))) prefetch(first + at);
}

// In a megakernel: how many thread groups are done, and how many write an instruction's inputs.
struct Awaited {
  const unsigned* done;
  unsigned all, early;
};

// Wait until the first `earlier` thread groups have written their results.
FUNCTION void await(const unsigned* done, unsigned earlier) {
  if (threadIdx.x == 0 && earlier)
    while (load_acquiring(done) < earlier) continue;
  BARRIER();
}
