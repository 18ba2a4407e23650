"""Two ranks on loopback, with MLX's ring back end."""

import json
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import mlx_hadamard
from mlx_hadamard import load, perplexity
from support.models import config_of, mean_kl, weights_of

ROOT = Path(mlx_hadamard.__file__).parents[1]
DYING = """
import os, sys
from mlx_hadamard.cli import main
from mlx_hadamard.conversion.solve import stages
rotate = stages.rotate_stage
def dying(stage, *rest):
    if stage.path.endswith("1") and os.environ["MLX_RANK"] == os.environ["DIES"]:
        os.kill(os.getpid(), 9)
    return rotate(stage, *rest)
stages.rotate_stage = dying
sys.exit(main())
"""


def two_ranks(scratch, *arguments, dies=""):
    """Each rank's status, output and errors. This sets what `mlx.launch` would."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        hosts = [[f"127.0.0.1:{each.getsockname()[1]}"] for each in (a, b)]
    (scratch / "hosts.json").write_text(json.dumps(hosts))
    settings = os.environ | {
        "MLX_HOSTFILE": str(scratch / "hosts.json"),
        "OMP_NUM_THREADS": "1",
        "DIES": dies,
    }
    command = [sys.executable, "-c", DYING, *map(str, arguments)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT)
    ranks = [
        subprocess.Popen(command, env=settings | {"MLX_RANK": str(n)}, **pipes) for n in (0, 1)
    ]
    try:
        printed = [rank.communicate(timeout=60) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [(rank.returncode, *streams) for rank, streams in zip(ranks, printed, strict=True)]


@pytest.mark.parametrize(
    ("kind", "mode", "dies"),
    [("llama", "affine", "1"), ("mixtral", "affine", "0"), ("llama", "trellis", "1")],
)
def test_a_dead_rank_ends_the_job_and_it_resumes_to_one_ranks_quality(
    source, converted, tmp_path, kind, mode, dies
):
    command = (
        "convert",
        source(kind),
        "-o",
        tmp_path / "out",
        "--mode",
        mode,
        "--effort",
        "fast",
        "--calibration-tokens",
        640,
        "--json",
    )
    status, _, errors = two_ranks(tmp_path, *command, dies=dies)[1 - int(dies)]
    assert status == 1 and "lost another rank" in errors and "Traceback" not in errors
    first, second = two_ranks(tmp_path, *command)
    assert first[0] == 0 and "Sampling" not in first[2] and second == (0, "", "")
    alone = converted(source(kind), mode=mode, calibration=None, calibration_tokens=640)
    assert json.loads(first[1])["bytes"] == (alone / "model.safetensors").stat().st_size
    assert config_of(alone) == config_of(tmp_path / "out")
    exact = load(source(kind))[0]
    assert mean_kl(exact, load(tmp_path / "out")[0]) == pytest.approx(
        mean_kl(exact, load(alone)[0]), rel=0.25
    )


def test_every_rank_is_guided_by_the_gradients_that_the_first_took(
    source, converted, text, tmp_path
):
    flags = "--calibration", text, "--calibration-tokens", 4096, "--rotation", "none"
    first, second = two_ranks(tmp_path, "convert", source(), "-o", tmp_path / "out", *flags)
    assert first[0] == second[0] == 0
    with warnings.catch_warnings(action="ignore"):  # the text is shorter than that
        alone = converted(source(), effort="default", calibration_tokens=4096, rotation="none")
    ours, theirs = (
        weights_of(x)["model.layers.1.mlp.up_proj.weight"] for x in (tmp_path / "out", alone)
    )
    assert (ours == theirs).mean() > 0.5


def test_ranks_share_the_windows_of_a_score(source, converted, text, tmp_path):
    model = converted(source())
    first, second = two_ranks(
        tmp_path,
        "perplexity",
        model,
        "--text",
        text,
        "--windows",
        3,
        "--reference",
        source(),
        "--json",
    )
    wanted = vars(perplexity(model, text, windows=3, reference=source())) | {"tokens_per_second": 0}
    assert json.loads(first[1]) | {"tokens_per_second": 0} == pytest.approx(wanted, rel=1e-5)
    assert second == (0, "", "")
