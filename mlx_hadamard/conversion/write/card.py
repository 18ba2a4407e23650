"""The model card: where the model came from, its recipe, and how close it stayed."""

import re
import zlib
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from huggingface_hub.repocard import metadata_load

from ...checkpoint.files import MTP_FILE, display_name, hub_name, hub_revision
from ...quant.codecs.registry import codec_name, describe
from ...text.controls import escape_controls
from ...text.documents import text_name
from ...version import __version__
from ..job import Job
from ..recipe import Target
from .model_file import MODEL_FILE
from .runtimes import runtimes
from .stock import Stock
from .verify import Verdict

CARD = "README.md"
_INHERITED = ("license", "license_name", "license_link", "language")
_ADAPTERS = (
    "The weights are rotated, so an adapter that was trained on the source does not fit this "
    "model, although mlx-lm loads it. Train on this model, or merge before converting.\n"
)


def _literal(text: str) -> str:
    """`text` on one line, with nothing that Markdown or HTML would act on."""
    active = r"[&<>\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word is not
    return re.sub(active, lambda m: f"&#{ord(m[0])};", " ".join(escape_controls(text).split()))


def _inherited_metadata(folder: Path) -> dict[str, Any]:
    try:
        metadata = metadata_load(folder / CARD) or {}
    except Exception:  # no card, or one whose YAML is broken: there is nothing to carry over
        return {}
    return {key: metadata[key] for key in _INHERITED if key in metadata}


def _checksum(text: bytes) -> bytes:
    return b"\n<!-- mlx-hadamard %08x -->\n" % zlib.crc32(text)


def is_unedited(card: Path) -> bool:
    """Whether `write_card` wrote this file, and nobody has changed it since."""
    text = card.read_bytes()
    return text.endswith(_checksum(text[: -len(_checksum(b""))]))


def _closeness(result: Verdict, stock: Stock | None) -> list[str]:
    sides: dict[str, Verdict | Stock] = {"This model": result}
    if stock is not None:
        sides[f"Stock rounding (`mlx_lm.convert -q`): {stock.packing}"] = stock
    return [
        "On held-out text of the calibration's kind, without images:\n",
        "| Language model | Bits per weight | KL from the source, in nats | Same likeliest token |",
        "|---|---|---|---|",
        *(
            f"| {name} | {x.bits_per_weight:.2f} | {x.kl:.4f} | {x.top1_agreement:.1%} |"
            for name, x in sides.items()
        ),
        "",
    ]


def _kept(job: Job) -> list[str]:
    extras = job.source.extras
    return sorted({name.partition(".")[0] for name in extras.towers}) + [MTP_FILE] * bool(
        extras.mtp
    )


def _packing(target: Target) -> str:
    if target.scheme is None:
        return "unquantized"
    if not target.bpw:
        return describe(target.scheme)
    limit = f"{target.size / 1e6:,g} MB in all" if target.size else f"{target.bpw:g} bits each"
    return f"{codec_name(target.scheme)}, mixed, within {limit}"


def write_card(folder: Path, job: Job, tokens: int, result: Verdict, stock: Stock | None) -> None:
    source, target, text = job.original, job.target, job.calibration.text
    origin = "the model's own samples" if text is None else text_name(text)
    name = display_name(source.name)
    metadata = _inherited_metadata(source.checkpoint.folder)
    if hub_name(source.name):
        metadata |= {
            "base_model": name,
            "base_model_relation": "quantized" if target.scheme else None,
        }
    task = "image-text-to-text" if job.source.extras.towers else "text-generation"
    header = ModelCardData(
        library_name="mlx", pipeline_tag=task, tags=["mlx", "mlx-hadamard"], **metadata
    )
    revision, images = (
        hub_revision(source.checkpoint.folder),
        ", with images" * bool(job.calibration.images),
    )
    pinned = ", ".join(f"{pattern}={bits}" for pattern, bits in target.layer_bits)
    rows = {
        "Source": name,
        **({"Source's revision": revision} if revision else {}),
        "Weights": _packing(target),
        **({"Bits of single layers": pinned} if pinned else {}),
        **({"Kept unquantized": ", ".join(_kept(job))} if _kept(job) else {}),
        **({"Activations": f"{target.act_bits}-bit"} if target.act_bits else {}),
        "Rotation": target.rotation,
        "Effort and seed": f"{job.calibration.effort}, {target.seed}",
        "Calibration": f"{tokens:,} tokens of {origin}{images}",
        "Size": f"{result.bytes / 1e6:,.1f} MB",
    }
    has_code = (folder / MODEL_FILE).exists()  # which refuses such an adapter itself
    lines = [
        f"---\n{header.to_yaml()}\n---\n",
        f"# {_literal(name)} for MLX\n",
        f"Converted with mlx-hadamard {__version__}.\n",
        "| Recipe | |\n|---|---|",
        *(f"| {label} | {_literal(value)} |" for label, value in rows.items()),
        "",
        *_closeness(result, stock),
        *(f"{_literal(note)}\n" for note in result.notes),
        *([_ADAPTERS] if target.rotation == "fused" and not has_code else []),
        "## Run it\n",
        *runtimes(folder, job),
    ]
    card = "\n".join(lines).encode()
    (folder / CARD).write_bytes(card + _checksum(card))
