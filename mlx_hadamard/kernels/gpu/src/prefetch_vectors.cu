// Those of prepare.h, which no earlier kernel has brought into the cache.
#if NORM
prefetch_all(gain, WIDTH);
#endif
#if BLOCK
prefetch_all(multiplier, WIDTH);
#endif
