// LENGTH tokens through a gated delta net, from their projections to the input of its output layer.
// A thread group takes a value head. A warp takes ROWS rows of that head's state, KEY_SIZE wide.
constexpr int WARPS = THREADS / 32, ROWS = VALUE_SIZE / WARPS, EACH = KEY_SIZE / 32;
constexpr int SHARING = VALUE_HEADS / KEY_HEADS;
const int batch = (int)group / VALUE_HEADS, head = (int)group % VALUE_HEADS, lane = t % 32;
const int part = min(t / KEY_SIZE, 2), within = part < 2 ? t % KEY_SIZE : min(t - 2 * KEY_SIZE, VALUE_SIZE - 1);
const int channel = part * KEY_HEADS * KEY_SIZE + (part < 2 ? head / SHARING * KEY_SIZE : head * VALUE_SIZE) + within;
const i64 first_state = (group * VALUE_SIZE + t / 32 * ROWS) * KEY_SIZE + lane;

float memory[ROWS][EACH], own_taps[TAPS];
UNROLL for (int i = 0; i < ROWS * EACH; i++) memory[i / EACH][i % EACH] = state[first_state + 32 * i];
T window[TAPS - 1 + LENGTH];
UNROLL for (int tap = 0; tap < TAPS; tap++) {
  if (tap < TAPS - 1) window[tap] = recent[((i64)batch * (TAPS - 1) + tap) * CHANNELS + channel];
  own_taps[tap] = (float)taps[channel * TAPS + tap];
}
const float own_gain = (float)gain[t % VALUE_SIZE];
const float rate = EXP((float)log_rates[head]), step_bias = (float)step_biases[head];
AWAIT();

// Only the state passes from token to token. All else is done for them together, before and after.
constexpr int WRITTEN = (LENGTH * VALUE_SIZE + THREADS - 1) / THREADS;
const i64 first_token = (i64)batch * LENGTH;
float z[WRITTEN];
UNROLL for (int n = 0; n < LENGTH; n++) window[TAPS - 1 + n] = projected[(first_token + n) * PROJECTED + channel];
UNROLL for (int n = 0; n < WRITTEN; n++) {
  const int token = min((n * THREADS + t) / VALUE_SIZE, LENGTH - 1);
  z[n] = (float)projected[(first_token + token) * PROJECTED + CHANNELS + head * VALUE_SIZE + t % VALUE_SIZE];
}
const i64 gates = (first_token + min(lane, LENGTH - 1)) * GATES;  // a lane takes a token's
const float own_beta = logistic_times(1.0f, (float)updates[gates + UPDATES_AT + head]);
const float step = (float)steps[gates + GATES - VALUE_HEADS + head] + step_bias;
const float own_decay = EXP(-rate * softplus(step));
float(*const qkv)[2 * KEY_SIZE + VALUE_SIZE] = (float(*)[2 * KEY_SIZE + VALUE_SIZE])dynamic_shared;
float(*const read)[VALUE_SIZE] = (float(*)[VALUE_SIZE])(qkv + LENGTH);
if (t < 2 * KEY_SIZE + VALUE_SIZE) {
  UNROLL for (int n = 0; n < LENGTH; n++) {
    float convolved = 0.0f;
    UNROLL for (int tap = 0; tap < TAPS; tap++) convolved += (float)window[n + tap] * own_taps[tap];
    qkv[n][t] = activate<SILU>(convolved);
  }
  UNROLL for (int tap = 0; tap < TAPS - 1; tap++)
    if (part == 2 || head % SHARING == 0) new_recent[((i64)batch * (TAPS - 1) + tap) * CHANNELS + channel] = window[LENGTH + tap];
}
BARRIER();

ROLLED for (int n = 0; n < LENGTH; n++) {
  const float beta = SHUFFLE(own_beta, n), decay = SHUFFLE(own_decay, n);
  float unit[2][EACH];  // the query and the key
  UNROLL for (int side = 0; side < 2; side++) {
    float squares = 0.0f;
    UNROLL for (int i = 0; i < EACH; i++) unit[side][i] = qkv[n][side * KEY_SIZE + 32 * i + lane], squares += unit[side][i] * unit[side][i];
    const float shrink = RSQRT((warp_sum(squares) + 1e-6f) * (side ? 1 : KEY_SIZE));
    UNROLL for (int i = 0; i < EACH; i++) unit[side][i] *= shrink;
  }
  UNROLL for (int row = 0; row < ROWS; row++) {
    float recalled = 0.0f, answer = 0.0f;
    UNROLL for (int i = 0; i < EACH; i++) recalled += memory[row][i] * unit[1][i];
    const float change = (qkv[n][2 * KEY_SIZE + t / 32 * ROWS + row] - decay * warp_sum(recalled)) * beta;
    UNROLL for (int i = 0; i < EACH; i++) answer += (memory[row][i] = memory[row][i] * decay + unit[1][i] * change) * unit[0][i];
    answer = warp_sum(answer);
    if (lane == 0) read[n][t / 32 * ROWS + row] = answer;
  }
}
UNROLL for (int i = 0; i < ROWS * EACH; i++) new_state[first_state + 32 * i] = memory[i / EACH][i % EACH];
BARRIER();

UNROLL for (int n = 0; n < WRITTEN; n++) {
  const int token = (n * THREADS + t) / VALUE_SIZE;
  const float* const own = read[min(token, LENGTH - 1)];
  float squares = 0.0f;
  UNROLL for (int i = lane; i - lane < VALUE_SIZE; i += 32) squares += i < VALUE_SIZE ? own[i] * own[i] : 0.0f;
  const float normed = own[t % VALUE_SIZE] * RSQRT(warp_sum(squares) / VALUE_SIZE + EPS) * own_gain;
  if (token < LENGTH) y[((first_token + token) * VALUE_HEADS + head) * VALUE_SIZE + t % VALUE_SIZE] = (T)(normed * activate<SILU>(z[n]));
}
