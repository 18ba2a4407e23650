// The solver's inner loop. A thread group takes a row of W, and each thread one candidate range.
const int candidates = scales_shape[1];
const i64 row = group * COLUMNS, candidate = group * candidates + (t < candidates ? t : 0);
const int first = group / (weight_shape[0] / (feedback_shape[0] / COLUMNS)) * COLUMNS;
const float scale = scales[candidate], bias = biases[candidate];
const float inverse = scale == 0.0f ? 0.0f : 1.0f / scale;

float held[COLUMNS], cost = 0.0f;  // a column's target until it is rounded, and then its level
UNROLL for (int k = 0; k < COLUMNS; k++) held[k] = weight[row + k] + carried[row + k];
#if COLUMNS <= 64  // more would take minutes to compile
UNROLL
#endif
for (int k = 0; k < COLUMNS; k++) {
  const float place = (held[k] - bias) * inverse;
#if MINIFLOAT
  float size = place < 0.0f ? -place : place;
  size = size < LARGEST ? size : LARGEST;
  const float binade = BITS_FLOAT(FLOAT_BITS(size > SMALLEST ? size : SMALLEST) & 0x7f800000u);
  const float step = binade * RELATIVE_STEP;
  const float level = ROUND(size / step) * (place < 0.0f ? -step : step);
#else
  const float level = ROUND(place < 0.0f ? 0.0f : place < LARGEST ? place : LARGEST);
#endif
  const float value = level * scale + bias, error = weight[row + k] - value;
  cost += pivots[first + k] * (held[k] - value) * (held[k] - value);
  held[k] = level;
  UNROLL for (int later = k + 1; later < COLUMNS; later++)
    held[later] += feedback[first * COLUMNS + k * COLUMNS + later] * error;
}

SHARED float costs[THREADS];
costs[t] = cost;
BARRIER();
int best = 0;
for (int i = 1; i < candidates; i++) best = costs[i] < costs[best] ? i : best;
if (t != best) return;
choices[group] = best;
UNROLL for (int k = 0; k < COLUMNS; k++) {
  levels[row + k] = held[k];
  errors[row + k] = weight[row + k] - (held[k] * scale + bias);
}
