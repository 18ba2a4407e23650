"""What `mlx_lm.convert -q` would have made of the source, scored like the conversion."""

from dataclasses import dataclass

from mlx.utils import tree_flatten

from ...checkpoint.streaming import Streamed
from ...evaluate.stock import StockRounded
from ...kernels import Scheme
from ...quant.codecs.registry import config_entries, describe
from ..job import Job
from .held_out import HeldOut

_BITS, _GROUP_SIZE = (2, 3, 4, 5, 6, 8), 64
_SCALE_BITS = 32 / _GROUP_SIZE
_STAGE = "Scoring stock rounding"


@dataclass(frozen=True, kw_only=True)
class Stock:
    packing: str
    bits_per_weight: float
    kl: float
    top1_agreement: float


def _rival(scheme: Scheme, bpw: float | None) -> Scheme:
    """The same scheme if mlx-lm has it, and otherwise its smallest that is at least as large."""
    if bpw is None and config_entries({"": scheme})[0]:
        return scheme
    large_enough = (bits for bits in _BITS if bits + _SCALE_BITS >= (bpw or scheme.bits))
    return Scheme(next(large_enough, _BITS[-1]), _GROUP_SIZE)


def _scored(job: Job, scheme: Scheme, held_out: HeldOut) -> Stock:
    source, layers = job.original, job.original.layout.decoder_layers
    rounded = StockRounded(**vars(source.checkpoint), scheme=scheme)
    size = sum(x.nbytes for _, x in tree_flatten(rounded.plain_model().parameters()))
    kl, agreement = held_out.closeness(
        Streamed(rounded, layers), lambda _, *steps: job.progress(_STAGE, *steps)
    )
    return Stock(
        packing=describe(scheme),
        bits_per_weight=8 * size / source.parameters,
        kl=kl,
        top1_agreement=agreement,
    )


def score_stock(job: Job, held_out: HeldOut) -> Stock | None:
    """None if the conversion is not quantized, or if the model does not run when mlx-lm rounds it.

    That is so where an architecture reads a layer's weight directly, or where the logits overflow.
    """
    if job.target.scheme is None:
        return None
    try:
        return _scored(job, _rival(job.target.scheme, job.target.bpw), held_out)
    except (ValueError, TypeError, AttributeError, LookupError):
        return None
