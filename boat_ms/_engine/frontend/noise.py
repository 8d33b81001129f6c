"""Random numbers inside a function, drawn so that a graph can draw them again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mindspore import Tensor

from boat_ms._engine.ir import random
from boat_ms._engine.ir.graph import FLOAT, INDEX


class Noise:
    """A stream of random Tensors that its key, of one or two words, alone determines."""

    def __init__(self, key: Sequence[int]) -> None:
        self._key = np.resize(np.asarray(key, INDEX), 2)
        self.draws: list[tuple[random.Draw, Tensor]] = []

    def draw(self, kind: str, shape: Sequence[int]) -> Tensor:
        shape = tuple(int(n) for n in shape)
        values = random.draw(self._key, len(self.draws), kind, shape)
        self.draws.append(((kind, shape), tensor := Tensor.from_numpy(np.asarray(values, FLOAT))))
        return tensor
