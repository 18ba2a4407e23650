"""Records what transformers computes for the seeded sources, for the tests. Needs PyTorch."""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import seeded
from tests.support.recorded.sources import (
    LONG_TOKENS,
    PROGRAMS_RECORD,
    RECORD,
    SOURCES,
    TOKENS,
    log_probabilities,
)


def _keep_language_model(folder: Path, config: dict[str, Any]) -> None:
    weights = load_file(path := folder / "model.safetensors")
    alone = {name.replace("language_model.", ""): x.clone() for name, x in weights.items()}
    save_file(alone, path, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config["text_config"]))


def measured(folder: Path, tokens: np.ndarray) -> list[float]:
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "gemma3n":  # its towers would need timm
        _keep_language_model(folder, config)
    wrapper = config["model_type"] == "mistral3"
    auto = (
        transformers.AutoModelForImageTextToText if wrapper else transformers.AutoModelForCausalLM
    )
    model, found = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    missing = [k for k in found["missing_keys"] if "vision" not in k and "projector" not in k]
    assert not missing, f"transformers would make up {missing}"
    logits = model(input_ids=torch.tensor(tokens), use_cache=False).logits
    return [round(x, 5) for x in log_probabilities(logits.numpy(), tokens).tolist()]


def record(path: Path, writers: dict[str, Callable[[Path], Path]], tokens: np.ndarray) -> None:
    lines = [f'"transformers": "{transformers.__version__}"']
    for name, write in writers.items():
        with tempfile.TemporaryDirectory() as scratch:
            lines.append(f'"{name}": {measured(write(Path(scratch, "source")), tokens)}')
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@torch.inference_mode()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    record(RECORD, {name: source.write for name, source in SOURCES.items()}, TOKENS)
    programs = {name: partial(seeded.write_program, name=name) for name in seeded.PROGRAMS}
    record(PROGRAMS_RECORD, programs, LONG_TOKENS)


if __name__ == "__main__":
    main()
