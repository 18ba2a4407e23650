// The norm and the gate after delta_scan.cu. A warp takes one head of one token. Those of a
// sequence's last tokens also keep their inputs.
constexpr int EACH = VALUE_SIZE / 32;
const i64 item = group * (THREADS / 32) + t / 32, row = item / VALUE_HEADS;
const int head = item % VALUE_HEADS, lane = t % 32, kept = row % length - (length - (TAPS - 1));
if (row >= (i64)batch * length) return;
float values[EACH], z[EACH], squares = 0.0f;
UNROLL for (int i = 0; i < EACH; i++) {
  values[i] = read[item * VALUE_SIZE + 32 * i + lane], squares += values[i] * values[i];
  z[i] = (float)projected[row * PROJECTED + CHANNELS + head * VALUE_SIZE + 32 * i + lane];
}
const float shrink = RSQRT(warp_sum(squares) / VALUE_SIZE + EPS);
UNROLL for (int i = 0; i < EACH; i++)
  y[item * VALUE_SIZE + 32 * i + lane] = (T)(values[i] * shrink * (float)gain[32 * i + lane] * activate<SILU>(z[i]));
for (int channel = 32 * head + lane; kept >= 0 && channel < CHANNELS; channel += 32 * VALUE_HEADS)
  new_recent[(row / length * (TAPS - 1) + kept) * CHANNELS + channel] = projected[row * PROJECTED + channel];
