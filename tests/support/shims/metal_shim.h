// Enough of the Metal language to run a compute kernel as C++.
#include "fibers.h"

#define device
#define constant
#define thread
#define threadgroup
typedef unsigned short ushort;

typedef _Float16 float16_t;
struct bfloat16_t {  // like Metal's, it is made from a float only by a cast
  uint16_t bits;
  explicit bfloat16_t(float x) : bits((as_type<uint>(x) + 0x7fff + (as_type<uint>(x) >> 16 & 1)) >> 16) {}
  operator float() const { return as_type<float>((uint)bits << 16); }
};

namespace metal {
inline float rint(float x) { return rintf(x); }
namespace precise {
inline float exp(float x) { return expf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline float cos(float x) { return cosf(x); }
inline float sin(float x) { return sinf(x); }
}  // namespace precise
}  // namespace metal

enum class mem_flags { mem_threadgroup, mem_device };
inline void threadgroup_barrier(mem_flags) { shim::wait(shim::whole, shim::threads); }

inline float simd_shuffle_xor(float value, ushort mask) {
  return shim::exchange(value)[shim::current % 32 ^ mask];
}
