// A thread group takes a token: its CHOSEN highest logits, and their weights. A thread takes an
// expert, and counts those that come before it.
SHARED float scores[EXPERTS], partial[32];
const float own = t < EXPERTS ? fmaxf((float)logits[group * EXPERTS + t], -3e38f) : -3e38f;  // never NaN
if (t < EXPERTS) scores[t] = own;
BARRIER();
int rank = t < EXPERTS ? 0 : CHOSEN;
float peak = own;
#pragma unroll 16
for (int other = 0; other < EXPERTS * (t / 32 * 32 < EXPERTS); other++) {
  rank += scores[other] > own || (scores[other] == own && other < t);
  peak = fmaxf(peak, scores[other]);
}
float share = t < EXPERTS && (AMONG_ALL || rank < CHOSEN) ? EXP(own - peak) : 0.0f;
share = DIVIDE(share, group_sum<THREADS / 32>(share, partial, t));
if (rank >= CHOSEN) return;
#if SCALED
share *= (float)expert_scales[t];
#endif
indices[group * CHOSEN + rank] = t, weights[group * CHOSEN + rank] = (T)share;
