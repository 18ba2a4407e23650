"""What a conversion did differently from what was asked, for the user and the model card."""

import warnings
from collections import defaultdict

from ..models.building import some


class Notes:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._layers: dict[str, set[str]] = defaultdict(set)

    def add(self, line: str) -> None:
        self.lines.append(line)
        warnings.warn(line, stacklevel=2)

    def about(self, layer: str, remark: str) -> None:
        """Hold a remark until `summarize`, which lists together all the layers that earned it."""
        self._layers[remark].add(layer)

    def summarize(self) -> None:
        for remark, layers in self._layers.items():
            self.add(f"{remark}: {some(layers)}.")
        self._layers.clear()
