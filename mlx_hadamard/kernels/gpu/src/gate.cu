// y = f(gate) * up. With a HEAD, a row of `gate` has that many values before each HEAD that counts.
const i64 at = group * THREADS + t, row = at / WIDTH;
if (row >= rows) return;
const int column = at % WIDTH;
constexpr int RUN = HEAD ? HEAD : 1;
const float g = (float)gate[row * GATE_WIDTH + (HEAD ? column + (column / RUN + 1) * RUN : column)], u = (float)up[at];
#if ACTIVATION
y[at] = (T)(activate<ACTIVATION>(g) * u);
#elif CLAMPED
y[at] = (T)clamped(g, u, SLOPE, LIMIT);
#else
y[at] = (T)logistic_times(u, g);
#endif
