// Leaves transform(x) in registers: v[item] holds chunk `first + item * THREADS + t`, where a
// chunk is 8 consecutive values of the output. The kernel defines `first` and `end` before this.
// With a norm, they bound one row. Threads past `end` repeat the first chunk, and still shuffle.
constexpr int CHUNKS = WIDTH / 8;
constexpr bool JOINED = GATED;  // x holds the gate and then what it opens
float v[ITEMS][8];
unsigned column[ITEMS], at[ITEMS];
const i64 first_row = first / CHUNKS;
const int lead = (int)(first - first_row * CHUNKS), span = (int)(end - first);
UNROLL for (int item = 0; item < ITEMS; item++) {
  const unsigned ahead = lead + (item * THREADS + t < span ? item * THREADS + t : 0);
  column[item] = ahead % CHUNKS * 8;
  at[item] = JOINED ? ahead / CHUNKS * 2 * WIDTH + column[item] : 8 * ahead;
}
load8<ITEMS>(x + first_row * (JOINED ? 2 * WIDTH : WIDTH), at, v);

#if ACTIVATION || CLAMPED
float up[ITEMS][8];
if (JOINED) load8<ITEMS>(x + first_row * 2 * WIDTH + WIDTH, at, up);
#endif
#define VECTOR(name, item, values) load8<1>(name, column + item, values)
#include "prepare_values.h"
