// The search of kernels/viterbi.py. A thread group takes a band, and its threads share the states.
// Each step's choices go to device memory, where one thread then follows them forward.
const int columns = weight_shape[1], words = settings[0], window = settings[1];
const int states = 1 << (window - words / 2);
const auto choices = trail + group * BAND * states;
#define STRIDE(row) ((words + ((row) & 1)) / 2)

SHARED float costs[2][MOST_STATES], targets[BAND];
SHARED unsigned windows[BAND], seam;
for (int band = group; band < scales_shape[0]; band += MOST_GROUPS) {
  const float scale = scales[band];
  const i64 own = ((i64)band * BAND + t % BAND) * columns;
  for (int k = 0; k < columns; k++) {
    if (t < BAND) {
      float target = weight[own + k] + carried[own + k];
      for (int i = 0; i < k; i++) target += feedback[i * columns + k] * errors[own + i];
      targets[t] = scale == 0.0f ? 0.0f : target / scale;
    }
    for (int closed = 0; closed < 2; closed++) {  // first with the seam in the middle
      for (int s = t; s < states; s += THREADS) costs[0][s] = closed && s != seam ? 1e30f : 0.0f;
      BARRIER();
      for (int row = BAND - 1; row >= 0; row--) {
        const int gone = STRIDE(row), count = 1 << (window - STRIDE(row + 1));
        const float target = targets[closed ? row : row ^ (BAND / 2)];
        for (int s = t; s < count; s += THREADS) {
          float least = 3e38f;
          unsigned best = s;
          for (unsigned w = s; w < 1u << window; w += 2 * count) {
            UNROLL for (int i = 0; i < 2; i++) {
              const unsigned tried = w + i * count;
              const float miss = target - window_value(tried) * HASH_SCALE;
              const float cost = miss * miss + costs[~row & 1][tried >> gone];
              if (cost < least) least = cost, best = tried;
            }
          }
          costs[row & 1][s] = least;
          choices[row * states + s] = best >> (window - STRIDE(row + 1));
        }
        BARRIER();
      }
      const int count = 1 << (window - STRIDE(1));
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
          windows[row] = (unsigned)choices[row * states + state] << (window - STRIDE(row + 1)) | state;
          state = windows[row] >> STRIDE(row);
        }
        seam = state;
      }
      DEVICE_BARRIER();
      BARRIER();
    }
    if (t < BAND) errors[own + k] = weight[own + k] - scale * (window_value(windows[t]) * HASH_SCALE);
    if (t < words) {
      unsigned word = 0;
      for (int i = 0; i < 32; i++) {  // each bit comes from the last window that holds it
        const int bit = 32 * t + i, row = (2 * bit + 1) / words;
        word |= (windows[row] >> (bit - row * words / 2) & 1) << i;
      }
      rings[((i64)band * words + t) * columns + k] = word;
    }
  }
}
