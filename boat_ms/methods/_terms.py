"""Simple terms that methods add to a loss."""

from __future__ import annotations

from typing import Any

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.methods._objective import Objective


class Quadratic(Objective):
    """``sum(weight * (y - centre) ** 2) / 2``, with ``weight`` and ``centre`` held constant."""

    def __init__(self, weight: Any, centre: Array | None = None) -> None:
        self._weight, self._centre = weight, centre

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        if oracle == "hvp":
            assert v is not None
            return v * self._weight
        if oracle not in ("value", "grad_y"):
            return xp.zeros_like(y if oracle == "cross_transposed" else x)
        offset = y if self._centre is None else y - self._centre
        slope = offset * self._weight
        return slope if oracle == "grad_y" else xp.dot(slope, offset) * 0.5


class Linear(Objective):
    """``dot(slope, y)``, which adds the constant ``slope`` to a step's gradient."""

    def __init__(self, slope: Array) -> None:
        self._slope = slope

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        if oracle in ("value", "grad_y"):
            return self._slope if oracle == "grad_y" else xp.dot(self._slope, y)
        return xp.zeros_like(x if oracle in ("grad_x", "cross") else y)
