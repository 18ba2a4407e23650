"""Changes to a layer's input that the layer before it can absorb. Each says how to test it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from .probe import Change, Changes, factors, mixing

Trial = tuple[Changes, Changes]  # of the producers' outputs, and then of the consumers' inputs


@dataclass(frozen=True)
class Gain:
    """A norm's gain, which is `offset + weight`, can scale each channel of its readers."""

    norm: str
    consumers: tuple[str, ...]
    width: int
    offset: int

    def trial(self) -> Trial:
        scaled = partial(np.multiply, factors(self.width))
        return {self.norm: scaled}, dict.fromkeys(self.consumers, scaled)


@dataclass(frozen=True)
class Channels:
    """The channels inside an MLP can have any order. They are the rows of `inputs`, once or twice
    over."""

    inputs: tuple[str, ...]
    consumers: tuple[str]
    width: int
    linear_in_last: bool  # the output is in proportion to the last of those rows

    def trial(self) -> Trial:
        order = np.random.default_rng(0).permutation(self.width)

        def change(scaled: bool) -> Change:
            def changed(x: np.ndarray) -> np.ndarray:
                runs = x.reshape(*x.shape[:-1], -1, self.width)[..., order]
                runs[..., -1, :] *= factors(self.width) if scaled and self.linear_in_last else 1
                return runs.reshape(x.shape)

            return changed

        outputs = {path: change(path == self.inputs[-1]) for path in self.inputs}
        return outputs, {self.consumers[0]: change(True)}


@dataclass(frozen=True, kw_only=True)
class Values:
    """Attention mixes tokens and not channels, so a change within each value head passes it.

    The values are the last rows of `path`, or if `interleaved` the last of each head's.
    """

    path: str
    consumers: tuple[str, ...]  # several, where later decoder layers share these values
    heads: int
    size: int
    interleaved: bool = False
    rotatable: bool = True  # not if a gate multiplies each channel
    scalable: bool = True  # not if they are normalized or shared

    def trial(self) -> Trial:
        scales = factors(self.heads * self.size).reshape(self.heads, 1, self.size)
        scales, mix = scales if self.scalable else np.sign(scales), mixing(self.size)

        def of_heads(x: np.ndarray) -> np.ndarray:
            heads = x.reshape(*x.shape[:-1], self.heads, -1, self.size) * scales
            return (mix(heads) if self.rotatable else heads).reshape(x.shape)

        def of_rows(x: np.ndarray) -> np.ndarray:
            runs = x.reshape(*x.shape[:-1], self.heads if self.interleaved else 1, -1).copy()
            values = runs[..., -self.heads * self.size // runs.shape[-2] :]
            values[:] = of_heads(values.reshape(*x.shape[:-1], -1)).reshape(values.shape)
            return runs.reshape(x.shape)

        return {self.path: of_rows}, dict.fromkeys(self.consumers, of_heads)


Fold = Gain | Channels | Values
