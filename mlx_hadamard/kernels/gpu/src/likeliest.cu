// The first of the largest logits, and its value, by one thread group. NaN counts as the largest.
constexpr int AT_ONCE = 4;  // loads in flight
unsigned long long best = 0;  // a key that orders the values, and then the complement of the index
auto consider = [&](float x, unsigned index) {
  const unsigned bits = FLOAT_BITS(x + 0.0f), key = x != x ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000u;
  best = max(best, (unsigned long long)key << 32 | ~index);
};
ROLLED for (int first = t; first < count / 8; first += AT_ONCE * THREADS) {
  unsigned at[AT_ONCE];
  float v[AT_ONCE][8];
  UNROLL for (int n = 0; n < AT_ONCE; n++) at[n] = 8 * min(first + n * THREADS, count / 8 - 1);
  load8<AT_ONCE>(logits, at, v);
  UNROLL for (int i = 0; i < 8 * AT_ONCE; i++) consider(v[i / 8][i % 8], at[i / 8] + i % 8);
}
if (t < count % 8) consider((float)logits[count - 1 - t], count - 1 - t);

SHARED unsigned long long of_warps[32];
static_assert(THREADS == 32 * 32);
UNROLL for (int round = 0; round < 2; round++) {
  UNROLL for (int mask = 16; mask > 0; mask /= 2) best = max(best, SHUFFLE_XOR(best, mask));
  if (round) break;
  of_warps[t / 32] = best;
  BARRIER();
  best = of_warps[t % 32];
}
if (t == 0) token[0] = ~(unsigned)best, top[0] = logits[~(unsigned)best];
