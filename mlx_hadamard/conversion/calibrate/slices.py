"""Runs a decoder layer on a few of the windows at a time, whatever it takes and gives."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from ...models.hooks import Hook
from ..source.survey import Survey


@dataclass(frozen=True)
class Slicer:
    layout: Survey
    windows: int

    def axis(self, x: Any) -> int | None:
        """The axis that counts windows. Masks have two axes, or a first axis of 1."""
        if not isinstance(x, mx.array) or x.ndim < 3:
            return None
        is_stream = x.ndim == 4 and x.shape[-1] == self.layout.width
        return self.layout.batch_axis if is_stream else 0

    def cut(self, tree: Any, span: slice) -> Any:
        def part(x: Any) -> Any:
            if (axis := self.axis(x)) is None or x.shape[axis] != self.windows:
                return x
            return x[:, span] if axis else x[span]

        return tree_map(part, tree)

    def joined(self, trees: list[Any]) -> Any:
        def whole(*xs: Any) -> Any:
            axis = self.axis(xs[0])
            return xs[0] if axis is None else mx.concatenate(list(xs), axis=axis)

        mx.eval(result := tree_map(whole, *trees))
        return result

    def run(self, call: Hook, step: int, args: Any, kwargs: Any) -> Any:
        """`call(*args, **kwargs)`, on `step` of the windows at a time."""
        parts = []
        for start in range(0, self.windows, step):
            own_args, own_kwargs = self.cut((args, kwargs), slice(start, start + step))
            parts.append(call(*own_args, **own_kwargs))
            mx.eval(parts[-1])
        return self.joined(parts)
