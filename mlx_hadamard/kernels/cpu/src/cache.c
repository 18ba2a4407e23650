// Attention over a packed cache, which is unpacked a segment at a time and never rotated back.
#include "kernels.h"

#define SEGMENT 128

static void attend_rows(const packed_job *j, i64 head, i64 top, i64 rows) {
  const matrix *keys = j->keys.packed, *values = j->values.packed;
  i64 size = keys->columns, value_size = values->columns, total = j->far + j->near;
  const float *q = j->q + (head * j->rows + top) * size;
  float *y = j->y + (head * j->rows + top) * value_size;
  float *scores = scratch(CALLER_SLOT, rows * (total + size + value_size));
  float *turned = scores + rows * total, *mixed = turned + rows * size;

  for (i64 r = 0; r < rows; r++)
    for (i64 i = 0; i < size; i++)
      turned[r * size + i] = q[r * size + i] / j->keys.multiplier[head * size + i];
  hadamard(turned, rows * size, keys->group);
  for (i64 at = 0; at < j->far; at += SEGMENT) {
    i64 count = MIN(SEGMENT, j->far - at), first = head * keys->rows + at;
    for (i64 r = 0; r < rows; r++) {
      float shift = j->scale * dot(q + r * size, j->keys.offsets + first / SEGMENT * size, size);
      for (i64 i = 0; i < count; i++) scores[r * total + at + i] = shift;
    }
    gemm(false, true, rows, count, size, j->scale, turned, size, unpack(keys, first, count), size,
         1, scores + at, total);
  }
  gemm(false, true, rows, j->near, size, j->scale, q, size, j->keys.precise + head * j->near * size,
       size, 0, scores + j->far, total);

  for (i64 r = 0; r < rows; r++) {
    i64 seen = total - j->length + (top + r) % j->length + 1;
    float *p = scores + r * total, peak = row_max(p, seen), sum = 0;
#pragma omp simd reduction(+ : sum)
    for (i64 i = 0; i < seen; i++) sum += p[i] = p[i] - peak < -40 ? 0 : fast_exp(p[i] - peak);
    for (i64 i = 0; i < total; i++) p[i] = i < seen ? p[i] / sum : 0;
  }

  gemm(false, false, rows, value_size, j->near, 1, scores + j->far, total,
       j->values.precise + head * j->near * value_size, value_size, 0, y, value_size);
  for (i64 at = 0; at < j->far; at += SEGMENT) {
    i64 count = MIN(SEGMENT, j->far - at), first = head * values->rows + at;
    const float *offset = j->values.offsets + first / SEGMENT * value_size;
    gemm(false, false, rows, value_size, count, 1, scores + at, total, unpack(values, first, count),
         value_size, at > 0, mixed, value_size);
    for (i64 r = 0; r < rows; r++) {
      float mass = 0;
#pragma omp simd reduction(+ : mass)
      for (i64 i = 0; i < count; i++) mass += scores[r * total + at + i];
      for (i64 i = 0; i < value_size; i++) y[r * value_size + i] += mass * offset[i];
    }
  }
  hadamard(mixed, rows * value_size, values->group);
  for (i64 r = 0; r < rows; r++)
    for (i64 i = 0; i < value_size; i++)
      y[r * value_size + i] += mixed[r * value_size + i] / j->values.multiplier[head * value_size + i];
}

#define ROWS_A_TASK 48

static void attend_task(const void *job, i64 index) {
  const packed_job *j = job;
  i64 tasks = ceil_div(j->rows, ROWS_A_TASK), top = index % tasks * ROWS_A_TASK;
  attend_rows(j, index / tasks, top, MIN(ROWS_A_TASK, j->rows - top));
}

// `heads` counts those of the whole batch. At least one token is packed.
EXPORT void mh_packed_attention(const packed_job *j, i64 heads) {
  parallel(heads * ceil_div(j->rows, ROWS_A_TASK), attend_task, j);
}
