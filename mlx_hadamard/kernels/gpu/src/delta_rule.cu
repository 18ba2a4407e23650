// One token through a gated delta net, from its projections to the input of its output layer.
// A thread group takes a value head. A warp takes ROWS rows of that head's state, KEY_SIZE wide.
constexpr int WARPS = THREADS / 32, ROWS = VALUE_SIZE / WARPS, EACH = KEY_SIZE / 32;
constexpr int CHANNELS = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE, SHARING = VALUE_HEADS / KEY_HEADS;
const int batch = (int)group / VALUE_HEADS, head = (int)group % VALUE_HEADS, lane = t % 32;
const int part = min(t / KEY_SIZE, 2), within = part < 2 ? t % KEY_SIZE : min(t - 2 * KEY_SIZE, VALUE_SIZE - 1);
const int channel = part * KEY_HEADS * KEY_SIZE + (part < 2 ? head / SHARING * KEY_SIZE : head * VALUE_SIZE) + within;
const i64 first_state = (group * VALUE_SIZE + t / 32 * ROWS) * KEY_SIZE + lane;

float memory[ROWS][EACH], convolved = 0.0f;
UNROLL for (int i = 0; i < ROWS * EACH; i++) memory[i / EACH][i % EACH] = state[first_state + 32 * i];
T window[TAPS];
UNROLL for (int tap = 0; tap < TAPS - 1; tap++) {
  window[tap] = recent[((i64)batch * (TAPS - 1) + tap) * CHANNELS + channel];
  convolved += (float)window[tap] * (float)taps[channel * TAPS + tap];
}
const float last_tap = (float)taps[channel * TAPS + TAPS - 1], own_gain = (float)gain[t % VALUE_SIZE];
const float rate = EXP((float)log_rates[head]), step_bias = (float)step_biases[head];
AWAIT();

const T* const own = projected + (i64)batch * PROJECTED;
window[TAPS - 1] = own[channel];
const float z = (float)own[CHANNELS + head * VALUE_SIZE + t % VALUE_SIZE];
const float beta = logistic_times(1.0f, (float)updates[(i64)batch * GATES + UPDATES_AT + head]);
const float step = (float)steps[(i64)(batch + 1) * GATES - VALUE_HEADS + head] + step_bias;
const float decay = EXP(-rate * (fmaxf(step, 0.0f) + log1pf(EXP(-fabsf(step)))));
SHARED float qkv[2 * KEY_SIZE + VALUE_SIZE], read[VALUE_SIZE];
if (t < 2 * KEY_SIZE + VALUE_SIZE) {
  qkv[t] = activate<SILU>(convolved + (float)window[TAPS - 1] * last_tap);
  UNROLL for (int tap = 1; tap < TAPS; tap++)
    if (part == 2 || head % SHARING == 0) new_recent[((i64)batch * (TAPS - 1) + tap - 1) * CHANNELS + channel] = window[tap];
}
BARRIER();

float unit[2][EACH];  // the query and the key
UNROLL for (int side = 0; side < 2; side++) {
  float squares = 0.0f;
  UNROLL for (int i = 0; i < EACH; i++) unit[side][i] = qkv[side * KEY_SIZE + 32 * i + lane], squares += unit[side][i] * unit[side][i];
  const float shrink = RSQRT((warp_sum(squares) + 1e-6f) * (side ? 1 : KEY_SIZE));
  UNROLL for (int i = 0; i < EACH; i++) unit[side][i] *= shrink;
}
UNROLL for (int row = 0; row < ROWS; row++) {
  float recalled = 0.0f, answer = 0.0f;
  UNROLL for (int i = 0; i < EACH; i++) recalled += memory[row][i] * unit[1][i];
  const float change = (qkv[2 * KEY_SIZE + t / 32 * ROWS + row] - decay * warp_sum(recalled)) * beta;
  UNROLL for (int i = 0; i < EACH; i++) {
    const float now = new_state[first_state + 32 * (row * EACH + i)] = memory[row][i] * decay + unit[1][i] * change;
    answer += now * unit[0][i];
  }
  answer = warp_sum(answer);
  if (lane == 0) read[t / 32 * ROWS + row] = answer;
}
BARRIER();

float squares = 0.0f;
for (int i = lane; i < VALUE_SIZE; i += 32) squares += read[i] * read[i];
const float shrink = RSQRT(warp_sum(squares) / VALUE_SIZE + EPS);
if (t < VALUE_SIZE) y[group * VALUE_SIZE + t] = (T)(read[t] * shrink * own_gain * activate<SILU>(z));
