"""Joins the modules of `portable/` into the one file that mlx-lm runs."""

import graphlib
import re
from pathlib import Path

from ... import portable

MODEL_FILE = "hadamard_model.py"
_TITLE = '"""Runs this checkpoint in mlx-lm. Written by mlx-hadamard (MIT licence)."""\n'
_OWN_IMPORT = re.compile(r"^from \.(\w+) import (?:\([^)]*\)|.*)\n", re.MULTILINE)


def model_file_source() -> str:
    paths = sorted(Path(portable.__file__).parent.glob("[a-z]*.py"))
    sources = {path.stem: path.read_text(encoding="utf-8") for path in paths}
    needs = {name: _OWN_IMPORT.findall(source) for name, source in sources.items()}
    ordered = graphlib.TopologicalSorter(needs).static_order()
    return "\n\n".join([_TITLE, *(_OWN_IMPORT.sub("", sources[name]) for name in ordered)])
