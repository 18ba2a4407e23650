"""llama.cpp's decoding rate on seeded weights, for benchmarks/cpu.py."""

import logging
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from mlx_hadamard.kernels.cpu.library import thread_count
from scripts import shapes
from scripts.measuring import seconds

VERSION = llama_cpp.__version__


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
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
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
