"""auto-round's MLX export, for peers.py. It runs in an environment that has auto-round.

Arguments: the model's folder, a .npy file of token windows, steps for each block, the output.
"""

import sys

import numpy as np
import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    source, tokens, steps, output = sys.argv[1:]
    windows = torch.from_numpy(np.load(tokens)).long()
    AutoRound(
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        AutoTokenizer.from_pretrained(source),
        bits=4,
        group_size=64,
        sym=False,
        dataset=list(windows.split(1)),
        nsamples=len(windows),
        seqlen=windows.shape[1],
        batch_size=1,
        iters=int(steps),
        device_map="cpu",
        amp=False,  # bfloat16 is slow on most CPUs
        enable_torch_compile=False,
    ).quantize_and_save(output, format="mlx")


if __name__ == "__main__":
    main()
