// The delta rule over a prompt, from delta_inputs.cu. The rows of a head's state are independent, so
// a thread group takes ROWS of them, in registers. It copies RUN tokens while it works on as many.
constexpr int ROWS = THREADS / LANES, FOURS = KEY_SIZE / LANES / 4, SLABS = VALUE_SIZE / ROWS;
constexpr int KEY = KEY_SIZE / 4, TOKEN = 2 * KEY + ROWS / 4 + 1;  // q, k, v and the gates, in fours
const int head = (int)group / SLABS % VALUE_HEADS, first_row = (int)group % SLABS * ROWS;
const int key_head = head / (VALUE_HEADS / KEY_HEADS), row = t / LANES, lane = t % LANES;
const i64 first_token = group / SLABS / VALUE_HEADS * length, first_state = (group * ROWS + row) * KEY_SIZE + 4 * lane;
float4* const staged = (float4*)dynamic_shared;

auto refill = [&](int first) {
  float4* const slot = staged + first % (2 * RUN) * TOKEN;
  ROLLED for (int i = t; i < RUN * TOKEN && first + i / TOKEN < length; i += THREADS) {
    const i64 token = first_token + first + i / TOKEN;
    const int part = min(i % TOKEN / KEY, 2), within = 4 * (i % TOKEN - part * KEY);
    const int start = part * KEY_HEADS * KEY_SIZE + (part < 2 ? key_head * KEY_SIZE : head * VALUE_SIZE + first_row);
    if (i % TOKEN < TOKEN - 1) start_copy<16>(slot + i, mixed + token * CHANNELS + start + within);
    else start_copy<8>(slot + i, gates + 2 * (token * VALUE_HEADS + head));
  }
  end_copies();
};
auto row_sum = [](float x) -> float {
  UNROLL for (int mask = 1; mask < LANES; mask *= 2) x += SHUFFLE_XOR(x, mask);
  return x;
};

refill(0);
float memory[FOURS][4];
UNROLL for (int i = 0; i < 4 * FOURS; i++) memory[i / 4][i % 4] = state[first_state + i / 4 * 4 * LANES + i % 4];
ROLLED for (int first = 0; first < length; first += RUN) {
  await_copies<0>();
  BARRIER();
  refill(first + RUN);
  const int count = min(RUN, length - first);
#pragma unroll 4
  for (int n = 0; n < count; n++) {
    const float4* const own = staged + (first % (2 * RUN) + n) * TOKEN;
    float4 q[FOURS], k[FOURS];
    UNROLL for (int i = 0; i < FOURS; i++) q[i] = own[i * LANES + lane], k[i] = own[KEY + i * LANES + lane];
    const float value = ((const float*)(own + 2 * KEY))[row], decay = own[TOKEN - 1].x, beta = own[TOKEN - 1].y;
    float recalled[4] = {}, answer[4] = {};
    UNROLL for (int i = 0; i < 4 * FOURS; i++) recalled[i % 4] += memory[i / 4][i % 4] * ((const float*)k)[i];
    const float change = (value - decay * row_sum((recalled[0] + recalled[1]) + (recalled[2] + recalled[3]))) * beta;
    UNROLL for (int i = 0; i < 4 * FOURS; i++) {
      float& cell = memory[i / 4][i % 4];
      cell = fmaf(((const float*)k)[i], change, cell * decay);
      answer[i % 4] += cell * ((const float*)q)[i];
    }
    const float total = row_sum((answer[0] + answer[1]) + (answer[2] + answer[3]));
    if (lane == 0) read[((first_token + first + n) * VALUE_HEADS + head) * VALUE_SIZE + first_row + row] = total;
  }
}
UNROLL for (int i = 0; i < 4 * FOURS; i++) new_state[first_state + i / 4 * 4 * LANES + i % 4] = memory[i / 4][i % 4];
