"""Random numbers inside a loss, drawn so that they can be drawn again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mindspore import Tensor

#: "uniform" (on [0, 1)) or "normal", and a shape.
Draw = tuple[str, tuple[int, ...]]


class Noise:
    """A stream of random Tensors that its key alone determines."""

    def __init__(self, key: Sequence[int]) -> None:
        self._random = np.random.default_rng(list(key))
        self.draws: list[tuple[Draw, Tensor]] = []

    def draw(self, kind: str, shape: Sequence[int]) -> Tensor:
        shape = tuple(int(n) for n in shape)
        sample = self._random.random if kind == "uniform" else self._random.standard_normal
        tensor = Tensor.from_numpy(np.asarray(sample(shape, np.float32)))
        self.draws.append(((kind, shape), tensor))
        return tensor
