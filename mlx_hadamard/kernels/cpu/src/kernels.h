// The operands, mirrored by structs.py, and the kernels that call one another.
#pragma once

#include "common.h"

// transform.c
enum function { SILU, GELU, GELU_TANH };
typedef struct {
  const float *gain, *shift;
  float eps;
  bool centred;
} norm;
typedef struct {
  const float *multiplier;
  i64 block;
} rotation;
typedef struct {
  enum function function;
  bool gated;
} activation;
typedef struct {
  i64 group;  // 0 for no rounding
  float largest, steps;
} rounding;
void hadamard(float *x, i64 width, i64 block);
// The step of one group of activations, and one of them as a whole number of steps.
INLINE float group_step(rounding r, const float *x) {
  float peak = 1e-30f;
#pragma omp simd reduction(max : peak)
  for (i64 i = 0; i < r.group; i++) peak = MAX(peak, __builtin_fabsf(x[i]));
  return peak / r.steps;
}
INLINE float level(rounding r, float x, float step) {
  return round_even(MIN(MAX(x / step, -r.largest), r.largest));
}
void normalize(const norm *n, const float *x, float *y, i64 width);
EXPORT void mh_transform(const float *x, float *y, i64 rows, i64 width, const norm *n,
                         const activation *a, const rotation *r, bool transposed,
                         const rounding *q);

// trellis.c
#define BAND 64  // rows that a ring runs down
#define MIXED_ROWS 32
typedef struct {
  uint32_t start, words, mask;
} band;
typedef struct {
  const band *bands;
  const float *output_scales;
  const int32_t *order;  // the row that is stored at each position, unless they are in order
  bool mixed;
} trellis;

// unpack.c
enum dtype { FLOAT32, FLOAT16, BFLOAT16 };

typedef struct {
  const uint8_t *weight, *scales, *biases;
  const float *bias;
  const float *levels, *scale_values;  // look-up tables of the floating-point modes
  i64 rows, columns, bits, group;      // bits is 0 for dense weights
  enum dtype dtype;                    // of dense weights, or of affine scales and biases
  const rounding *input;
  const trellis *trellis;  // if the weights are such codes. Then `scales` are the cells'.
} matrix;
// Rows `first` to `first + count` of W as floats, valid until this thread's next call.
const float *unpack(const matrix *w, i64 first, i64 count);
void widen(const uint8_t *source, enum dtype dtype, i64 start, i64 n, float *restrict y);

// trellis.c. These read a band as it is stored, before mixing, order and output scales.
void unpack_band(const matrix *w, i64 index, float *dense);
// sums[row * stride + i] is the product of a row of x with the band's row i.
void band_dots(const matrix *w, i64 index, const float *x, i64 rows, float *sums, i64 stride);
// The whole matrix, with all of those applied.
void unpack_trellis(const matrix *w, float *dense);

// affine.c: a few rows of x times affine or MXFP4 weights that are never unpacked.
i64 most_packed_rows(const matrix *w);
void lay_out_for_packed(const matrix *w, const float *x, i64 rows, float *laid);  // at most 5/4 the size
// y[row * w->rows + i] += the product with row `first + i` of W, for each i below `count`.
void add_packed_dots(const matrix *w, i64 first, i64 count, const float *laid, i64 rows, float *y);

// linear.c
EXPORT void mh_linear(const float *x, float *y, i64 rows, const matrix *w, const norm *n,
                      const activation *a, const rotation *r, const float *residual);

// attention.c
typedef struct {
  const norm *query_norm, *key_norm;
  const float *frequencies;
  i64 pairs, queries, keys, size, parts;
  float magnitude;
  bool interleaved, gated, values_normed;
} heads;

// Four axes, the last contiguous. Strides are in bytes.
typedef struct {
  const char *data;
  i64 batch, head, row;
} view;

typedef struct {
  view q, k, v, mask;
  float *y;
  i64 batch, queries, keys, length, total, size, value_size;
  float scale, softcap;
  bool causal;
} attention_job;

