// Like join_parts.h, for at most 32 parts, whose loads all go out at once.
const int parts = tops_shape[1], own = min(t % 32, parts - 1);
const i64 at = group * THREADS + t, first = at / SIZE * parts;
if (at >= (i64)tops_shape[0] * SIZE) return;
const float top = tops[first + own], mass = t % 32 < parts ? masses[first + own] : 0.0f;
float mean[32], peak = top, sum = 0.0f;
UNROLL for (int part = 0; part < 32; part++) mean[part] = part < parts ? means[first * SIZE + at % SIZE + part * SIZE] : 0.0f;
UNROLL for (int mask = 16; mask > 0; mask /= 2) peak = fmaxf(peak, SHUFFLE_XOR(peak, mask));
const float share = mass * EXP(top - peak);
UNROLL for (int part = 0; part < 32; part++) sum += SHUFFLE(share, part) * mean[part];
y[at] = (T)DIVIDE(sum, warp_sum(share));
