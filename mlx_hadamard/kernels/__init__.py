"""Internal. One signature for each operation, run by the best back end for the default device."""

from .appending import update_and_fetch
from .device import (
    explain_failure,
    free_memory,
    gpu_memory,
    lacks_gradient,
    largest_buffer,
    on_cpu,
    on_cuda,
    on_metal,
    rows_per_dispatch,
)
from .dispatch import (
    backend,
    compute_dtype,
    differentiating,
    recycling_buffers,
    reference_only,
    return_memory,
)
from .operands import (
    MLX_MODES,
    SEGMENT,
    Activation,
    CachedTokens,
    DecoderLayer,
    Heads,
    Mask,
    Matrix,
    Norm,
    Projection,
    Prologue,
    Rotation,
    Scheme,
    TrellisScheme,
    affine_matrix,
)
from .operations import (
    attention,
    cross_entropy,
    decode,
    divergence,
    expert_linear,
    finish_step,
    gram,
    linear,
    look_up,
    packed_attention,
    sample,
    split_heads,
    sweep,
    transform,
    trellis_sweep,
)
from .reference import dequantize, nearest_minifloat, unpack_tokens
