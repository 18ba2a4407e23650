// Gives each choice a place in one of `blocks` blocks of TOKENS, whose choices are all of one expert.
// `owners` is the inverse of `places`. What is left over there, and among the `experts`, is -1.
// The order within an expert varies from run to run, and no product depends on it.
SHARED unsigned counts[THREADS], next[THREADS];
counts[t] = 0;
ROLLED for (int i = t; i < blocks * TOKENS; i += THREADS) owners[i] = -1;
ROLLED for (int i = t; i < blocks; i += THREADS) experts[i] = -1;
BARRIER();
ROLLED for (int i = t; i < choices; i += THREADS) atomicAdd(counts + indices[i], 1);
BARRIER();
int first = 0;
ROLLED for (int other = 0; counts[t] && other < t; other++) first += (counts[other] + TOKENS - 1) / TOKENS;
ROLLED for (int i = 0; i * TOKENS < counts[t]; i++) experts[first + i] = t;
next[t] = first * TOKENS;
BARRIER();
ROLLED for (int i = t; i < choices; i += THREADS) owners[places[i] = atomicAdd(next + indices[i], 1)] = i;
