// Enough of CUDA to run a kernel as C++. It also stands in for ptx.cu, after NVIDIA's PTX manual.
#include "fibers.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx (uint3{(uint)shim::current})
#define blockIdx shim::position
#define blockDim (uint3{(uint)shim::threads})
#define exponential expf
#define __logf logf
#define memcpy __builtin_memcpy
#define __cosf cosf
#define __sinf sinf
#define __float_as_uint as_type<uint, float>
#define __uint_as_float as_type<float, uint>

struct uint2 { uint x, y; };
struct uint4 { uint x, y, z, w; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
uint4 dynamic_shared[1 << 14];

template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a > b ? a : b; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void __syncthreads() { shim::wait(shim::whole, shim::threads); }
inline void __syncwarp() { shim::wait(shim::warps[shim::current / 32], 32); }
inline int __clz(uint x) { return x ? __builtin_clz(x) : 32; }
inline uint atomicAdd(uint* at, uint n) { return (*at += n) - n; }
inline uint __funnelshift_r(uint low, uint high, uint n) { return ((uint64_t)high << 32 | low) >> n % 32; }

template <typename T>
T __shfl_xor_sync(uint, T value, int mask) { return shim::exchange(value)[shim::current % 32 ^ mask]; }

template <typename T>
T __shfl_sync(uint, T value, int lane) { return shim::exchange(value)[lane % 32]; }

inline uint __reduce_max_sync(uint, uint value) {
  const uint* lanes = shim::exchange(value);
  for (int lane = 0; lane < 32; lane++) value = max(value, lanes[lane]);
  return value;
}

inline uint __byte_perm(uint low, uint high, uint selector) {
  uint result = 0;
  for (int i = 0; i < 4; i++) result |= (((uint64_t)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline uint16_t to_half(float x) { return as_type<uint16_t>((_Float16)x); }
inline float from_half(uint16_t bits) { return as_type<_Float16>(bits); }
inline uint16_t add_halves(uint16_t a, uint16_t b) { return to_half(from_half(a) + from_half(b)); }
inline uint16_t to_bfloat(float x) { return (as_type<uint>(x) + 0x7fff + (as_type<uint>(x) >> 16 & 1)) >> 16; }
inline int thread_index() { return shim::current; }
inline void prefetch(const void*) {}
inline bool prefetch_span(const void*, int) { return true; }
inline uint opaque(uint x) { return x; }
inline uint pinned(uint x) { return x; }
inline char* pinned_address(void* at) { return (char*)at; }
inline int64_t parameter(const void*, int word) { return *(int64_t*)((uint*)shim::buffers[PARAMETERS] + word); }
template <typename Pointer> Pointer in_global_memory(int64_t address) { return (Pointer)address; }
inline uint load_acquiring(const uint* at) { return shim::pause(), *at; }
inline void count_releasing(uint* at) { ++*at; }
inline uint masked_into(uint x, uint mask, uint bits) { return x & mask | bits; }

// A copy spoils its target at once, and fills it only when it is waited for.
struct Copies {
  struct { void* target; const void* source; int bytes; uint batch; } queue[256];
  uint started, finished, batches;
} copies[shim::MOST_THREADS];

template <int BYTES>
void start_copy(void* target, const void* source, bool wanted = true) {
  if (!wanted) return;
  Copies& own = copies[shim::current];
  // On a CPU, MLX aligns its arrays to 8 bytes only.
  if ((size_t)target % BYTES || (size_t)source % min(BYTES, 8) || own.started - own.finished == 256) abort();
  __builtin_memset(target, 255, BYTES);
  own.queue[own.started++ % 256] = {target, source, BYTES, own.batches};
}

inline void end_copies() { copies[shim::current].batches++; }

template <int LATEST>
void await_copies() {
  for (Copies& own = copies[shim::current]; own.finished < own.started; own.finished++) {
    const auto& copy = own.queue[own.finished % 256];
    if (copy.batch + LATEST >= own.batches) return;
    __builtin_memcpy(copy.target, copy.source, copy.bytes);
  }
}

template <bool BFLOAT>
float part(uint pair, int side) {
  return BFLOAT ? as_type<float>(pair >> 16 * side << 16) : from_half(pair >> 16 * side);
}

template <bool BFLOAT>
uint fma_pairs(uint a, uint b, uint c) {
  uint result = 0;
  for (int side = 0; side < 2; side++) {
    const float exact = part<BFLOAT>(a, side) * part<BFLOAT>(b, side) + part<BFLOAT>(c, side);
    result |= (uint)(BFLOAT ? to_bfloat(exact) : to_half(exact)) << 16 * side;
  }
  return result;
}

template <bool BFLOAT>
void mma(float* sums, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
  struct Fragments { float a[4][2], b[2][2]; } own;
  const uint given[] = {a0, a1, a2, a3, b0, b1};
  for (int i = 0; i < 12; i++) ((float*)&own)[i] = part<BFLOAT>(given[i / 2], i % 2);
  const Fragments* lanes = shim::exchange(own);
  const int lane = shim::current % 32;
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++) {
      const int holder = k % 8 / 2, column = lane % 4 * 2 + i % 2;
      sums[i] += lanes[lane / 4 * 4 + holder].a[i / 2 + k / 8 * 2][k % 2] * lanes[4 * column + holder].b[k / 8][k % 2];
    }
}
