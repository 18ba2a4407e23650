"""Decoding speed on the CPU beside llama.cpp's, and memory over 20 loads.

The weights are seeded. It needs `pip install llama-cpp-python gguf`, which builds llama.cpp for
this processor.
"""

import argparse
import gc
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlx_hadamard import load
from mlx_hadamard.doctor.installation import device_name
from mlx_hadamard.engine.batching import Batch, Sequence
from mlx_hadamard.engine.sampling import Sampler, Sampling
from mlx_hadamard.kernels.cpu.library import thread_count
from mlx_hadamard.models.acceleration import accelerate
from scripts import shapes
from scripts.measuring import Row, decode_rate, medians, report, seconds

PROMPT = mx.arange(100, 108)
MODELS = {"SmolLM2-135M": (shapes.SMOLLM2_135M, 128), "SmolLM2-1.7B": (shapes.SMOLLM2_1_7B, 32)}


def write_gguf(path: Path, config: shapes.Config) -> None:
    """Q4_0 throughout. `llama-quantize` would give the tied head more bits, which is slower."""
    width, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    keys = width // heads * config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    matrices, norms = {"token_embd": (config["vocab_size"], width)}, ["output_norm"]
    sizes = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    sizes |= {"attn_output": (width, width), "ffn_down": (width, inner)}
    sizes |= dict.fromkeys(("ffn_gate", "ffn_up"), (inner, width))
    for index in range(config["num_hidden_layers"]):
        matrices |= {f"blk.{index}.{name}": shape for name, shape in sizes.items()}
        norms += [f"blk.{index}.attn_norm", f"blk.{index}.ffn_norm"]
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    rng = np.random.default_rng(0)
    for name, (rows, columns) in matrices.items():
        blocks = rng.integers(0, 256, (rows, columns // 32, 18), np.uint8)  # a scale, and 32 codes
        blocks[..., :2] = np.float16([0.2 / columns**0.5]).view(np.uint8)
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    """llama.cpp's own decoding call and greedy sampler, with nothing else of its Python package."""

    def __init__(self, path: Path) -> None:
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads = 256, thread_count()
        settings.n_threads_batch = thread_count()
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._sampler = llama_cpp.llama_sampler_init_greedy()

    def _next(self, token: int) -> int:
        tokens = (llama_cpp.llama_token * 1)(token)
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(tokens, 1)):
            raise RuntimeError("llama.cpp failed to decode.")
        return llama_cpp.llama_sampler_sample(self._sampler, self._context, -1)

    def rate(self, count: int) -> float:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        tokens = [self._next(100)]
        return count / seconds(
            lambda: [tokens.append(self._next(tokens[-1])) for _ in range(count)]
        )


def generating_rate(model: nn.Module, count: int) -> float:
    """Through the loop of `generate` and `serve`."""
    text = Sequence(
        tokens=[100], cache=make_prompt_cache(model), held=0, longest=count + 9, end_tokens=(),
        sampler=Sampler(Sampling()), num_draft_tokens=0,
    )  # fmt: skip
    batch = Batch(model, text)
    return count / seconds(lambda: [batch.step() for _ in range(count)])


def decoding(name: str) -> Iterator[Row]:
    config, count = MODELS[name]

    def ours(*weights: object) -> partial[float]:
        return partial(generating_rate, accelerate(*shapes.rotated(config, *weights)), count)

    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(path := Path(scratch, "model.gguf"), config)
        trials = {"4 bits": ours(shapes.packed_weights(config))}
        trials["llama.cpp"] = partial(Peer(path).rate, count)
        trials["in mlx-lm's loop"] = partial(decode_rate, trials["4 bits"].args[0], PROMPT, count)
        for bits in 3, 5, 6:
            trials[f"{bits} bits"] = ours(shapes.packed_weights(config, bits=bits))
        trials["trellis, 3 bits"] = ours(*shapes.trellis_weights(config, 6))
        rates = medians(trials, 5)
    yield {"what": f"{name}, tokens/s", **rates, "ratio": rates["4 bits"] / rates["llama.cpp"]}


def reloading(converted: Path) -> Row:
    resident = []
    for _ in range(20):
        decode_rate(load(converted)[0], PROMPT, 4)
        gc.collect()
        mx.clear_cache()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident.append(pages * os.sysconf("SC_PAGESIZE") / 1e6)
    after = {f"after_{n}": resident[n - 1] for n in (1, 5, 10, 20)}
    return {"what": "resident MB", **after, "held_by_mlx": mx.get_active_memory() / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--reload", type=Path, help="a converted model, to load 20 times")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    def rows() -> Iterator[Row]:
        yield {"device": device_name(), "llama-cpp-python": llama_cpp.__version__}
        if args.reload:
            yield reloading(args.reload)
        for name in args.only:
            yield from decoding(name)

    report(rows(), args.json)


if __name__ == "__main__":
    main()
