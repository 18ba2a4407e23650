// Like join_parts.h, for at most 32 parts, whose loads all go out at once. A thread takes the same
// channel of two heads, so that the few multiprocessors that a product leaves idle can do it all.
const int parts = tops_shape[1], own = min(t % 32, parts - 1), count = tops_shape[0] * SIZE;
float top[2], mass[2], mean[2][32];
UNROLL for (int n = 0; n < 2; n++) {
  const int at = min((2 * (int)group + n) * THREADS + t, count - 1), first = at / SIZE * parts;
  top[n] = tops[first + own], mass[n] = t % 32 < parts ? masses[first + own] : 0.0f;
  const float* const column = means + first * SIZE + at % SIZE;
  UNROLL for (int part = 0; part < 32; part++) mean[n][part] = part < parts ? column[part * SIZE] : 0.0f;
}
UNROLL for (int n = 0; n < 2; n++) {
  float peak = top[n], sum = 0.0f;
  UNROLL for (int mask = 16; mask > 0; mask /= 2) peak = fmaxf(peak, SHUFFLE_XOR(peak, mask));
  const float share = mass[n] * EXP(top[n] - peak), total = warp_sum(share);
  UNROLL for (int part = 0; part < 32; part++) sum += SHUFFLE(share, part) * mean[n][part];
  if (const int at = (2 * (int)group + n) * THREADS + t; at < count) y[at] = (T)DIVIDE(sum, total);
}
