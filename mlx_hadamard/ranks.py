"""The processes that share one job, on MLX's own distributed engine. Usually there is just one."""

import json
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np


@dataclass(frozen=True)
class Ranks:
    """Every rank must call the same methods in the same order."""

    group: mx.distributed.Group | None = None

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def share(self, count: int) -> slice:
        """This rank's part of `count` items. It may be empty."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def _exchange(self, operation: Any, x: mx.array) -> mx.array:
        mx.eval(x)
        try:
            result = operation(x, group=self.group)
            mx.eval(result)
        except RuntimeError as error:
            raise ConnectionError(
                f"Rank {self.rank} has lost another rank. Finished work is kept: "
                f"run the same command again. ({error})"
            ) from None
        return result

    def total(self, x: mx.array) -> mx.array:
        return x if self.size == 1 else self._exchange(mx.distributed.all_sum, x)

    def _gather(self, rows: mx.array) -> list[mx.array]:
        counts = np.array(self._exchange(mx.distributed.all_gather, mx.array([len(rows)])))
        most = max(int(counts.max()), 1)
        filler = mx.zeros((most - len(rows), *rows.shape[1:]), rows.dtype)
        padded = self._exchange(mx.distributed.all_gather, mx.concatenate([rows, filler]))
        return [padded[rank * most : rank * most + int(n)] for rank, n in enumerate(counts)]

    def joined(self, rows: mx.array) -> mx.array:
        """The rows of all the ranks, in order. Their numbers may differ."""
        return rows if self.size == 1 else mx.concatenate(self._gather(rows))

    def from_first(self, value: Any) -> Any:
        """Rank 0's value, as JSON gives it back."""
        text = json.dumps(value if self.rank == 0 else None).encode()
        if self.size > 1:
            text = bytes(np.array(self._gather(mx.array(np.frombuffer(text, np.uint8)))[0]))
        return json.loads(text)


ONE_RANK = Ranks()
