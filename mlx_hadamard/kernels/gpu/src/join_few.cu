// Like join_parts.h, for so few PARTS that all their loads go out at once. A thread takes two
// channels, so that the few multiprocessors that a product leaves idle can do it all.
const int at = 2 * ((int)group * THREADS + t), first = min(at / SIZE, means_shape[0] - 1) * PARTS;
const float2* const column = (const float2*)(means + first * SIZE + at % SIZE);
AWAIT();
float2 mean[PARTS], sum = {};
float logs[PARTS], peak = -3e38f, total = 0.0f;
UNROLL for (int part = 0; part < PARTS; part++) logs[part] = log_masses[first + part];
UNROLL for (int part = 0; part < PARTS; part++) mean[part] = column[part * (SIZE / 2)];
UNROLL for (int part = 0; part < PARTS; part++) peak = fmaxf(peak, logs[part]);
UNROLL for (int part = 0; part < PARTS; part++) {
  const float share = EXP(logs[part] - peak);
  total += share, sum.x += share * mean[part].x, sum.y += share * mean[part].y;
}
if (at / SIZE < means_shape[0]) y[at] = (T)DIVIDE(sum.x, total), y[at + 1] = (T)DIVIDE(sum.y, total);
