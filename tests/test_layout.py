import ast
import graphlib
import importlib.util
import re
import sys
from collections import Counter
from pathlib import Path

import mlx_lm.utils
import pytest

import mlx_hadamard
from mlx_hadamard import compat

ROOT = Path(mlx_hadamard.__file__).parent
TESTS = Path(__file__).parent
ORDER = [
    "model_file",
    "kernels",
    "rotate",
    "quant",
    "cache",
    "program",
    "backends",
    "models",
    "checkpoint",
    "text",
    "engine",
    "server",
    "evaluate",
    "conversion",
    "doctor",
    "cli",
]
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
    for path in ROOT.rglob("*.py")
}


def imported(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_only_up_the_list():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(ORDER)
    for index, layer in enumerate(ORDER):
        for path in (ROOT / layer).rglob("*.py"):
            used = {name[1] for name in imported(path) if name[0] == "mlx_hadamard"}
            assert not used & set(ORDER[index + 1 :]), path


def test_what_travels_needs_only_public_names_of_mlx_and_its_runtimes():
    for path in (ROOT / "model_file").rglob("*.py"):
        names, source = list(imported(path)), path.read_text(encoding="utf-8")
        outside = [name for name in names if name[:2] != ["mlx_hadamard", "model_file"]]
        assert {name[0] for name in outside} - sys.stdlib_module_names <= {"mlx", "mlx_lm"}, path
        assert not [name for name in names if name[-1].startswith("_")], path
        assert not re.findall(r"\b(?:mlx_lm|mx|nn)[\w.]*(?:\.|, \")_\w+", source), path


def test_no_modules_import_each_other_in_a_circle():
    def modules_used(path):
        names = [".".join(name[:end]) for name in imported(path) for end in (None, -1)]
        return MODULES.keys() & names

    graph = {name: modules_used(path) for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_codecs_and_kernels_look_inside_a_format():
    inside = re.compile(r"""[.\"](scales|biases)\b|\.mode\b|\.minifloat\b""")
    allowed = (
        "mlx_hadamard.kernels.",
        "mlx_hadamard.backends.",
        "mlx_hadamard.doctor.diagnosis",
        "mlx_hadamard.quant.codecs.",
        "mlx_hadamard.model_file",
    )
    for name, path in MODULES.items():
        assert name.startswith(allowed) or not inside.findall(path.read_text("utf-8")), name


def test_no_folder_has_more_than_14_python_files():
    files = (
        path for top in (ROOT, TESTS, TESTS.with_name("scripts")) for path in top.rglob("*.py")
    )
    folder, count = Counter(path.parent for path in files).most_common(1)[0]
    assert count <= 14, folder


def test_the_tests_import_no_script():
    for path in TESTS.rglob("*.py"):
        assert not re.findall(r"^\s*(?:from|import) scripts\b", path.read_text("utf-8"), re.M), path


def test_only_compat_names_what_is_private_in_mlx_lm():
    for name, path in MODULES.items():
        private = [x for x in imported(path) if x[0] in ("mlx", "mlx_lm") and x[-1][0] == "_"]
        source = path.read_text("utf-8")
        private += re.findall(
            r"\b(?:mlx_lm[\w.]*|mx|nn|tokenizer|cache|rope)\._[a-zA-Z]\w*", source
        )
        assert not private or name == "mlx_hadamard.compat", name


def test_a_name_that_mlx_lm_has_dropped_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(mlx_lm.utils, "_decode_tagged_floats")
    with pytest.raises(RuntimeError, match="needs mlx_lm.utils._decode_tagged_floats.*Upgrade"):
        compat.decode_tagged_floats({})
