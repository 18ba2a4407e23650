// A query head's mean over the parts of a cache, each by its share of the softmax.
const int parts = tops_shape[1];
float peak = -3e38f, mass = 0.0f, sum = 0.0f;
for (int part = t % 32; part < parts; part += 32) peak = larger(peak, tops[group * parts + part]);
UNROLL for (int mask = 16; mask > 0; mask /= 2) peak = larger(peak, SHUFFLE_XOR(peak, mask));
if (t >= SIZE) return;
for (int start = 0; start < parts; start += 8) {
  UNROLL for (int part = start; part < start + 8; part++) {
    const i64 slot = group * parts + (part < parts ? part : 0);
    const float share = part < parts ? masses[slot] * EXP(tops[slot] - peak) : 0.0f;
    mass += share, sum += share * means[slot * SIZE + t];
  }
}
y[group * SIZE + t] = (T)(sum / mass);
