// All the instructions that the kernels name. CUDA's own headers for the 16-bit types take longer
// to compile than any kernel.
FUNCTION unsigned short to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

FUNCTION float from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

FUNCTION unsigned short add_halves(unsigned short a, unsigned short b) {
  asm("add.f16 %0, %0, %1;" : "+h"(a) : "h"(b));
  return a;
}

FUNCTION unsigned short to_bfloat(float x) {
  unsigned short bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
  bits = x != x ? 0x7fff : (FLOAT_BITS(x) + 0x7fff + (FLOAT_BITS(x) >> 16 & 1)) >> 16;
#endif
  return bits;
}

// __expf, without its three instructions for results below 2^-126.
FUNCTION float exponential(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}

// Unlike threadIdx.x, it keeps the compiler from hoisting addresses out of a megakernel's loop,
// where they would spill.
FUNCTION int thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}

FUNCTION void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// One thread asks for whole pieces of 16 bytes. It gives false before Hopper, which cannot.
FUNCTION bool prefetch_span(const void* first, int bytes) {
#if __CUDA_ARCH__ >= 900
  const int lead = (i64)first % 16, whole = (lead + bytes) & ~15;
  if (threadIdx.x == 0 && whole > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((i64)first - lead), "r"(whole));
#endif
  return __CUDA_ARCH__ >= 900;
}

// Copies into shared memory come in batches. A thread waits for all of its own but the latest few.
// A line of 128 bytes should land in one such line, in any order: one that is split is read twice.
// They have no hint to evict, for which CUDA 13.0 can write an illegal instruction.
template <int BYTES>
FUNCTION void start_copy(void* target, const void* source, bool wanted = true) {
  const unsigned at = __cvta_generic_to_shared(target);
#define COPY(kind)                                                                 \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async." kind " [%0], [%1], %2;}" \
               ::"r"(at), "l"(source), "n"(BYTES), "r"((unsigned)wanted) : "memory")
  if (BYTES == 16) COPY("cg.shared.global");
  else COPY("ca.shared.global");
#undef COPY
}

FUNCTION void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int LATEST>
FUNCTION void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory"); }

FUNCTION unsigned opaque(unsigned x) {
  asm("" : "+r"(x));
  return x;
}

// The compiler would work a value out again in each round of a loop, but cannot see through a shuffle.
FUNCTION unsigned pinned(unsigned x) { return __shfl_sync(0xffffffffu, x, threadIdx.x); }

// The same for a warp's address in shared memory, whose base is in a register that is slow to read.
FUNCTION char* pinned_address(void* at) {
  return (char*)__cvta_shared_to_generic(__shfl_sync(0xffffffffu, (unsigned)__cvta_generic_to_shared(at), 0));
}

// A kernel's parameters lie one after another. These are the 8 bytes from their 4-byte `word`.
FUNCTION i64 parameter(const void* const& first, int word) {
  const unsigned* words = (const unsigned*)&first;
  asm("" : "+l"(words));
  return (i64)words[word + 1] << 32 | words[word];
}

template <typename Pointer>
FUNCTION Pointer in_global_memory(i64 address) {
  __builtin_assume(__isGlobal((const void*)address));
  return (Pointer)address;
}

FUNCTION unsigned load_acquiring(const unsigned* address) {
  unsigned value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

FUNCTION void count_releasing(unsigned* address) {
  asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(address) : "memory");
}

// (x & mask) | bits. The compiler would take two instructions for two constants.
FUNCTION unsigned masked_into(unsigned x, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// a * b + c for pairs of 16-bit floats.
template <bool BFLOAT>
FUNCTION unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  if (BFLOAT) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// A warp adds A (16 x 16) times B (16 x 8) to `sums`. With g = lane / 4 and c = 2 * (lane % 4):
//   a0, a1: A[g][c, c + 1], A[g + 8][c, c + 1]    b0: B[c, c + 1][g]
//   a2, a3: the same from c + 8                   b1: the same from c + 8
//   sums:   [g][c], [g][c + 1], [g + 8][c], [g + 8][c + 1]
template <bool BFLOAT>
FUNCTION void mma(float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
#define MMA(type)                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                        \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                          \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if (BFLOAT) MMA("bf16");
  else MMA("f16");
#undef MMA
}

extern __shared__ __align__(128) uint4 dynamic_shared[];
