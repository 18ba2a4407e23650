// y = some rows of an embedding in trellis codes. A thread group takes a row.
const int width = weight_shape[2];
const unsigned last = output_scales_shape[1] - 1, row = rows[group] < last ? rows[group] : last;
#if REORDERED
const unsigned at = positions[row];
#else
const unsigned at = row;
#endif
const unsigned words = bands[at / BAND * 3 + 1], mask = bands[at / BAND * 3 + 2];
const unsigned bit = at % BAND * words / 2, next = bit / 32 + 1 == words ? 0 : bit / 32 + 1;
const auto ring = weight + (i64)bands[at / BAND * 3] * width;
for (int column = t; column < width; column += THREADS) {
  const unsigned bits = FUNNEL(ring[bit / 32 * width + column], ring[next * width + column], bit % 32);
  const float scale = (float)cell_scales[at / BAND * (width / GROUP_SIZE) + column / GROUP_SIZE];
  y[group * width + column] =
      (T)(window_value(bits & mask) * HASH_SCALE * scale * (float)output_scales[row]);
}
