"""Other quantizers, run on the calibration tokens that `convert` uses.

Each runs its own code, in float32 and with the fast BLAS. GPTQ and DWQ also get this package's
attention kernels. MLX's round to 4 bits in groups of 64, and treat the embedding and the head as
they do by default.
"""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.quant import awq, dwq, dynamic_quant, gptq
from mlx_lm.utils import quantize_model, save

from mlx_hadamard import kernels
from mlx_hadamard.checkpoint.gguf import Gguf
from mlx_hadamard.conversion.calibrate import saved
from mlx_hadamard.conversion.calibrate.sampling import sample
from mlx_hadamard.conversion.notes import Notes
from mlx_hadamard.conversion.recipe import EFFORTS
from mlx_hadamard.conversion.source.opening import Source, open_source
from mlx_hadamard.kernels import Activation
from mlx_hadamard.model_file.layers import extend
from mlx_hadamard.models.acceleration import accelerate
from mlx_hadamard.models.compiling import interpret_layers
from mlx_hadamard.models.families import family_of
from mlx_hadamard.progress import silent
from mlx_hadamard.ranks import ONE_RANK

SCHEME = {"bits": 4, "group_size": 64}
Sizes = dict[str, int]  # the bytes of each tensor


@dataclass(frozen=True)
class Settings:
    """Sized so that no peer takes much longer than `--effort best` on two cores."""

    effort: str = "default"  # of this package. It decides the text on which all calibrate
    awq_windows: int = 16
    awq_grid: int = 10
    dwq_passes: int = 1  # three passes score worse on SmolLM2-135M
    dwq_learning_rate: float = 1e-4  # its default suits more steps, and smaller weights
    dynamic_windows: int = 16
    auto_round_steps: int = 200
    auto_round_python: str = sys.executable


class _Whole(nn.Module):
    """Mixin for a layer that mlx-lm's tools pass over."""

    @property
    def to_quantized(self) -> Any:
        raise AttributeError("to_quantized")


@dataclass(frozen=True)
class Peers:
    model: str
    settings: Settings
    work: Path

    @functools.cached_property
    def source(self) -> Source:
        kernels.backend()  # gives MLX the fast BLAS
        return open_source(self.model, Notes())

    @functools.cached_property
    def calibration(self) -> Path:
        """What `convert` samples, as `--save-calibration` writes it."""
        effort = EFFORTS[self.settings.effort]
        if not (path := self.work / f"calibration-{effort.tokens}.jsonl").exists():
            shape = effort.tokens // effort.window + effort.held_out, effort.window
            windows = sample(self.source, shape, seed=0, ranks=ONE_RANK, progress=silent)
            saved.save(path, windows.tolist(), effort.held_out, self.source, overwrite=False)
        return path

    @functools.cached_property
    def text(self) -> list[np.ndarray]:
        """The held-out windows, and those to calibrate on."""
        _, windows, held_out = saved.read(self.calibration, self.source)
        return np.split(windows, [held_out])

    @functools.cached_property
    def block_parameters(self) -> int:
        tensors = tree_flatten(self.source.checkpoint.plain_model().parameters())
        return sum(x.size for name, x in tensors if self.source.layout.stage_of(name))

    def overall_bpw(self, in_blocks: float) -> float:
        """Of a model that has so many bits a weight in its decoder layers, and the rest whole."""
        share = self.block_parameters / self.source.parameters
        return share * in_blocks + (1 - share) * 8 * self.source.dtype.size

    def embeddings(self, model: nn.Module) -> dict[str, nn.Module]:
        """With the head, by their paths."""
        layout, modules = self.source.layout, dict(model.named_modules())
        return {path: modules[path] for path in layout.shapes if not layout.stage_of(path)}

    def float32(self, whole_embeddings: bool = False) -> nn.Module:
        model = self.source.checkpoint.plain_model()
        model.set_dtype(mx.float32)
        for layer in self.embeddings(model).values() if whole_embeddings else ():
            extend(layer, _Whole)
        return model

    def save(self, folder: Path, model: nn.Module, config: dict, dtype: Any = None) -> None:
        model.set_dtype(dtype or self.source.dtype)
        save(folder, self.source.checkpoint.folder, model, self.source.tokenizer, config)


def swap_embeddings(peers: Peers, made: Path, folder: Path, bits: int | None) -> None:
    """The model in `made` with the source's embedding and head: whole, or rounded plainly."""
    model, config = mlx_lm.utils.load_model(made)
    layers = peers.embeddings(peers.source.checkpoint.plain_model())
    if bits:
        layers = {path: x.to_quantized(**SCHEME | {"bits": bits}) for path, x in layers.items()}
    model.update_modules(tree_unflatten(list(layers.items())))
    peers.save(folder, model, awq.update_config(model, config))


