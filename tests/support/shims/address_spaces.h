// Metal's built-in names, declared for C++ for OpenCL. That language has the same four address
// spaces, so clang rejects a pointer of the wrong one, as Apple's compiler would. Nothing here runs.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define thread __private
#define threadgroup __local
#define device __global  // `constant` is a keyword in both languages, and so is `half`

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uchar = uint8_t;
using ushort = uint16_t;
using uint = uint32_t;
using ulong = uint64_t;
using float16_t = half;

#define VECTORS_OF(type)                                      \
  typedef type type##2 __attribute__((ext_vector_type(2)));   \
  typedef type type##3 __attribute__((ext_vector_type(3)));   \
  typedef type type##4 __attribute__((ext_vector_type(4)));
VECTORS_OF(uchar) VECTORS_OF(ushort) VECTORS_OF(int) VECTORS_OF(uint) VECTORS_OF(half) VECTORS_OF(float)

struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float);
  operator float() const;
  operator float() const constant;  // the generic address space leaves this one out
};

template <typename To, typename From> To as_type(From);
template <typename T> T simd_shuffle_xor(T, ushort);
enum class mem_flags { mem_none, mem_device, mem_threadgroup };
void threadgroup_barrier(mem_flags);

namespace metal {
float rint(float);
namespace precise {
float cos(float);
float exp(float);
float rsqrt(float);
float sin(float);
}  // namespace precise
}  // namespace metal
