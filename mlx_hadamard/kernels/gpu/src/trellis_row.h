// Defines TRELLIS_VALUE(column), of the `row` of a matrix whose rows are not mixed.
#if REORDERED
const unsigned stored_at = positions[row];
#else
const unsigned stored_at = row;
#endif
const int width = weight_shape[2];
const unsigned words = bands[stored_at / BAND * 3 + 1], mask = bands[stored_at / BAND * 3 + 2];
const unsigned bit = stored_at % BAND * words / 2, next = bit / 32 + 1 == words ? 0 : bit / 32 + 1;
const auto ring = weight + (i64)bands[stored_at / BAND * 3] * width;
const auto cells = cell_scales + stored_at / BAND * (width / GROUP_SIZE);
#define TRELLIS_VALUE(column)                                                                          \
  (window_value(FUNNEL(ring[bit / 32 * width + column], ring[next * width + column], bit % 32) & mask) * \
   HASH_SCALE * (float)cells[column / GROUP_SIZE] * (float)output_scales[row])
