"""The settings of a conversion, checked before any work."""

from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx

from ..errors import InputError
from ..kernels import Grid

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
ACTIVATION_BITS = (4, 8)
ROTATIONS = ("online", "fused", "none")
DTYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}
# The floating-point modes allow one grid each.
MODES = {
    "affine": Grid(4, 64),
    "mxfp4": Grid(4, 32, "mxfp4"),
    "nvfp4": Grid(4, 16, "nvfp4"),
    "mxfp8": Grid(8, 32, "mxfp8"),
}


@dataclass(frozen=True)
class Effort:
    tokens: int  # for calibration
    window: int
    held_out: int  # windows on which the result is measured
    refines: bool = False  # with twice as much text again, to refit, distil and validate on


# With those held out, these are 32 and 64 windows, which fill a matmul's tiles as they are sampled.
EFFORTS = {
    "fast": Effort(28 * 128, 128, 4),
    "default": Effort(60 * 512, 512, 4),
    "best": Effort(60 * 512, 512, 4, refines=True),
}


@dataclass(frozen=True)
class Recipe:
    grid: Grid | None  # None leaves the weights unquantized
    rotation: str
    effort: str
    calibration_tokens: int
    seed: int
    dtype: mx.Dtype | None  # None keeps the source's
    bpw: float | None = None  # with it, each layer gets a grid of its own
    act_bits: int | None = None

    @property
    def refines(self) -> bool:
        return self.grid is not None and EFFORTS[self.effort].refines


def _one_of(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(map(str, allowed))}, not {value!r}.")


def _grid(bits: int | None, group_size: int | None, mode: str) -> Grid:
    _one_of("mode", mode, MODES)
    usual, affine = MODES[mode], mode == "affine"
    bits = usual.bits if bits is None else bits
    group_size = usual.group_size if group_size is None else group_size
    _one_of(f"In {mode} mode, bits", bits, BITS if affine else [usual.bits])
    _one_of(
        f"In {mode} mode, the group size", group_size, GROUP_SIZES if affine else [usual.group_size]
    )
    return Grid(int(bits), int(group_size), mode)


def make_recipe(
    bits: int | None,
    group_size: int | None,
    mode: str,
    quantize: bool,
    rotation: str,
    effort: str,
    calibration_tokens: int | None,
    seed: int,
    dtype: str | None,
    bpw: float | None,
    act_bits: int | None,
) -> Recipe:
    _one_of("rotation", rotation, ROTATIONS)
    _one_of("effort", effort, EFFORTS)
    if dtype is not None:
        _one_of("dtype", dtype, DTYPES)
    if not quantize and (bits, group_size, mode) != (None, None, "affine"):
        raise InputError("Bits, a group size or a mode cannot be given for an unquantized model.")
    if bpw is not None and (not quantize or (bits, group_size, mode) != (None, None, "affine")):
        raise InputError(
            "--bpw chooses the bits and group sizes itself, in affine mode. Give it alone."
        )
    if bpw is not None and not 2 < bpw <= 32:
        raise InputError(f"--bpw must be above 2 and at most 32, not {bpw}.")
    if act_bits is not None:
        _one_of("act_bits", act_bits, ACTIVATION_BITS)
        if not quantize:
            raise InputError("--act-bits needs quantized weights. Leave out --no-quantize.")
    if seed < 0:
        raise InputError(f"The seed must not be negative, as {seed} is.")
    if calibration_tokens is None:
        # Without a solver, only the input scales need statistics, and few tokens settle those.
        calibration_tokens = EFFORTS[effort if quantize else "fast"].tokens
    if calibration_tokens < 2:
        raise InputError(f"Calibration needs at least 2 tokens, not {calibration_tokens}.")
    grid = _grid(bits, group_size, mode) if quantize else None
    stored, act_bits = DTYPES.get(dtype or ""), act_bits and int(act_bits)
    return Recipe(grid, rotation, effort, calibration_tokens, seed, stored, bpw, act_bits)
