"""CUDA's launches for a gated delta net: one for a decoding step, and three for a prompt.

Those follow the prompt token by token. In chunks, it would take MLX hundreds of launches a layer.
"""

import mlx.core as mx

from .. import token_ops as references
from ..operands import MOST_STEP_TOKENS, DeltaRule
from ..selfcheck import Results, noise
from . import nvrtc
from .checked import Launches, checked
from .jit import MEGAKERNEL_THREADS as THREADS
from .jit import Launch, is_cuda
from .launches import Constants, ceil_div

_SCANNED_ROWS, _LANES = 32, 8  # of a head's state in one thread group, and the threads of each row
_STAGED_TOKENS, _WARPS = 16, 8
_TRIED_TOKENS = 2 * _STAGED_TOKENS + 5


def _described(
    rule: DeltaRule, recent: mx.array, state: mx.array, *projected: mx.array
) -> tuple[Constants, dict[str, mx.array]]:
    _, heads, value_size, key_size = state.shape
    whole, (updates, steps) = projected[0], projected[1:] or projected * 2
    constants: Constants = {
        "KEY_HEADS": rule.key_heads,
        "KEY_SIZE": key_size,
        "VALUE_HEADS": heads,
        "VALUE_SIZE": value_size,
        "CHANNELS": recent.shape[2],
        "TAPS": rule.taps.shape[1],
        "EPS": float(rule.norm.eps),
        "PROJECTED": whole.shape[-1],
        "GATES": updates.shape[-1],
        "UPDATES_AT": max(updates.shape[-1] - 2 * heads, 0),
    }
    inputs = {"projected": whole, "updates": updates, "steps": steps, "recent": recent}
    inputs |= {"taps": rule.taps, "log_rates": rule.log_rates, "step_biases": rule.step_biases}
    return constants, inputs


def _step(rule: DeltaRule, recent: mx.array, state: mx.array, *projected: mx.array) -> Launches:
    (batch, heads, value_size, key_size), length = state.shape, projected[0].shape[1]
    if key_size % 32 or value_size % (THREADS // 32) or 2 * key_size + value_size > THREADS:
        return []
    if length > 1 and (value_size % 32 or THREADS % value_size):
        return []  # a warp would write for two tokens
    constants, inputs = _described(rule, recent, state, *projected)
    shape = batch, length, heads * value_size
    launch = Launch(
        "delta_rule.cu",
        constants | {"THREADS": THREADS, "LENGTH": length},
        inputs | {"state": state, "gain": rule.norm.gain},
        {"y": shape, "new_recent": recent.shape, "new_state": state.shape},
        dtype=projected[0].dtype,
        groups=batch * heads,
        other_dtypes={"new_state": mx.float32},
        shared_bytes=8 * length * (key_size + value_size),
    )
    return [launch]


def _prompt(rule: DeltaRule, recent: mx.array, state: mx.array, *projected: mx.array) -> Launches:
    (batch, heads, value_size, key_size), length = state.shape, projected[0].shape[1]
    if key_size % 32 or value_size % 32 or key_size > 256 or nvrtc.architecture() < 80:
        return []
    if length < recent.shape[1] or state.dtype != mx.float32:
        return []
    constants, inputs = _described(rule, recent, state, *projected)
    by_warp, lengths = constants | {"THREADS": 32 * _WARPS}, {"length": length, "batch": batch}
    dtype, runs = projected[0].dtype, batch * ceil_div(length, _STAGED_TOKENS)
    mixing = Launch(
        "delta_inputs.cu",
        by_warp | {"RUN": _STAGED_TOKENS},
        inputs,
        {"mixed": (batch, length, recent.shape[2]), "gates": (batch, length, heads, 2)},
        dtype=dtype,
        groups=ceil_div(runs * (2 * rule.key_heads + heads), _WARPS),
        other_dtypes={"mixed": mx.float32, "gates": mx.float32},
        scalars=lengths,
    )
    scanning = Launch(
        "delta_scan.cu",
        constants | {"THREADS": _SCANNED_ROWS * _LANES, "LANES": _LANES, "RUN": _STAGED_TOKENS},
        {"mixed": mixing.promised[0], "gates": mixing.promised[1], "state": state},
        {"read": (batch, length, heads, value_size), "new_state": state.shape},
        dtype=mx.float32,
        groups=batch * heads * value_size // _SCANNED_ROWS,
        scalars={"length": length},
        shared_bytes=8 * _STAGED_TOKENS * (2 * key_size + _SCANNED_ROWS + 4),
    )
    finishing = Launch(
        "delta_outputs.cu",
        by_warp,
        {"read": scanning.promised[0], "projected": projected[0], "gain": rule.norm.gain},
        {"y": (batch, length, heads * value_size), "new_recent": recent.shape},
        dtype=dtype,
        groups=ceil_div(batch * length * heads, _WARPS),
        scalars=lengths,
        passed_on=scanning.promised[1:],
    )
    return [mixing, scanning, finishing]


def delta_rule(
    rule: DeltaRule, recent: mx.array, state: mx.array, *projected: mx.array
) -> Launches | None:
    """Launches that have passed their self-check."""
    batch, length, _ = projected[0].shape
    launches = _step if length <= MOST_STEP_TOKENS else _prompt

    def trial() -> tuple[Launches, Results]:
        count = length if launches is _step else _TRIED_TOKENS
        shapes = [recent.shape[1:], state.shape[1:], *((count, x.shape[2]) for x in projected)]
        small = [
            noise((min(batch, 2), *shape), x.dtype, seed)
            for seed, (x, shape) in enumerate(zip((recent, state, *projected), shapes, strict=True))
        ]
        wanted = references.delta_rule(rule, *(x.astype(mx.float32) for x in small))
        return launches(rule, *small), wanted

    return checked(launches(rule, recent, state, *projected), trial) if is_cuda() else None
