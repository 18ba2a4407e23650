// Matrix products: OpenBLAS on one thread for each tile, and the pool across tiles.
#include "common.h"

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112, UPPER = 121 };

static void (*sgemm)(int, int, int, int, int, int, float, const float *, int, const float *, int,
                     float, float *, int);
static void (*ssyrk)(int, int, int, int, int, float, const float *, int, float, float *, int);

EXPORT void mh_set_blas(void *gemm_address, void *syrk_address) {
  sgemm = gemm_address;
  ssyrk = syrk_address;
}

void gemm(bool transpose_a, bool transpose_b, i64 m, i64 n, i64 k, float alpha, const float *a,
          i64 lda, const float *b, i64 ldb, float beta, float *c, i64 ldc) {
  sgemm(ROW_MAJOR, transpose_a ? TRANSPOSED : AS_IS, transpose_b ? TRANSPOSED : AS_IS, m, n, k,
        alpha, a, lda, b, ldb, beta, c, ldc);
}

typedef struct {
  bool transpose_a, transpose_b;
  i64 m, n, k, lda, ldb, ldc, step;
  float alpha, beta;
  const float *a, *b;
  float *c;
} product;

static void product_strip(const void *job, i64 index) {
  product p = *(const product *)job;
  i64 at = index * p.step;
  if (p.m >= p.n) {
    p.a += p.transpose_a ? at : at * p.lda;
    p.c += at * p.ldc;
    p.m = MIN(p.step, p.m - at);
  } else {
    p.b += p.transpose_b ? at * p.ldb : at;
    p.c += at;
    p.n = MIN(p.step, p.n - at);
  }
  gemm(p.transpose_a, p.transpose_b, p.m, p.n, p.k, p.alpha, p.a, p.lda, p.b, p.ldb, p.beta, p.c,
       p.ldc);
}

// A threaded cblas_sgemm, for MLX to call.
EXPORT void mh_sgemm(int order, int op_a, int op_b, int m, int n, int k, float alpha,
                     const float *a, int lda, const float *b, int ldb, float beta, float *c,
                     int ldc) {
  if (order != ROW_MAJOR || (double)m * n * k < 1 << 20) {
    sgemm(order, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    return;
  }
  i64 step = ceil_div(MAX(m, n), 16 * thread_count) * 16;
  product p = {op_a != AS_IS, op_b != AS_IS, m, n, k, lda, ldb, ldc, step, alpha, beta, a, b, c};
  parallel(ceil_div(MAX(m, n), step), product_strip, &p);
}

typedef struct {
  const float *x;
  float *out;
  i64 rows, width, tiles, step;
} gram_job;

// Tiles above the diagonal come first, because each is twice the work of one on it.
static void gram_tile(const void *job, i64 index) {
  const gram_job *g = job;
  i64 gap = g->tiles - 1;
  for (; index >= g->tiles - gap; gap--) index -= g->tiles - gap;
  i64 top = index * g->step, left = (index + gap) * g->step, width = g->width;
  i64 m = MIN(g->step, width - top), n = MIN(g->step, width - left);
  float *tile = g->out + top * width + left;
  if (gap == 0) ssyrk(ROW_MAJOR, UPPER, TRANSPOSED, n, g->rows, 1, g->x + top, width, 0, tile, width);
  else gemm(true, false, m, n, g->rows, 1, g->x + top, width, g->x + left, width, 0, tile, width);
  for (i64 j = 0; j < n; j++)
    for (i64 i = 0; i < (gap == 0 ? j : m); i++)
      g->out[(left + j) * width + top + i] = tile[i * width + j];
}

EXPORT void mh_gram(const float *x, float *out, i64 rows, i64 width) {
  i64 step = ceil_div(width, MAX(2, ceil_div(width, 768)));
  gram_job g = {x, out, rows, width, ceil_div(width, step), step};
  parallel(g.tiles * (g.tiles + 1) / 2, gram_tile, &g);
}
