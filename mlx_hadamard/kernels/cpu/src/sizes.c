// The size of each struct that Python fills in. structs.py compares them with its own.
#include "kernels.h"

#define SIZE(name) EXPORT const i64 mh_sizeof_##name = sizeof(name)

SIZE(norm);
SIZE(rotation);
SIZE(activation);
SIZE(rounding);
SIZE(level_set);
SIZE(matrix);
SIZE(trellis);
SIZE(trellis_job);
SIZE(heads);
SIZE(projection);
SIZE(gating);
SIZE(routing);
SIZE(stack);
SIZE(mixture);
SIZE(delta_rule);
SIZE(attention);
SIZE(normed_sum);
SIZE(instruction);
SIZE(decoder_layer);
SIZE(view);
SIZE(attention_job);
SIZE(cached_tokens);
SIZE(packed_job);
SIZE(drawing);
