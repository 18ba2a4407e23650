"""Compiles the CPU kernels into the Linux wheel."""

import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = Path("mlx_hadamard/kernels/cpu")


class KernelBuildHook(BuildHookInterface):
    def _compiler(self) -> dict[str, Any]:
        # The package cannot be imported here: its dependencies are not installed yet.
        return runpy.run_path(str(Path(self.root, KERNELS, "build.py")))

    def dependencies(self) -> list[str]:
        needed = sys.platform == "linux" and self._compiler()["system_compiler"]() is None
        return ["ziglang>=0.13"] if needed else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            return
        build = self._compiler()
        self._scratch = tempfile.TemporaryDirectory()
        editable = version == "editable"
        folder = Path(self.root, KERNELS) if editable else Path(self._scratch.name)
        for variant in build["variants"]():
            library = build["compile_library"](variant, folder)
            if not editable:
                build_data["force_include"][str(library)] = str(KERNELS / library.name)
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{build['platform'].machine()}"
