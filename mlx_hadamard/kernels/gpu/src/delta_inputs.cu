// A prompt's q, k and v after their convolution and norms, and each head's decay and beta.
// A warp takes RUN tokens of one head.
constexpr int HEADS = 2 * KEY_HEADS + VALUE_HEADS, EACH = (KEY_SIZE > VALUE_SIZE ? KEY_SIZE : VALUE_SIZE) / 32;
const int item = (int)group * (THREADS / 32) + t / 32, lane = t % 32, runs = (length + RUN - 1) / RUN;
const int head = item % HEADS, first = item / HEADS % runs * RUN, sequence = item / HEADS / runs;
if (sequence >= batch) return;
const int value_head = head - 2 * KEY_HEADS, size = value_head < 0 ? KEY_SIZE : VALUE_SIZE;
const int start = head * KEY_SIZE + max(value_head, 0) * (VALUE_SIZE - KEY_SIZE);
const i64 first_row = (i64)sequence * length;

T window[EACH][TAPS - 1 + RUN];
float own_taps[EACH][TAPS];
UNROLL for (int i = 0; i < EACH; i++) {
  const int channel = start + (32 * i + lane) % size;
  UNROLL for (int tap = 0; tap < TAPS; tap++) own_taps[i][tap] = (float)taps[channel * TAPS + tap];
  UNROLL for (int n = 0; n < TAPS - 1 + RUN; n++) {
    const int token = min(first + n - (TAPS - 1), length - 1);
    const bool earlier = n < TAPS - 1 && token < 0;
    window[i][n] = *(earlier ? recent + ((i64)(sequence + 1) * (TAPS - 1) + token) * CHANNELS + channel
                             : projected + (first_row + token) * PROJECTED + channel);
  }
}
UNROLL for (int n = 0; n < RUN; n++) {
  float values[EACH], squares = 0.0f;
  UNROLL for (int i = 0; i < EACH; i++) {
    float convolved = 0.0f;
    UNROLL for (int tap = 0; tap < TAPS; tap++) convolved += (float)window[i][n + tap] * own_taps[i][tap];
    values[i] = 32 * i < size ? activate<SILU>(convolved) : 0.0f;
    squares += values[i] * values[i];
  }
  const float shrink = value_head < 0 ? RSQRT((warp_sum(squares) + 1e-6f) * (head < KEY_HEADS ? KEY_SIZE : 1)) : 1.0f;
  UNROLL for (int i = 0; i < EACH; i++)
    if (32 * i < size && first + n < length) mixed[(first_row + first + n) * CHANNELS + start + 32 * i + lane] = values[i] * shrink;
}

if (value_head < 0 || lane >= RUN || first + lane >= length) return;
const i64 row = first_row + first + lane;
const float step = (float)steps[row * GATES + GATES - VALUE_HEADS + value_head] + (float)step_biases[value_head];
float* const own = gates + 2 * (row * VALUE_HEADS + value_head);
own[0] = EXP(-EXP((float)log_rates[value_head]) * softplus(step));
own[1] = logistic_times(1.0f, (float)updates[row * GATES + UPDATES_AT + value_head]);
