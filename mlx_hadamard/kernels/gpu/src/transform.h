// y = transform(x): a norm or an activation, the multiplier and the Hadamard blocks, in one pass.
// With a residual, the sum stops at LIMIT, and may then be multiplied by a `factor`.
constexpr int SPAN = NORM ? WIDTH / 8 : THREADS * ITEMS;
i64 total = WIDTH / 8;
for (int axis = 0; axis < x_ndim - 1; axis++) total *= x_shape[axis];
const i64 first = group * SPAN;
const i64 end = first + SPAN < total ? first + SPAN : total;

#include "prepare.h"

UNROLL for (int item = 0; item < ITEMS; item++) {
  const i64 chunk = first + item * THREADS + t;
  if (chunk >= end) continue;
  UNROLL for (int i = 0; i < 8; i++) {
#if RESIDUAL
    const float sum = v[item][i] + (float)residual[8 * chunk + i];
    v[item][i] = sum > LIMIT ? LIMIT : sum < -LIMIT ? -LIMIT : sum;
#endif
#if FACTOR
    v[item][i] *= (float)factor[0];
#endif
  }
  store8(y + 8 * chunk, v[item]);
}
