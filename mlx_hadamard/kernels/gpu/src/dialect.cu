// CUDA's spelling of what the shared kernel sources need. See dialect.metal for the other.
#define FUNCTION __device__ __forceinline__
#define PRIVATE
#define SHARED __shared__
#define SHARED_POINTER
#define UNROLL _Pragma("unroll")
#define BARRIER() __syncthreads()
#define DEVICE_BARRIER() __syncthreads()
#define FUNNEL(low, high, shift) __funnelshift_r(low, high, shift)
#define HALF(bits) float16_t::from_bits(bits)
#define PREFETCH(address) asm volatile("prefetch.global.L2 [%0];" ::"l"(address))
#define SHUFFLE_XOR(value, mask) __shfl_xor_sync(0xffffffffu, value, mask)
#define EXP(x) __expf(x)
#define DIVIDE(a, b) __fdividef(a, b)
#define RSQRT(x) rsqrtf(x)
#define COS(x) cosf(x)
#define SIN(x) sinf(x)
#define ROUND(x) rintf(x)
#define FLOAT_BITS(x) __float_as_uint(x)
#define BITS_FLOAT(x) __uint_as_float(x)

typedef long long i64;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef int int32_t;
typedef float float32_t;

// CUDA's own headers for these two take longer to compile than any kernel.
struct float16_t {
  unsigned short bits;
  float16_t() = default;
  FUNCTION explicit float16_t(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  FUNCTION static float16_t from_bits(unsigned short bits) {
    float16_t x;
    x.bits = bits;
    return x;
  }
  FUNCTION operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  FUNCTION float16_t operator+(float16_t other) const {
    asm("add.f16 %0, %0, %1;" : "+h"(other.bits) : "h"(bits));
    return other;
  }
};

struct bfloat16_t {
  unsigned short bits;
  bfloat16_t() = default;
  FUNCTION explicit bfloat16_t(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    bits = x != x ? 0x7fff : (FLOAT_BITS(x) + 0x7fff + (FLOAT_BITS(x) >> 16 & 1)) >> 16;
#endif
  }
  FUNCTION operator float() const { return BITS_FLOAT((unsigned)bits << 16); }
};

template <typename T>
struct alignas(16) Eight {
  T at[8];
};

// v[item] = the 8 values from source[at[item]]. No branch lies between the loads, so all of them
// are in flight together.
template <int MANY, typename T>
FUNCTION void load8(const T* source, const unsigned* at, float (*v)[8]) {
  if ((unsigned long long)source % 16 == 0) {  // a slice of an array may start anywhere
    UNROLL for (int item = 0; item < MANY; item++) {
      Eight<T> e = *(const Eight<T>*)(source + at[item]);
      UNROLL for (int i = 0; i < 8; i++) v[item][i] = (float)e.at[i];
    }
  } else {
    UNROLL for (int i = 0; i < 8 * MANY; i++) v[i / 8][i % 8] = (float)source[at[i / 8] + i % 8];
  }
}

template <typename T>
FUNCTION void store8(T* target, const float* v) {
  Eight<T> e;
  UNROLL for (int i = 0; i < 8; i++) e.at[i] = (T)v[i];
  *(Eight<T>*)target = e;
}

FUNCTION void load_words(const unsigned* source, unsigned* words) {
  const uint4 a = ((const uint4*)source)[0], b = ((const uint4*)source)[1];
  words[0] = a.x, words[1] = a.y, words[2] = a.z, words[3] = a.w;
  words[4] = b.x, words[5] = b.y, words[6] = b.z, words[7] = b.w;
}
