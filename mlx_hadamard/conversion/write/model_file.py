"""Joins the modules of `portable/` into the one file that mlx-lm and mlx-vlm run."""

import graphlib
import re
from pathlib import Path

from ... import portable

MODEL_FILE = "hadamard_model.py"
_TITLE = '"""Runs this checkpoint in mlx-lm or mlx-vlm. By mlx-hadamard (MIT licence)."""\n'
_OWN_IMPORT = re.compile(r"^from \.(\w+) import (?:\([^)]*\)|.*)\n", re.MULTILINE)
_FROM_MLX_LM = re.compile(r"^(from mlx_lm|import mlx_lm)(.*)\n", re.MULTILINE)


def _optional(found: re.Match[str]) -> str:
    """mlx-vlm runs the file without mlx-lm, and needs none of it but the class of experts."""
    own = f"from mlx_vlm{found[2]}" if found[2].startswith(".models.switch_layers ") else "pass"
    return f"try:\n    {found[0]}except ModuleNotFoundError:\n    {own}\n"


def model_file_source() -> str:
    paths = sorted(Path(portable.__file__).parent.glob("[a-z]*.py"))
    sources = {path.stem: path.read_text(encoding="utf-8") for path in paths}
    needs = {name: _OWN_IMPORT.findall(source) for name, source in sources.items()}
    ordered = graphlib.TopologicalSorter(needs).static_order()
    joined = "\n\n".join([_TITLE, *(_OWN_IMPORT.sub("", sources[name]) for name in ordered)])
    return _FROM_MLX_LM.sub(_optional, joined)
