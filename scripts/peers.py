"""Other MLX quantizers, run on the calibration tokens that `convert` uses at default effort.

Each runs its own code, in float32 and with the fast BLAS. GPTQ and DWQ also get this package's
attention kernels. All round to 4 bits in groups of 64, the embedding too, so the sizes are equal.
"""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import mlx_lm
import numpy as np
from mlx_lm.quant import awq, dwq, gptq
from mlx_lm.utils import quantize_model, save

from mlx_hadamard import kernels
from mlx_hadamard.conversion.calibrate.sampling import sample
from mlx_hadamard.conversion.notes import Notes
from mlx_hadamard.conversion.recipe import EFFORTS
from mlx_hadamard.conversion.source.opening import Source, open_source
from mlx_hadamard.models.acceleration import accelerate
from mlx_hadamard.models.fast_path import install_fast_path
from mlx_hadamard.progress import silent
from mlx_hadamard.ranks import ONE_RANK

SCHEME = {"bits": 4, "group_size": 64}


@dataclass(frozen=True)
class Settings:
    """Sized so that no peer takes much longer than `--effort best` on two cores."""

    awq_windows: int = 16
    awq_grid: int = 10
    dwq_passes: int = 1  # three passes score worse on SmolLM2-135M
    dwq_learning_rate: float = 1e-4  # its default suits more steps, and smaller weights
    auto_round_steps: int = 200
    auto_round_python: str = sys.executable


@dataclass(frozen=True)
class Peers:
    model: str
    settings: Settings

    @functools.cached_property
    def source(self) -> Source:
        kernels.backend()  # gives MLX the fast BLAS
        return open_source(self.model, Notes())

    @functools.cached_property
    def text(self) -> list[np.ndarray]:
        """The held-out windows, and those to calibrate on."""
        effort = EFFORTS["default"]
        count = effort.tokens // effort.window + effort.held_out
        windows = sample(
            self.source, (count, effort.window), seed=0, ranks=ONE_RANK, progress=silent
        )
        return np.split(windows, [effort.held_out])

    def float32(self) -> nn.Module:
        model = self.source.checkpoint.plain_model()
        model.set_dtype(mx.float32)
        return model

    def save(self, folder: Path, model: nn.Module, config: dict) -> None:
        model.set_dtype(self.source.dtype)
        save(folder, self.source.checkpoint.folder, model, self.source.tokenizer, config)


def rounding(peers: Peers, folder: Path, **settings: object) -> None:
    mlx_lm.convert(str(peers.source.checkpoint.folder), str(folder), quantize=True, **settings)


def run_gptq(peers: Peers, folder: Path) -> None:
    model, config = peers.float32(), dict(peers.source.checkpoint.config)
    install_fast_path(model, config, merged=False, gelu="mlx")
    model, config["quantization"] = gptq.gptq_quantize(
        model,
        mx.array(peers.text[1]),
        **SCHEME,
        fallback_bits=4,
        fallback_group_size=64,
        batch_size=2,
    )
    peers.save(folder, model, config)


def _through_blas(layer: nn.QuantizedLinear, x: mx.array) -> mx.array:
    y = x @ mx.dequantize(layer.weight, layer.scales, layer.biases, **SCHEME).T
    return y + layer.bias if "bias" in layer else y


def run_awq(peers: Peers, folder: Path) -> None:
    model, config, settings = peers.float32(), dict(peers.source.checkpoint.config), peers.settings
    windows, layout = peers.text[1][: settings.awq_windows], awq.AWQ_MODEL_CONFIGS
    if config["model_type"] not in layout:
        sys.exit(f"mlx-lm's AWQ does not know {config['model_type']} models.")
    with mock.patch.object(nn.QuantizedLinear, "__call__", _through_blas):
        awq.awq_quantize(
            model, mx.array(windows), layout[config["model_type"]], **SCHEME, embed_group_size=64,
            n_grid=settings.awq_grid,
        )  # fmt: skip
    peers.save(folder, model, awq.update_config(model, config))


def run_dwq(peers: Peers, folder: Path) -> None:
    checkpoint, settings = peers.source.checkpoint, peers.settings
    teacher = checkpoint.model()
    student, config = quantize_model(peers.float32(), checkpoint.config, **SCHEME)
    accelerate(student.freeze(), checkpoint.config, merged=False)
    held_out, windows = ([(row.tolist(), 0) for row in part] for part in peers.text)
    optimizer = mlx.optimizers.Adam(settings.dwq_learning_rate, bias_correction=True)

    def divergence(ours: mx.array, theirs: mx.array) -> mx.array:
        return kernels.divergence(theirs[0], ours[0])[0][None]

    with kernels.differentiating(ranges=True), mock.patch.object(dwq, "kl_div_loss", divergence):
        dwq.dwq_quantize(
            student, lambda batch, *_, **__: teacher(batch), optimizer,
            windows * settings.dwq_passes, held_out, 1, len(windows[0][0]), 0, mx.float32,
        )  # fmt: skip
    peers.save(folder, student, config)


def run_auto_round(peers: Peers, folder: Path) -> None:
    """Its export leaves the embedding whole. Plain rounding brings that to the others' size."""
    settings, script = peers.settings, Path(__file__).with_name("peer_auto_round.py")
    with tempfile.TemporaryDirectory() as scratch:
        np.save(tokens := Path(scratch, "tokens.npy"), peers.text[1])
        arguments = peers.source.checkpoint.folder, tokens, settings.auto_round_steps, scratch
        command = [settings.auto_round_python, script, *map(str, arguments)]
        subprocess.run(command, check=True, stdout=sys.stderr)
        model, config = mlx_lm.utils.load_model(next(Path(scratch).rglob("config.json")).parent)
        nn.quantize(model, **SCHEME)
        config["quantization"] = config["quantization_config"] = dict(SCHEME)
        peers.save(folder, model, config)


PEERS: dict[str, Callable[[Peers, Path], None]] = {
    "rounding": rounding,
    "rounding-3": functools.partial(rounding, q_bits=3),
    "rounding-5": functools.partial(rounding, q_bits=5),
    "mixed_3_6": functools.partial(rounding, quant_predicate="mixed_3_6"),
    "mixed_4_6": functools.partial(rounding, quant_predicate="mixed_4_6"),
    "gptq": run_gptq,
    "awq": run_awq,
    "dwq": run_dwq,
    "auto-round": run_auto_round,
}
