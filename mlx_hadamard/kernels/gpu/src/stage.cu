// transform(x) for product.cu, once for all its thread groups. A thread group takes a token.
#include "prefetch_vectors.cu"
AWAIT();
const int token = group;
const i64 first = group * (WIDTH / 8), end = first + WIDTH / 8;
uint4* const laid = (uint4*)staged;

#include "prepare.h"
#include "lay_out.cu"
