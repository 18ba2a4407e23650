import ast
import importlib.util
from pathlib import Path

import mlx_hadamard

ROOT = Path(mlx_hadamard.__file__).parent
ORDER = ["kernels", "rotate", "quant", "models", "run", "evaluate", "convert", "cli"]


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


def test_the_model_file_needs_only_mlx_and_mlx_lm():
    assert {name[0] for name in imported(ROOT / "portable.py")} <= {
        "mlx",
        "mlx_lm",
        "functools",
        "math",
        "typing",
    }
