// y = the dense form of trellis codes. A thread takes one column of half a band, and mixes it.
const int width = weight_shape[2], tiles = 2 * bands_shape[0], outputs = output_scales_shape[1];
const int across = (width + THREADS - 1) / THREADS, column = group % across * THREADS + t;
const int tile = group / across % tiles;
const i64 expert = group / across / tiles;
if (column >= width) return;
const unsigned words = bands[tile / 2 * 3 + 1], mask = bands[tile / 2 * 3 + 2];
const auto ring = weight + (expert * weight_shape[1] + bands[tile / 2 * 3]) * width + column;

float v[32];
UNROLL for (int row = 0; row < 32; row += 2) {
  const unsigned bit = (tile % 2 * 32 + row) * words / 2;
  const unsigned next = bit / 32 + 1 == words ? 0 : bit / 32 + 1;
  const unsigned bits = FUNNEL(ring[bit / 32 * width], ring[next * width], bit % 32);
  v[row] = window_value(bits & mask), v[row + 1] = window_value(bits >> words / 2 & mask);
}
if (MIXED) butterflies<32>(v);
const i64 cell = (expert * (tiles / 2) + tile / 2) * (width / GROUP_SIZE) + column / GROUP_SIZE;
const float scale = (float)cell_scales[cell] * HASH_SCALE * (MIXED ? MIXING_SCALE : 1.0f);
UNROLL for (int i = 0; i < 32; i++) {
  if (32 * tile + i >= outputs) continue;
#if REORDERED
  const i64 row = order[32 * tile + i];
#else
  const i64 row = expert * outputs + 32 * tile + i;
#endif
  y[row * width + column] = (T)(v[i] * scale * (float)output_scales[row]);
}
