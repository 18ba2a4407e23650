"""Compares merged adapters with PEFT's own forward pass, for each kind that is merged.

PEFT makes and saves each adapter, so the tensors' names and shapes are its own. Their values are
then seeded, and PEFT loads them again. It needs PyTorch and PEFT.
"""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import peft
import torch
import transformers
from safetensors.numpy import load_file

import mlx_hadamard
from scripts.measuring import Row, report
from tests.support.recorded.adapters import PREFIX, RECORD, Layout, write_adapter, write_base
from tests.support.recorded.sources import TOKENS, log_probabilities

_QUERY, _EMBEDDING = dict(target_modules=["q_proj"]), dict(target_modules=["embed_tokens"])
_STACKS = _QUERY | dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
_DORA, _TIE = dict(use_dora=True), dict(ensure_weight_tying=True)
_PATTERNS = dict(rank_pattern={"v_proj": 2}, alpha_pattern={r"layers\.1\..*q_proj": 3})
_GPT2 = dict(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)
# The base, and the settings of `LoraConfig`. `vocabulary` resizes the base first.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "rslora and patterns": (
        "llama", dict(target_modules=["q_proj", "v_proj"], use_rslora=True) | _PATTERNS
    ),
    "dora": ("llama", dict(target_modules=["o_proj", "down_proj"]) | _DORA),
    "orthogonal": ("llama", _QUERY | dict(init_lora_weights="orthogonal")),
    "biases": ("qwen2", _QUERY | dict(bias="all", lora_bias=True)),
    "saved norms": ("qwen3_5", _QUERY | dict(modules_to_save=["input_layernorm"])),
    "gpt2": ("gpt2", _GPT2),
    "gpt2 dora": ("gpt2", _GPT2 | _DORA),
    "gpt2 head": ("gpt2", dict(target_modules=["lm_head"])),
    "gpt_neox": ("gpt_neox", dict(target_modules=["query_key_value"])),
    "embedding": ("qwen2", dict(target_modules=["embed_tokens", "lm_head"])),
    "embedding dora": ("qwen2", _EMBEDDING | _DORA),
    "tied embedding": ("gemma2", _EMBEDDING),
    "tied embedding, kept tied": ("llama", _EMBEDDING | _TIE),
    "tied, stored as the head": ("tied, stored as the head", dict(target_modules=["lm_head"])),
    "saved embedding": ("llama", _QUERY | dict(modules_to_save=["embed_tokens"])),
    "saved embedding, kept tied": ("llama", _QUERY | _TIE | dict(modules_to_save=["embed_tokens"])),
    "tokens": ("llama", _QUERY | dict(trainable_token_indices=TOKENS[0, :3].tolist())),
    "tokens of the head": (
        "llama", _QUERY | dict(trainable_token_indices={"lm_head": TOKENS[0, 1:3].tolist()})
    ),
    "resized": ("llama", _QUERY | dict(vocabulary=268)),
    "resized, saved head": ("llama", _QUERY | dict(vocabulary=268, modules_to_save=["lm_head"])),
    "wrapper": ("mistral3", dict(target_modules=r".*language_model.*v_proj|lm_head")),
    "hybrid": ("qwen3_5", dict(target_modules=["in_proj_qkv", "out_proj", "q_proj"])),
    "stacked experts": ("qwen3_5_moe", _STACKS | dict(rank_pattern={"down_proj": 2})),
    "single experts": ("qwen3_moe", dict(target_modules=["gate_proj", "up_proj", "down_proj"])),
    "mixtral": ("mixtral", dict(target_parameters=["down_proj", "gate.weight"], target_modules=[])),
    "gpt_oss": ("gpt_oss unpacked", _STACKS),
}  # fmt: skip


def _model(base: Path, vocabulary: int | None) -> Any:
    auto = transformers.AutoModelForCausalLM
    if json.loads((base / "config.json").read_text())["model_type"] == "mistral3":
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def _layout(tensors: dict[str, np.ndarray]) -> Layout:
    """A tensor that PEFT saves twice, perhaps transposed, gets the same values twice."""
    layout, earlier = {}, []
    for name, x in tensors.items():
        earlier.append(x)
        same = (
            sign * seed
            for seed, other in enumerate(earlier, 1)
            for sign in (1, -1)
            if np.array_equal(x, other if sign > 0 else other.T)
        )
        layout[name.removeprefix(PREFIX)] = [next(same), *x.shape]
    return layout


def made_by_peft(base: Path, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Writes an adapter. Returns its settings, its layout, and the logits that PEFT gives it."""
    settings = dict(r=4, lora_alpha=8) | settings
    vocabulary = settings.pop("vocabulary", None)
    model = peft.get_peft_model(_model(base, vocabulary), peft.LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_pretrained(folder)
    usual, saved = (
        peft.LoraConfig().to_dict(),
        json.loads((folder / "adapter_config.json").read_text()),
    )
    stated = {key: x for key, x in saved.items() if x != usual.get(key) and key != "auto_mapping"}
    del stated["base_model_name_or_path"]
    layout = _layout(load_file(folder / "adapter_model.safetensors"))
    write_adapter(folder, base, stated, layout)
    model = peft.PeftModel.from_pretrained(_model(base, vocabulary), folder).eval()
    with torch.no_grad():
        logits = model(input_ids=torch.tensor(TOKENS), use_cache=False).logits.numpy()
    return {"settings": stated, "layout": layout, "logits": logits}


def _error(folder: Path, wanted: np.ndarray) -> float:
    found = np.array(mlx_hadamard.load(folder)[0](mx.array(TOKENS)))
    return float(np.linalg.norm(found - wanted[..., : found.shape[-1]]) / np.linalg.norm(wanted))


def check(name: str, records: dict[str, Any]) -> Row:
    source, settings = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        base, adapter = write_base(source, Path(scratch, "base")), Path(scratch, "adapter")
        made = made_by_peft(base, adapter, settings)
        logits = made.pop("logits")
        merged, alone = _error(adapter, logits), _error(base, logits[..., :260])
    expected = np.round(log_probabilities(logits), 5).tolist()
    records[name] = {"base": source, **made, "expected": expected}
    return {"case": name, "error": merged, "base_alone": alone, "ok": merged < 1e-4 < alone}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="write the tests' fixture")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    records: dict[str, Any] = {}
    rows = report((check(name, records) for name in CASES), args.json)
    if args.record:
        lines = [f"{json.dumps(name)}: {json.dumps(record)}" for name, record in records.items()]
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return 0 if all(row["ok"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
