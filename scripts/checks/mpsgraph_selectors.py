"""Checks each Objective-C selector that the MPSGraph GELU sends against Apple's published bindings.

The tests' stand-in has a method for each selector, and no others, so its classes are the list.
"""

import argparse
import ast
import re
import sys
from pathlib import Path

STAND_IN = Path(__file__).parents[2] / "tests/support/shims/fake_mpsgraph.py"


def published(bindings: Path) -> set[tuple[str, str]]:
    """Pairs of a class or protocol, and one of its selectors."""
    found, owner = set(), ""
    pattern = r"^\s*(?:impl|pub unsafe trait) (\w+)(?::| \{)|#\[unsafe\(method\(([\w:]+)\)\)\]"
    for framework in "Metal", "MetalPerformanceShadersGraph":
        for path in (bindings / framework).glob("*.rs"):
            for name, selector in re.findall(
                pattern, path.read_text(encoding="utf-8"), re.MULTILINE
            ):
                owner = name or owner
                found.add((owner, selector))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bindings", type=Path, help="a checkout of madsmtm/objc2-generated")
    known = published(parser.parse_args().bindings)
    used = [
        (kind.name, method.name.replace("_", ":"))
        for kind in ast.parse(STAND_IN.read_text()).body
        if isinstance(kind, ast.ClassDef) and not kind.name.startswith("_")
        for method in kind.body
        if isinstance(method, ast.FunctionDef) and not method.name.startswith("_")
    ]
    for pair in used:
        print("ok     " if pair in known else "MISSING", *pair)
    return 0 if known.issuperset(used) else 1


if __name__ == "__main__":
    sys.exit(main())
