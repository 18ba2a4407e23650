// y = the weighted sum of a token's CHOSEN results + sigmoid(shared_gate) * shared + residual
const i64 at = group * THREADS + t, token = at / WIDTH;
if (token >= tokens) return;
float total = 0.0f;
UNROLL for (int i = 0; i < CHOSEN; i++)
  total += (float)weights[token * CHOSEN + i] * (float)results[(token * CHOSEN + i) * WIDTH + at % WIDTH];
#if SHARED_EXPERT
total += logistic_times((float)shared[at], (float)shared_gate[token]);
#endif
#if RESIDUAL
total += (float)residual[at];
#endif
y[at] = (T)total;
