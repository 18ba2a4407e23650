// The solver's inner loop. One thread takes one row of W through all the columns, in registers.
SHARED float shares[COLUMNS * COLUMNS];
for (int i = t; i < COLUMNS * COLUMNS; i += THREADS) shares[i] = feedback[i];
BARRIER();
const i64 rows = weight_shape[1], row = group * THREADS + t;
if (row >= rows) return;

float fed[COLUMNS];
UNROLL for (int k = 0; k < COLUMNS; k++) fed[k] = carried[k * rows + row];
UNROLL for (int k = 0; k < COLUMNS; k++) {
  const float w = weight[k * rows + row];
  const float scale = scales[groups[k] * rows + row], bias = biases[groups[k] * rows + row];
  const float place = (w + fed[k] - bias) * (scale == 0.0f ? 0.0f : 1.0f / scale);
#if MINIFLOAT
  float size = place < 0.0f ? -place : place;
  size = size < LARGEST ? size : LARGEST;
  const float binade = BITS_FLOAT(FLOAT_BITS(size > SMALLEST ? size : SMALLEST) & 0x7f800000u);
  const float step = binade * RELATIVE_STEP;
  const float level = ROUND(size / step) * (place < 0.0f ? -step : step);
#else
  const float level = ROUND(place < 0.0f ? 0.0f : place < LARGEST ? place : LARGEST);
#endif
  const float error = w - (level * scale + bias);
  levels[k * rows + row] = level;
  errors[k * rows + row] = error;
  UNROLL for (int later = k + 1; later < COLUMNS; later++)
    fed[later] += shares[k * COLUMNS + later] * error;
}