EXPORT void mh_split_heads(const float *qkv, float *q, float *k, float *v, i64 batch, i64 length,
                           const heads *h, const int32_t *offsets);
EXPORT void mh_attention(const attention_job *a);

// cache.c
typedef struct {
  const matrix *packed;  // its rows are the capacity of one head
  const float *precise, *offsets, *multiplier;
} cached_tokens;

typedef struct {
  cached_tokens keys, values;
  const float *q;  // (batch, key heads, rows, size): the rows are `length` tokens of each query head
  float *y;        // laid out like q
  i64 rows, length, far, near;
  float scale;
} packed_job;

// experts.c
typedef struct {
  const matrix *matrix;
  const norm *norm;
  const activation *activation;
  const rotation *rotation;
} projection;

// An activation, or else gpt-oss's gating if there is a slope, or else the logistic function.
typedef struct {
  const activation *activation;
  i64 head;  // if not 0, each gate follows a query head of this size
  float slope, limit;
} gating;

typedef struct {
  const float *scales;
  i64 experts, chosen;
  bool among_all;
} routing;

// The first expert's projection, and the bytes from each of its arrays to the next expert's.
typedef struct {
  projection first;
  i64 weight, scales, biases, bias, output_scales;
} stack;

typedef struct {
  stack gate, up, down;
  gating gating;
  i64 experts, chosen;
} mixture;

// These two take one token. Its route is the chosen experts' weights, and then their numbers.
void gate(const gating *g, const float *gates, const float *up, float *y, i64 width);
void route(const routing *r, const float *logits, float *y);
// `y` is (rows, chosen, width).
void run_experts(const mixture *m, const float *x, const float *routes, float *y, i64 rows);

// delta_rule.c
typedef struct {
  const float *taps;  // (taps, channels)
  const float *log_rates, *step_biases;
  const norm *norm;
  i64 tap_count, key_heads, key_size, value_heads, value_size;
} delta_rule;

// `projected` is `width` wide, and ends in the updates and the steps if those are NULL. `states` are
// the recent inputs and the state, and then room for those that follow.
EXPORT void mh_delta_rule(const delta_rule *r, const float *projected, const float *updates,
                          const float *steps, i64 width, float *const *states, float *y, i64 batch,
                          i64 length);

// decode.c. The opcodes are in the order of `_OPERANDS` in backends/cpu/layers.py.
enum opcode { LINEAR, CONCATENATE, ATTEND, RECUR, GATE, NORMED_SUM, ROUTE, EXPERTS, COMBINE };
enum value { NONE, STREAM, LAYER_INPUT, FIRST_RESULT };
#define MOST_INPUTS 5

typedef struct {
  const heads *heads;
  float scale, softcap;
} attention;

typedef struct {
  const norm *norm;
  float factor;
} normed_sum;

typedef struct {
  const void *operand;
  i64 opcode, inputs[MOST_INPUTS];
} instruction;

typedef struct {
  const instruction *instructions;
  const i64 *widths;  // of each value, for one token
  i64 count, mixer_at;
} decoder_layer;

// Some of a layer's instructions, with its cache. Each field has 64 bits.
typedef struct {
  const decoder_layer *layer;
  i64 first, stop;
  float *layer_input;
  float *given[3], *mixed;  // the mixer's inputs and result, where Python holds them
  // Keys and values, (batch, heads, capacity, size) and filled up to `position`. Or a delta net's
  // recent inputs and state, and room for those that follow.
  float *cache[4];
  i64 capacity, position;
} layer_step;

// solver.c
typedef struct {
  float largest;
  float smallest_normal, relative_step;  // both 0 for the integers from 0 to `largest`
} level_set;

// viterbi.c
typedef struct {
  const float *weight, *carried, *feedback, *scales, *values;
  uint32_t *rings;
  float *errors;
  i64 columns, words, window, matrix_bands;
} trellis_job;

// draw.c
typedef struct {
  uint64_t seed;
  i64 top_k;
  float temperature, top_p, min_p;
} drawing;
