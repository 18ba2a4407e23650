"""Records what transformers computes for the seeded sources, for the tests. Needs PyTorch."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers

from seeded_sources import RECORD, SOURCES, TOKENS, log_probabilities


def measured(folder: Path) -> list[float]:
    wrapper = json.loads((folder / "config.json").read_text())["model_type"] == "mistral3"
    auto = (
        transformers.AutoModelForImageTextToText if wrapper else transformers.AutoModelForCausalLM
    )
    model, found = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    missing = [k for k in found["missing_keys"] if "vision" not in k and "projector" not in k]
    assert not missing, f"transformers would make up {missing}"
    logits = model(input_ids=torch.tensor(TOKENS), use_cache=False).logits
    return [round(x, 5) for x in log_probabilities(logits.numpy()).tolist()]


@torch.inference_mode()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    lines = [f'"transformers": "{transformers.__version__}"']
    for name, source in SOURCES.items():
        with tempfile.TemporaryDirectory() as scratch:
            lines.append(f'"{name}": {measured(source.write(Path(scratch, "source")))}')
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
