// Enough of the Metal language to run a compute kernel as C++. Each thread is a fiber that runs
// until it must wait, so a missing barrier reads stale memory here as it could on a GPU.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C++'s own math.h would double each build's time
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

#define device
#define constant
#define thread
#define threadgroup
typedef unsigned int uint;
typedef unsigned short ushort;
struct uint3 { uint x, y, z; };

template <typename To, typename From>
To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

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

namespace shim {
constexpr int MOST_THREADS = 1024, STACK = 1 << 15;
struct Barrier { int arrived, generation; };
static ucontext_t scheduler, fibers[MOST_THREADS];
static char stacks[MOST_THREADS][STACK];
static Barrier whole, warps[MOST_THREADS / 32];
static float lanes[2][MOST_THREADS];
static bool finished[MOST_THREADS];
static int current, threads, events;
static uint3 position;
static void** buffers;
static void call();

static void wait(Barrier& barrier, int count) {
  int generation = barrier.generation;
  events++;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&fibers[current], &scheduler);
}

static void fiber() {
  call();
  finished[current] = true;
  events++;
}

struct Buffer {  // becomes whatever pointer or constant the kernel declares
  int index;
  template <typename T> operator T*() const { return (T*)buffers[index]; }
  operator const int&() const { return *(int*)buffers[index]; }
};
}  // namespace shim

enum class mem_flags { mem_threadgroup, mem_device };
inline void threadgroup_barrier(mem_flags) { shim::wait(shim::whole, shim::threads); }

inline float simd_shuffle_xor(float value, ushort mask) {
  shim::Barrier& warp = shim::warps[shim::current / 32];
  float* slots = shim::lanes[warp.generation % 2];
  slots[shim::current] = value;
  shim::wait(warp, 32);
  return slots[shim::current ^ mask];
}

// Returns 1 if some threads wait for others that have left.
extern "C" int run(void** given, int count, uint groups_x, uint groups_y) {
  using namespace shim;
  buffers = given, threads = count;
  for (uint group = 0; group < groups_x * groups_y; group++) {
    position = {group % groups_x, group / groups_x, 0};
    for (int t = 0; t < threads; t++) {
      getcontext(&fibers[t]);
      fibers[t].uc_stack = {stacks[t], 0, STACK};
      fibers[t].uc_link = &scheduler;
      makecontext(&fibers[t], fiber, 0);
      finished[t] = false;
    }
    for (int left = threads; left;) {
      int before = events;
      left = 0;
      for (int warp = 0; warp < threads; warp += 32)
        for (int seen = -1; seen != events;) {  // one SIMD group runs as far ahead as it can
          seen = events;
          for (current = warp; current < warp + 32; current++)
            if (!finished[current]) swapcontext(&scheduler, &fibers[current]);
        }
      for (int t = 0; t < threads; t++) left += !finished[t];
      if (left && events == before) return 1;
    }
  }
  return 0;
}