def rounding(peers: Peers, folder: Path, **settings: object) -> None:
    mlx_lm.convert(str(peers.source.checkpoint.folder), str(folder), quantize=True, **settings)


def run_gptq(peers: Peers, folder: Path) -> None:
    model, config = peers.float32(), dict(peers.source.checkpoint.config)
    if (family := family_of(config)) and family.plain and family.activation == "silu":
        interpret_layers(model, family, Activation("silu", gated=True))
    model, config["quantization"] = gptq.gptq_quantize(
        model,
        mx.array(peers.text[1]),
        **SCHEME,
        fallback_bits=6,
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
            model, mx.array(windows), layout[config["model_type"]], **SCHEME,
            n_grid=settings.awq_grid,
        )  # fmt: skip
    peers.save(folder, model, awq.update_config(model, config))


def run_dwq(peers: Peers, folder: Path, whole_embeddings: bool = False) -> None:
    checkpoint, settings = peers.source.checkpoint, peers.settings
    teacher = checkpoint.model()
    student, config = quantize_model(peers.float32(whole_embeddings), checkpoint.config, **SCHEME)
    accelerate(student.freeze(), checkpoint.config, lazy=True)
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


def run_dynamic(
    peers: Peers,
    folder: Path,
    whole_embeddings: bool = False,
    bpw: float = 5.0,
    low_bits: int = 4,
    high_bits: int = 5,
) -> None:
    """The steps of `mlx_lm.dynamic_quant`, with its defaults."""
    model, size = peers.float32(whole_embeddings), SCHEME["group_size"]
    choices = low_bits, size, high_bits, size
    windows = mx.array(peers.text[1][: peers.settings.dynamic_windows])
    found = dict(dynamic_quant.estimate_sensitivities(model, windows, *choices, batch_size=1))
    model.set_dtype(peers.source.dtype)
    target = peers.overall_bpw(bpw) if whole_embeddings else bpw
    threshold = dynamic_quant.estimate_threshold(model, found, target, *choices)

    def scheme(path: str, _: nn.Module) -> dict[str, int]:
        return SCHEME | {"bits": high_bits if found[path] > threshold else low_bits}

    config = peers.source.checkpoint.config
    peers.save(folder, *quantize_model(model, config, size, low_bits, quant_predicate=scheme))


def run_auto_round(peers: Peers, folder: Path) -> None:
    """Its export leaves the embedding and the head whole."""
    settings, script = peers.settings, Path(__file__).with_name("auto_round_run.py")
    with tempfile.TemporaryDirectory() as scratch:
        np.save(tokens := Path(scratch, "tokens.npy"), peers.text[1])
        arguments = peers.source.checkpoint.folder, tokens, settings.auto_round_steps, scratch
        command = [settings.auto_round_python, script, *map(str, arguments)]
        subprocess.run(command, check=True, stdout=sys.stderr)
        model, config = mlx_lm.utils.load_model(next(Path(scratch).rglob("config.json")).parent)
        peers.save(folder, model, awq.update_config(model, config))


def run_llama_cpp(peers: Peers, folder: Path, kind: str) -> Sizes:
    from scripts.benchmarks.peers import llama_cpp_run  # it needs the gguf package

    packed = llama_cpp_run.quantize(peers.source, peers.text[1], kind, peers.work)
    model = Gguf.of(packed, peers.source.checkpoint).plain_model()
    peers.save(folder, model, dict(peers.source.checkpoint.config), mx.float16)
    return llama_cpp_run.sizes(packed, model)


PLAIN = {
    "rounding": rounding,
    "rounding-3": functools.partial(rounding, q_bits=3),
    "rounding-5": functools.partial(rounding, q_bits=5),
    "mixed_3_6": functools.partial(rounding, quant_predicate="mixed_3_6"),
    "mixed_4_6": functools.partial(rounding, quant_predicate="mixed_4_6"),
}
LAYERWISE = {"gptq": run_gptq, "awq": run_awq, "auto-round": run_auto_round}
# These fit the decoder layers to the rounded embedding, so it cannot be swapped afterwards.
END_TO_END = {"dwq": run_dwq, "dynamic": run_dynamic}
LLAMA_CPP = {
    kind: functools.partial(run_llama_cpp, kind=kind)
    for kind in ("Q4_K_M", "IQ4_XS", "IQ3_M", "IQ3_XXS")
}
# A peer returns sizes if its folder is not what its users would keep.
PEERS: dict[str, Callable[..., Sizes | None]] = PLAIN | LAYERWISE | END_TO_END | LLAMA_CPP
