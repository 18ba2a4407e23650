// The search for the closest trellis ring. kernels/viterbi.py says what it computes.
#include <math.h>

#include "kernels.h"
#include "wide.h"

typedef struct {
  const float *values;  // of each window
  int words, window;
  float *costs;  // for each step, by the low bits of its window: the least error from there on
  i64 states;    // the most that a step has
} search;

// The bits that leave the window after row `row`, which may lie beyond either end of the ring.
INLINE int stride_of(const search *s, int row) { return (s->words + (row & 1)) / 2; }

// A window is `fresh` bits on top of a state. Without its lowest `gone` bits, it is the next state.
INLINE void step_back(const search *s, float target, int fresh, int gone, const float *next,
                      float *costs, const bool repeated) {
  i64 states = 1 << (s->window - fresh), windows = 1 << s->window;
  wide_bits lanes;
  for (int i = 0; i < LANES; i++) lanes[i] = i;
  for (i64 state = 0; state < states; state += 2 * LANES) {
    wide least[2] = {(wide){0} + INFINITY, (wide){0} + INFINITY};
    wide_bits first = lanes + (uint32_t)state;
    wide_bits sources[2] = {(first >> gone) % LANES, ((first + LANES) >> gone) % LANES};
    for (i64 w = state; w < windows; w += states)
      for (int half = 0; half < 2; half++) {
        i64 then = (w + half * LANES) >> gone;
        wide miss = target - *(const wide *)(s->values + w + half * LANES);
        wide rest = next[then] - (wide){0};
        if (!repeated)  // an aligned vector holds the costs of all these lanes
          rest = permuted(*(const wide *)(next + (then & -LANES)), sources[half]);
        least[half] = smaller(least[half], miss * miss + rest);
      }
    *(wide *)(costs + state) = least[0], *(wide *)(costs + state + LANES) = least[1];
  }
}

// Fills in the costs of `count` steps from row `first`, given those after the last.
static void go_back(const search *s, const float *targets, int first, int count) {
  for (int i = count - 1; i >= 0; i--) {
    int row = first + i, fresh = stride_of(s, row - 1), gone = stride_of(s, row);
    float *costs = s->costs + i * s->states, target = targets[row & (BAND - 1)];
    if (1 << gone >= LANES) step_back(s, target, fresh, gone, costs + s->states, costs, true);
    else step_back(s, target, fresh, gone, costs + s->states, costs, false);
  }
}

// Follows the cheapest way for `count` steps, and returns the state that it reaches.
static i64 go_forward(const search *s, const float *targets, int first, int count, i64 state,
                      uint32_t *windows) {
  for (int i = 0; i < count; i++) {
    int row = first + i, gone = stride_of(s, row);
    const float *next = s->costs + (i + 1) * s->states;
    float least = INFINITY;
    windows[i] = state;
    for (i64 w = state; w < 1 << s->window; w += 1 << (s->window - stride_of(s, row - 1))) {
      float miss = targets[row & (BAND - 1)] - s->values[w], cost = miss * miss + next[w >> gone];
      if (cost < least) least = cost, windows[i] = w;
    }
    state = windows[i] >> gone;
  }
  return state;
}

static void closest_ring(const search *s, const float *targets, uint32_t *windows) {
  float *end = s->costs + BAND * s->states;
  memset(end, 0, s->states * sizeof(float));
  go_back(s, targets, -BAND / 2, BAND);
  i64 state = 0;
  float least = INFINITY;
  for (i64 i = 0; i < 1 << (s->window - stride_of(s, -1)); i++)
    if (s->costs[i] < least) least = s->costs[i], state = i;
  state = go_forward(s, targets, -BAND / 2, BAND / 2, state, windows);

  for (i64 i = 0; i < s->states; i++) end[i] = INFINITY;
  end[state] = 0;
  go_back(s, targets, 0, BAND);
  go_forward(s, targets, 0, BAND, state, windows);
}

static void search_band(const void *job, i64 index) {
  const trellis_job *j = job;
  i64 n = j->columns, states = 1 << (j->window - j->words / 2);
  float *values = scratch(TASK_SLOT, (1 << j->window) + (BAND + 1) * states);
  memcpy(values, j->values, sizeof(float) << j->window);  // to where vectors are aligned
  const search s = {values, j->words, j->window, values + (1 << j->window), states};
  const float *weight = j->weight + index * BAND * n, *carried = j->carried + index * BAND * n;
  const float *feedback = j->feedback + index / j->matrix_bands * n * n;
  float *errors = j->errors + index * BAND * n, scale = j->scales[index], targets[BAND];
  uint32_t *rings = j->rings + index * j->words * n, windows[BAND];
  for (i64 k = 0; k < n; k++) {
    for (int row = 0; row < BAND; row++) {
      float target = weight[row * n + k] + carried[row * n + k];
      for (i64 i = 0; i < k; i++) target += feedback[i * n + k] * errors[row * n + i];
      targets[row] = scale == 0 ? 0 : target / scale;
    }
    closest_ring(&s, targets, windows);
    for (int row = 0; row < BAND; row++) {
      errors[row * n + k] = weight[row * n + k] - scale * j->values[windows[row]];
      int bit = row * j->words / 2;
      uint64_t placed = (uint64_t)windows[row] << bit % 32;  // neighbours agree where they overlap
      rings[bit / 32 * n + k] |= placed;
      rings[(bit / 32 + 1) % j->words * n + k] |= placed >> 32;
    }
  }
}

// `rings` starts as zeros.
EXPORT void mh_trellis_sweep(const trellis_job *j, i64 bands) { parallel(bands, search_band, j); }
