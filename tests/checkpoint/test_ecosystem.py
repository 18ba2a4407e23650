"""Checkpoints in mlx-lm's own tools, and mlx-lm's own Hadamard packs here."""

import json
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.prism_hadamard_qwen35 import hadamard_rotate
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_hadamard import load, perplexity
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.models.layers import KernelLinear
from support import seeded
from support.models import TOKENS, cached_logits, stock
from support.oracle import assert_close, distance, log_softmax, normal

WITHOUT_THIS_PACKAGE = """
import runpy, sys
sys.modules["mlx_hadamard"] = None
runpy.run_module("mlx_lm", run_name="__main__")
"""


def test_stock_mlx_lm_generates_with_trust_and_refuses_without(cli, source, converted, tmp_path):
    folder, flags = converted(source("qwen2")), ["--prompt", "hi there", "--max-tokens", "9"]
    command = [sys.executable, "-c", WITHOUT_THIS_PACKAGE, "generate", "--model", folder, *flags]
    refused, trusted = (
        subprocess.run([*command, *extra], cwd=tmp_path, capture_output=True, text=True, input="")
        for extra in ([], ["--trust-remote-code", "--verbose", "False"])
    )
    assert refused.returncode != 0 and "trust" in refused.stderr
    assert trusted.returncode == 0, trusted.stderr
    assert trusted.stdout == json.loads(cli("generate", folder, *flags, "--json")[1])["text"] + "\n"


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("loader", [stock, lambda folder: load(folder)[0]], ids=["stock", "ours"])
def test_lora_trains_and_fuses(source, converted, kind, loader):
    model = loader(converted(source(kind)))
    before = model(TOKENS)
    mx.random.seed(0)
    linear_to_lora_layers(model.freeze(), 2, {"rank": 4, "scale": 5.0, "dropout": 0.0})
    assert_close(model(TOKENS), before, 1e-4)

    def loss():
        return nn.losses.cross_entropy(model(TOKENS[:, :-1]), TOKENS[:, 1:], reduction="mean")

    optimizer, losses = mlx.optimizers.Adam(3e-3), []
    for _ in range(8):
        value, gradients = nn.value_and_grad(model, loss)()
        optimizer.update(model, gradients)
        losses.append(value.item())
    trained = model(TOKENS)
    assert losses[-1] < losses[3] < losses[0] - 0.5 and distance(trained, before) > 0.1
    adapters = [
        (path, m.fuse(dequantize=True)) for path, m in model.named_modules() if hasattr(m, "fuse")
    ]
    model.update_modules(tree_unflatten(adapters))
    assert_close(model(TOKENS), trained, 1e-3)


def write_pack(folder, schema):
    config = seeded.family_config(
        "qwen3_5", hidden_size=512, intermediate_size=512, tie_word_embeddings=schema == 2
    )
    model = Checkpoint.open(seeded.write_model(folder, config)).plain_model().language_model
    weights, records = dict(tree_flatten(model.parameters())), []
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding) and len(layer.weight) > 8:
            weight, block = layer.weight, 512 * (layer.weight.shape[1] == 512)
            if block:
                weights[f"{path}.signs"] = mx.sign(normal(512, seed=len(records)))
                weight = hadamard_rotate(weight, block, weights[f"{path}.signs"])
            parts = mx.quantize(weight.astype(mx.float16), 128, 2)
            weights |= {
                f"{path}.{n}": x for n, x in zip(("weight", "scales", "biases"), parts, strict=True)
            }
            table = isinstance(layer, nn.Embedding)
            records.append({"path": path, "block": block, "embedding": table, "dtype": "float16"})
    prefix = "language_model." * (schema == 2)
    weights = {
        prefix + k: x if x.dtype == mx.uint32 or "signs" in k else x.astype(mx.float16)
        for k, x in weights.items()
    }
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    config |= {
        "model_type": "prism_hadamard_qwen35", "schema_version": schema, "modules": records,
        "tensor_namespace": {1: "mlx-lm-text", 2: "mlx-vlm-qwen3_5"}[schema],
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("schema", [1, 2])
def test_a_hadamard_pack_runs_on_the_kernels_with_mlx_lms_logits(cli, text, tmp_path, schema):
    folder = write_pack(tmp_path / "pack", schema)
    model, theirs = load(folder)[0], stock(folder)
    layer = model.layers[0].mlp.down_proj
    assert isinstance(layer, KernelLinear) and layer.block == 512
    theirs.set_dtype(mx.float32)  # on a CPU it would add up its products in float16
    assert distance(cached_logits(model), theirs(TOKENS)) < 1e-2
    assert perplexity(folder, text, windows=1, context=32, reference=folder).kl == 0
    assert cli("generate", folder, "-p", "a", "-m", 2)[0] == 0


def test_mlx_lm_evaluate_scores_a_checkpoint(source, converted):
    pytest.importorskip("lm_eval")
    from mlx_lm.evaluate import MLXLM

    folder = converted(source("qwen2"))
    harness = MLXLM(str(folder), use_chat_template=False, trust_remote_code=True)
    ((found, _),) = harness.loglikelihood([SimpleNamespace(args=("Light falls", " on"))])
    model, tokenizer = load(folder)
    tokens = tokenizer.encode("Light falls on")
    log_p = log_softmax(model(mx.array([tokens[:-1]]))[0])
    assert found == pytest.approx(log_p[[-3, -2, -1], tokens[-3:]].sum(), rel=1e-3)
