"""llama.cpp's types with an importance matrix, for quantizers.py.

llama.cpp's own programs, from the PATH, measure and quantize. This writes their input. Their
output is unpacked as `compare` does it, so that one evaluator scores all. That leaves out the 8-bit
rounding of activations with which llama.cpp runs, which is in its favour.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_hadamard.conversion.source.opening import Source

_PRE_TOKENIZERS = {("Digits", "ByteLevel"): "smollm"}  # llama.cpp's name for these steps


def _run(program: str, *arguments: object) -> None:
    if not shutil.which(program):
        sys.exit(f"{program} is not on the PATH. It comes with llama.cpp.")
    subprocess.run([program, *map(str, arguments)], check=True, stdout=sys.stderr)


def _gguf_names(model: nn.Module) -> dict[str, str]:
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.layers))
    return {name: table.get_name(name, [".weight"]) for name, _ in tree_flatten(model.parameters())}


def _reordered(name: str, x: np.ndarray, halves: tuple[int, int]) -> np.ndarray:
    """llama.cpp's RoPE pairs neighbouring channels, and transformers' the two halves of a head."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return x
    return x.reshape(-1, *halves, x.shape[1]).swapaxes(1, 2).reshape(x.shape)


def _half_head(model: nn.Module) -> int:
    return model.layers[0].self_attn.head_dim // 2


def _add_tokenizer(writer: gguf.GGUFWriter, source: Source) -> None:
    folder = source.checkpoint.folder
    stored = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    steps = tuple(step["type"] for step in (stored["pre_tokenizer"] or {}).get("pretokenizers", ()))
    if steps not in _PRE_TOKENIZERS:
        sys.exit("Only SmolLM2's kind of tokenizer can be written as GGUF here.")
    tokens = source.tokenizer.convert_ids_to_tokens(range(source.layout.vocabulary))
    special, kinds = {token["content"] for token in stored["added_tokens"]}, gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[steps])
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if x in special else kinds.NORMAL for x in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def write_source(source: Source, path: Path) -> None:
    """In float16, as llama.cpp's converter writes by default."""
    model, config = source.checkpoint.plain_model(), source.checkpoint.config
    if config["model_type"] != "llama" or model.args.rope_scaling:
        sys.exit("Only Llama models with plain RoPE can be written as GGUF here.")
    args, writer = model.args, gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_context_length(args.max_position_embeddings)
    writer.add_embedding_length(args.hidden_size)
    writer.add_block_count(args.num_hidden_layers)
    writer.add_feed_forward_length(args.intermediate_size)
    writer.add_head_count(args.num_attention_heads)
    writer.add_head_count_kv(args.num_key_value_heads)
    writer.add_layer_norm_rms_eps(args.rms_norm_eps)
    writer.add_rope_freq_base(args.rope_theta)
    writer.add_rope_dimension_count(2 * _half_head(model))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _add_tokenizer(writer, source)
    names = _gguf_names(model)
    for name, x in tree_flatten(model.parameters()):
        values = np.array(x.astype(mx.float16 if x.ndim == 2 else mx.float32))
        writer.add_tensor(names[name], _reordered(name, values, (2, _half_head(model))))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Source, windows: np.ndarray, kind: str, work: Path) -> Path:
    """What all types share is kept in `work`, as is the result."""
    whole, unfinished = work / "F16.gguf", work / "unfinished.gguf"
    text, matrix = work / "imatrix.txt", work / f"imatrix-{windows.size}.gguf"
    if not whole.exists():
        write_source(source, unfinished)
        unfinished.replace(whole)
    if not matrix.exists():
        text.write_text(source.tokenizer.decode(windows.ravel().tolist()), "utf-8")
        flags = "-c", windows.shape[1], "--parse-special", "--no-escape", "--no-ppl"
        _run("llama-imatrix", "-m", whole, "-f", text, "-o", unfinished, *flags)
        unfinished.replace(matrix)
    _run("llama-quantize", "--imatrix", matrix, whole, work / f"{kind}.gguf", kind)
    return work / f"{kind}.gguf"


def sizes(path: Path, model: nn.Module) -> dict[str, int]:
    """The bytes that each of the model's tensors takes in the file."""
    stored = {x.name: int(x.n_bytes) for x in gguf.GGUFReader(path).tensors}
    return {name: stored[theirs] for name, theirs in _gguf_names(model).items()}
