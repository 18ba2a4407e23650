// Metal's spelling of what the shared kernel sources need. See dialect.cu for the other.
#define FUNCTION inline
#define PRIVATE thread
#define SHARED threadgroup
#define SHARED_POINTER threadgroup
#define UNROLL _Pragma("clang loop unroll(full)")
#define BARRIER() threadgroup_barrier(mem_flags::mem_threadgroup)
#define DEVICE_BARRIER() threadgroup_barrier(mem_flags::mem_device)
#define FUNNEL(low, high, shift) ((low) >> (shift) | (high) << 1 << (31 - (shift)))
#define HALF(bits) as_type<float16_t>((ushort)(bits))
#define SHUFFLE_XOR(value, mask) simd_shuffle_xor(value, (ushort)(mask))
#define EXP(x) metal::precise::exp(x)
#define DIVIDE(a, b) ((a) / (b))
#define RSQRT(x) metal::precise::rsqrt(x)
#define COS(x) metal::precise::cos(x)
#define SIN(x) metal::precise::sin(x)
#define ROUND(x) metal::rint(x)
#define FLOAT_BITS(x) as_type<uint>(x)
#define BITS_FLOAT(x) as_type<float>(x)

typedef long i64;

template <int MANY, typename T>
FUNCTION void load8(const device T* source, const thread unsigned* at, thread float (*v)[8]) {
  UNROLL for (int i = 0; i < 8 * MANY; i++)
    v[i / 8][i % 8] = static_cast<float>(source[at[i / 8] + i % 8]);
}

template <typename T>
FUNCTION void store8(device T* target, const thread float* v) {
  UNROLL for (int i = 0; i < 8; i++) target[i] = static_cast<T>(v[i]);
}
