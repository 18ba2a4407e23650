// transform(x) for a product, once for all its thread groups. A norm needs a row in one group.
constexpr int SPAN = ITEMS * THREADS, PIECES = (PADDED / 8 + SPAN - 1) / SPAN;
#include "prefetch_vectors.cu"
AWAIT();
#if PLACED  // so many choices share a row of x, and each has a place of its own
const int row = (int)group / PIECES / PLACED, place = places[(int)group / PIECES];
#else
const int row = (int)group / PIECES, place = row;
#endif
const int token = place % TOKENS, first_chunk = (int)group % PIECES * SPAN;
const i64 first = (i64)row * (WIDTH / 8) + min(first_chunk, WIDTH / 8 - 1), end = (i64)(row + 1) * (WIDTH / 8);
uint4* const laid = (uint4*)staged + (i64)(place / TOKENS) * (PADDED / 128 * LAID_BLOCK);

#include "prepare.h"
#include "lay_out.cu"
