"""The model card: where the model came from, its recipe, and how close it stayed."""

import re
import zlib
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from huggingface_hub.repocard import metadata_load

from ...checkpoint.files import display_name, hub_name
from ...quant.codecs.registry import codec_name, describe
from ...text.controls import escape_controls
from ...version import __version__
from ..job import Job
from .model_file import MODEL_FILE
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


def write_card(folder: Path, job: Job, tokens: int, result: Verdict) -> None:
    source, target, text = job.original, job.target, job.calibration.text
    origin = "the model's own samples" if text is None else display_name(text)
    name = display_name(source.name)
    metadata = _inherited_metadata(source.checkpoint.folder)
    if hub_name(source.name):
        metadata |= {
            "base_model": name,
            "base_model_relation": "quantized" if target.scheme else None,
        }
    header = ModelCardData(
        library_name="mlx", pipeline_tag="text-generation", tags=["mlx", "mlx-hadamard"], **metadata
    )
    packing = describe(target.scheme) if target.scheme else "unquantized"
    rows = {
        "Source": name,
        "Weights": f"{codec_name(target.scheme)}, mixed, within {target.bpw:g} bits each"
        if target.bpw and target.scheme
        else packing,
        **({"Activations": f"{target.act_bits}-bit"} if target.act_bits else {}),
        "Rotation": target.rotation,
        "Effort and seed": f"{job.calibration.effort}, {target.seed}",
        "Calibration": f"{tokens:,} tokens of {origin}",
        "Size": f"{result.bytes / 1e6:,.1f} MB, {result.bits_per_weight:.2f} bits per weight",
        "KL from the source, on held-out text of that kind": f"{result.kl:.4f} nats",
        "Same most likely token as the source": f"{result.top1_agreement:.1%}",
    }
    trust = " --trust-remote-code" if (folder / MODEL_FILE).exists() else ""
    lines = [
        f"---\n{header.to_yaml()}\n---\n",
        f"# {_literal(name)} for MLX\n",
        f"Converted with mlx-hadamard {__version__}.\n",
        "| Recipe | |\n|---|---|",
        *(f"| {label} | {_literal(value)} |" for label, value in rows.items()),
        "",
        *(f"{_literal(note)}\n" for note in result.notes),
        *([_ADAPTERS] if target.rotation != "none" else []),
        "## Run it\n",
        "With mlx-hadamard or with mlx-lm, where MODEL is this folder or its hub name:\n",
        '```sh\nmlx-hadamard generate MODEL --prompt "Hello"',
        f'mlx_lm.generate --model MODEL --prompt "Hello"{trust}\n```\n',
    ]
    card = "\n".join(lines).encode()
    (folder / CARD).write_bytes(card + _checksum(card))
