// transform(x) for a product, once for all its thread groups. A norm needs a row in one group.
constexpr int SPAN = ITEMS * THREADS, PIECES = (PADDED / 8 + SPAN - 1) / SPAN;
#if PLACED  // so many choices share a row of x, and each has a place of its own
AWAIT();
const i64 first_row = (int)group / PIECES / PLACED;
const int place = places[(int)group / PIECES];
#else
const i64 first_row = (int)group / PIECES;
const int place = first_row;
#endif
const int token = place % TOKENS, first_chunk = (int)group % PIECES * SPAN;
uint4* const laid = (uint4*)staged + (i64)(place / TOKENS) * (PADDED / 128 * LAID_BLOCK);
auto await_x = [&] { AWAIT(); };
auto meanwhile = [] {};

#include "lay_out.cu"
