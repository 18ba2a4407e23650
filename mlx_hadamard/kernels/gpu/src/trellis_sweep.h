// The search of kernels/viterbi.py. A thread group takes a band, and its threads share the states.
// Each step's choices go to device memory, where one thread then follows them forward.
constexpr int STATES = 1 << (WINDOW - WORDS / 2), OWN = (1 << WINDOW) / THREADS;
const int columns = weight_shape[1];
const auto choices = trail + group * BAND * STATES;
#define STRIDE(row) ((WORDS + ((row) & 1)) / 2)

// A thread tries the same windows at every step, so with enough registers it keeps their values.
#if KEPT
float values[OWN];
UNROLL for (int j = 0; j < OWN; j++) values[j] = window_value(j * THREADS + t) * HASH_SCALE;
#define VALUE(j) values[j]
#else
#define VALUE(j) (window_value((j) * THREADS + t) * HASH_SCALE)
#endif

SHARED float costs[2][STATES], targets[BAND];
SHARED unsigned windows[BAND], seam;
for (int band = group; band < scales_shape[0]; band += MOST_GROUPS) {
  const float scale = scales[band];
  const int first = band / (scales_shape[0] / (feedback_shape[0] / columns)) * columns;
  const i64 own = ((i64)band * BAND + t % BAND) * columns;
  for (int k = 0; k < columns; k++) {
    if (t < BAND) {
      float target = weight[own + k] + carried[own + k];
      for (int i = 0; i < k; i++) target += feedback[(first + i) * columns + k] * errors[own + i];
      targets[t] = scale == 0.0f ? 0.0f : target / scale;
    }
    for (int closed = 0; closed < 2; closed++) {  // first with the seam in the middle
      for (int s = t; s < STATES; s += THREADS) costs[0][s] = closed && s != seam ? 1e30f : 0.0f;
      BARRIER();
      for (int pair = BAND - 2; pair >= 0; pair -= 2) {
        UNROLL for (int odd = 1; odd >= 0; odd--) {
          const int row = pair + odd, many = (1 << (WINDOW - STRIDE(odd + 1))) / THREADS;
          const float target = targets[closed ? row : row ^ (BAND / 2)];
          UNROLL for (int state = 0; state < many; state++) {
            float least = 3e38f;
            int best = 0;
            UNROLL for (int fresh = 0; fresh < OWN / many; fresh++) {
              const int j = fresh * many + state;
              const float miss = target - VALUE(j);
              const int next = (j * THREADS >> STRIDE(odd)) + (t >> STRIDE(odd));
              const float cost = miss * miss + costs[1 - odd][next];
              if (cost < least) least = cost, best = fresh;
            }
            costs[odd][state * THREADS + t] = least;
            choices[row * STATES + state * THREADS + t] = best;
          }
          BARRIER();
        }
      }
      const int count = 1 << (WINDOW - STRIDE(1));
      if (!closed && t < BAND) {  // the cheapest start, among each thread's share of them
        unsigned best = t * (count / BAND);
        for (unsigned s = best; s < (t + 1) * (count / BAND); s++)
          best = costs[0][s] < costs[0][best] ? s : best;
        windows[t] = best;
      }
      DEVICE_BARRIER();
      BARRIER();
      if (t == 0) {
        unsigned state = closed ? seam : windows[0];
        for (int i = 1; i < BAND && !closed; i++)
          state = costs[0][windows[i]] < costs[0][state] ? windows[i] : state;
        for (int row = 0; row < (closed ? BAND : BAND / 2); row++) {
          windows[row] = (unsigned)choices[row * STATES + state] << (WINDOW - STRIDE(row + 1)) | state;
          state = windows[row] >> STRIDE(row);
        }
        seam = state;
      }
      DEVICE_BARRIER();
      BARRIER();
    }
    if (t < BAND) errors[own + k] = weight[own + k] - scale * (window_value(windows[t]) * HASH_SCALE);
    if (t < WORDS) {
      unsigned word = 0;
      for (int i = 0; i < 32; i++) {  // each bit comes from the last window that holds it
        const int bit = 32 * t + i, row = (2 * bit + 1) / WORDS;
        word |= (windows[row] >> (bit - row * WORDS / 2) & 1) << i;
      }
      rings[((i64)band * WORDS + t) * columns + k] = word;
    }
  }
}
