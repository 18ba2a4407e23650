// y = some rows of an embedding in trellis codes. A thread group takes a row.
const unsigned last = output_scales_shape[1] - 1, row = rows[group] < last ? rows[group] : last;
#include "trellis_row.h"
for (int column = t; column < width; column += THREADS) y[group * width + column] = (T)TRELLIS_VALUE(column);
