// Runs a GPU kernel's thread groups one after another. Each thread is a fiber that runs until it
// must wait, so a missing barrier reads stale memory here as it could on a GPU.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C++'s own math.h would double each build's time
#undef _FORTIFY_SOURCE  // it forbids a jump to another stack
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

typedef unsigned int uint;
struct uint3 { uint x, y, z; };

template <typename To, typename From>
To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

namespace shim {
constexpr int MOST_THREADS = 1024, STACK = 1 << 15;
struct Barrier { int arrived, generation; };
static jmp_buf scheduler, fibers[MOST_THREADS];  // `swapcontext` would make a system call each time
static char stacks[MOST_THREADS][STACK];
static Barrier whole, warps[MOST_THREADS / 32];
static bool finished[MOST_THREADS];
static int current, threads, events;
static uint3 position;
static void** buffers;
static void call();

__attribute__((noinline)) static void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void pause() { jump(fibers[current], scheduler); }

static void wait(Barrier& barrier, int count) {
  int generation = barrier.generation;
  events++;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  while (barrier.generation == generation) pause();
}

static void fiber() {
  for (;;) {
    jump(fibers[current], scheduler);
    call();
    finished[current] = true;
    events++;
  }
}

__attribute__((noinline)) static void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[current], 0, STACK};
  makecontext(&context, fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

struct Buffer {  // becomes whatever pointer or constant the kernel declares
  int index;
  template <typename T> operator T*() const { return (T*)buffers[index]; }
  operator const int&() const { return *(int*)buffers[index]; }
};

// What each lane of this warp has given. It stays valid until the next exchange but one.
template <typename Value>
const Value* exchange(Value own) {
  static Value lanes[2][MOST_THREADS];
  Barrier& warp = warps[current / 32];
  Value* slots = lanes[warp.generation % 2];
  slots[current] = own;
  wait(warp, 32);
  return slots + current / 32 * 32;
}
}  // namespace shim

// Returns 1 if some threads wait for others that have left.
extern "C" int run(void** given, int count, uint groups_x, uint groups_y) {
  using namespace shim;
  buffers = given, threads = count;
  for (current = 0; current < threads; current++) start_fiber();
  for (uint group = 0; group < groups_x * groups_y; group++) {
    position = {group % groups_x, group / groups_x, 0};
    for (int t = 0; t < threads; t++) finished[t] = false;
    for (int left = threads; left;) {
      int before = events;
      left = 0;
      for (int warp = 0; warp < threads; warp += 32)
        for (int seen = -1; seen != events;) {  // one SIMD group runs as far ahead as it can
          seen = events;
          for (current = warp; current < warp + 32; current++)
            if (!finished[current]) jump(scheduler, fibers[current]);
        }
      for (int t = 0; t < threads; t++) left += !finished[t];
      if (left && events == before) return 1;
    }
  }
  return 0;
}
