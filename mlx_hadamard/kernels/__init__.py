"""Internal. One signature for each operation, run by the best back end for the default device."""

from . import token_ops
from .device import (
    explain_failure,
    free_memory,
    gpu_memory,
    holding_memory,
    lacks_gradient,
    largest_buffer,
    memory_limit,
    on_cpu,
    on_cuda,
    on_metal,
    rows_per_dispatch,
    usable_memory,
)
from .dispatch import (
    backend,
    compute_dtype,
    differentiating,
    recycling_buffers,
    reference_only,
    return_memory,
)
from .drawing import Drawing, likeliest
from .operands import (
    FIRST,
    MLX_MODES,
    MOST_PRECISE,
    MOST_STEP_TOKENS,
    RANGE_DTYPE,
    RECENT,
    SEGMENT,
    STEP,
    Activation,
    Attention,
    CachedTokens,
    Clamped,
    DeltaRule,
    Heads,
    Mask,
    Matrix,
    Norm,
    Operand,
    Projection,
    Prologue,
    Rotation,
    Routing,
    Scheme,
    TrellisScheme,
    affine_matrix,
)
from .operations import (
    attention,
    chosen_linear,
    combine,
    cross_entropy,
    delta_rule,
    divergence,
    draw,
    expert_linear,
    gated,
    gram,
    linear,
    look_up,
    normed_sum,
    packed_attention,
    route,
    sample,
    split_heads,
    sweep,
    through_experts,
    transform,
    trellis_sweep,
)
from .reference import clipped_levels, dequantize, unpack_tokens
from .rounding import nearest_minifloat
from .tracing import transforming
