"""The settings of a conversion, checked before any work.

They come in two halves. What is measured depends only on the source and a `Calibration`. What is
written also depends on a `Target`, so one measurement can serve several.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import mlx.core as mx

from ..checkpoint.loading import PathLike
from ..errors import InputError, check_choice
from ..kernels import Scheme
from ..quant.codecs.protocol import Capabilities, MatrixInfo
from ..quant.codecs.registry import asked_scheme, codec_name, codec_of
from ..text.documents import Text
from .rotation.plans import ROTATIONS, RotationPlan

ACTIVATION_BITS = (4, 8)
DTYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}
# Refitting has an unknown for each of a layer's columns, so part of what it finds is noise. With
# this many tokens for each, that part is half, and so half of its correction is taken.
TOKENS_PER_COLUMN = 24
_MOST_TOKENS = 1 << 40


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


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The text on which the source is measured."""

    text: Text | None  # None lets the model sample it
    tokens: int
    asked: int | None  # the user's number of tokens. Without one, a model may be given more
    effort: str
    seed: int
    refines: bool  # it includes the text for `--effort best`
    images: PathLike | None = None  # a folder

    @property
    def rounds(self) -> int:
        return 3 if self.refines else 1

    def windows(self, length: int) -> int:
        """How many each round has, with those that are held out."""
        return -(-self.tokens // length) + EFFORTS[self.effort].held_out


@dataclass(frozen=True)
class Use:
    """How the model will be run."""

    context: int | None = None
    kv_bits: int | None = None
    memory: int | None = None  # that it must fit in. Once the source is open, this sets `bpw`


@dataclass(frozen=True, kw_only=True)
class Target:
    """The model to write."""

    scheme: Scheme | None  # None leaves the weights unquantized
    bpw: float | None  # with it, each layer gets a scheme of its own, in the same codec
    act_bits: int | None
    rotation: str
    seed: int
    dtype: mx.Dtype | None  # None keeps the source's
    size: int | None = None  # of all the weight files. Once the source is open, it sets `bpw`
    layer_bits: tuple[tuple[str, int], ...] = ()  # patterns of paths, each with its bits
    keep_stream: bool | None = None  # for `fused`. None keeps it where there are MTP heads
    only_bits: tuple[int, ...] = ()  # the widths that a budget may use, if not all
    use: Use = Use()

    @property
    def plan(self) -> RotationPlan:
        return ROTATIONS[self.rotation]

    @property
    def has_model_file(self) -> bool:
        return self.plan.at_run_time or bool(self.act_bits)

    @property
    def format(self) -> Capabilities:
        return codec_of(self.scheme).capabilities if self.scheme else Capabilities()

    def allows(self, bits: int) -> bool:
        return not self.only_bits or bits in self.only_bits

    def pinned(self, path: str) -> Scheme | None:
        """The scheme that `--layer-bits` asks for this layer. The last match counts."""
        for pattern, bits in reversed(self.layer_bits):
            if self.scheme and matches(pattern, path):
                return replace(self.scheme, bits=bits)
        return None


def matches(pattern: str, path: str) -> bool:
    """Whether `pattern` names a layer or a module that holds it, by whole parts of its path."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def make_calibration(
    *,
    text: Text | None,
    tokens: int | None,
    effort: str,
    target: Target,
    images: PathLike | None = None,
) -> Calibration:
    check_choice("effort", effort, EFFORTS)
    if (asked := tokens) is None:
        # Without a solver, only the input scales need statistics, and few tokens settle those.
        tokens = EFFORTS[effort if target.scheme else "fast"].tokens
    assert tokens is not None
    if tokens < 2:
        raise InputError(f"Calibration needs at least 2 tokens, not {tokens}.")
    if tokens > _MOST_TOKENS:
        raise InputError(f"--calibration-tokens is {tokens}, above the limit of {_MOST_TOKENS:,}.")
    refines = target.scheme is not None and EFFORTS[effort].refines
    return Calibration(
        text=text,
        tokens=tokens,
        asked=asked,
        effort=effort,
        seed=target.seed,
        refines=refines,
        images=images,
    )


def _check_budget(bpw: float | None, flags: list[str], scheme: Scheme | None) -> None:
    if flags[1:] or scheme is None or not codec_of(scheme).alternatives(MatrixInfo((64, 128))):
        raise InputError(
            f"{flags[-1]} chooses the bits and group sizes itself. "
            "Give it alone, or with --mode trellis."
        )
    if bpw is not None and not 2 <= bpw <= 32:
        raise InputError(f"--bpw must be from 2 to 32, not {bpw}.")


def _check_only_bits(only: Sequence[int], pinned: Iterable[int], mode: str | None) -> None:
    """`mode` is None without a budget."""
    if mode != "affine":
        raise InputError("--only-bits is for --bpw, --size or --fit, in the affine mode.")
    for bits in only:
        asked_scheme(mode, bits, None)
    if others := set(pinned) - set(only):
        raise InputError(f"--layer-bits asks for {min(others)} bits, which --only-bits lacks.")


def _check_layer_bits(layer_bits: Mapping[str, int], scheme: Scheme | None) -> None:
    if scheme is None:
        raise InputError("--layer-bits needs quantized weights. Leave out --no-quantize.")
    for pattern, bits in layer_bits.items():
        try:
            asked_scheme(codec_name(scheme), bits, None)
        except InputError as error:
            raise InputError(f"--layer-bits {pattern}={bits} cannot be had. {error}") from None


def make_target(
    *,
    quantize: bool,
    mode: str,
    bits: int | None,
    group_size: int | None,
    bpw: float | None,
    act_bits: int | None,
    rotation: str,
    seed: int,
    dtype: str | None,
    size: int | None = None,
    layer_bits: Mapping[str, int] | None = None,
    keep_stream: bool | None = None,
    only_bits: Sequence[int] = (),
    use: Use = Use(),  # noqa: B008  (it is frozen)
) -> Target:
    check_choice("rotation", rotation, ROTATIONS)
    if dtype is not None:
        check_choice("dtype", dtype, DTYPES)
    if not quantize and (bits, group_size, mode) != (None, None, "affine"):
        raise InputError("Bits, a group size or a mode cannot be given for an unquantized model.")
    scheme = asked_scheme(mode, bits, group_size) if quantize else None
    if scheme and not codec_of(scheme).capabilities.native and not ROTATIONS[rotation].at_run_time:
        raise InputError(
            f"--mode {mode} cannot have --rotation {rotation}: that makes a model for any MLX "
            f"runtime, and MLX itself cannot read {mode} codes."
        )
    budgets = {"--bpw": bpw, "--size": size, "--fit": use.memory}
    if flags := [flag for flag, value in budgets.items() if value is not None]:
        _check_budget(bpw, flags, None if (bits, group_size) != (None, None) else scheme)
    if only_bits:
        _check_only_bits(only_bits, (layer_bits or {}).values(), mode if flags else None)
    if layer_bits:
        _check_layer_bits(layer_bits, scheme)
    if act_bits is not None:
        check_choice("act_bits", act_bits, ACTIVATION_BITS)
        if not quantize:
            raise InputError("--act-bits needs quantized weights. Leave out --no-quantize.")
    if keep_stream and not ROTATIONS[rotation].in_weights:
        raise InputError(f"--keep-stream is for --rotation fused. {rotation} always keeps it.")
    if seed < 0:
        raise InputError(f"The seed must not be negative, as {seed} is.")
    if seed >= 1 << 62:
        raise InputError(f"The seed must be below 2**62, and {seed} is not.")
    return Target(
        scheme=scheme,
        bpw=bpw,
        act_bits=act_bits,
        rotation=rotation,
        seed=seed,
        dtype=DTYPES.get(dtype or ""),
        size=size,
        layer_bits=tuple((layer_bits or {}).items()),
        keep_stream=keep_stream,
        only_bits=tuple(sorted(set(only_bits))),
        use=use,
    )
