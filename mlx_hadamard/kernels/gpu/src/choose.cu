// Finds the expert of choice `first_token` from its token's logits, as route.cu would. One thread
// group of each token writes the whole route, to `indices` and `weights`.
SHARED unsigned chosen;
{
  const i64 routed_token = first_token / CHOSEN;
  // A 16-bit logit leaves 13 bits of a float32 free. They hold its index, so keys are never equal.
  constexpr int HELD = (ROUTED + 31) / 32;
  constexpr unsigned INDEX = 0x1fff;
  auto logit_of = [](unsigned key) -> float { return BITS_FLOAT((key >> 31 ? key ^ 0x80000000u : ~key) & ~INDEX); };
  unsigned keys[HELD] = {}, own = 0, below = 0;
  if (warp == 0) {
    UNROLL for (int i = 0; i < HELD; i++) {
      const int index = 32 * i + lane;
      const unsigned bits = FLOAT_BITS(fmaxf((float)logits[routed_token * ROUTED + min(index, ROUTED - 1)], -3e38f) + 0.0f);
      keys[i] = index < ROUTED ? ((bits >> 31 ? ~bits : bits | 0x80000000u) & ~INDEX) | (INDEX - index) : 0;
    }
    UNROLL for (int rank = 0; rank < CHOSEN; rank++) {
      unsigned best = 0;
      UNROLL for (int i = 0; i < HELD; i++) best = max(best, keys[i] - below);  // lower keys wrap round
      below += __reduce_max_sync(0xffffffffu, best);
      if (lane == rank) own = below;
    }
    if (lane == first_token % CHOSEN) chosen = INDEX - (own & INDEX);
  }
  BARRIER();
  if (warp == 0 && first_tile == 0 && first_token % CHOSEN == 0) {
    const unsigned index = INDEX - (own & INDEX);
    const float peak = logit_of(SHUFFLE(own, 0)), share = lane < CHOSEN ? EXP(logit_of(own) - peak) : 0.0f;
    float mass = AMONG_ALL ? 0.0f : share;
    UNROLL for (int i = 0; i < HELD * AMONG_ALL; i++) mass += keys[i] ? EXP(logit_of(keys[i]) - peak) : 0.0f;
    float weight = DIVIDE(share, warp_sum(mass));
#if SCALED
    weight *= (float)expert_scales[lane < CHOSEN ? index : 0];
#endif
    if (lane < CHOSEN) indices[first_token + lane] = index, weights[first_token + lane] = weight;
  }
}
