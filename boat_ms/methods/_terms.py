"""Simple terms that methods add to a loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._support import tree
from boat_ms.methods._objective import Objective


@tree.container
@dataclass(eq=False)
class Quadratic(Objective):
    """``sum(weight * (y - centre) ** 2) / 2``, with ``weight`` and ``centre`` held constant."""

    weight: Any
    centre: Array | None = None

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        if oracle == "hvp":
            assert v is not None
            return v * self.weight
        if oracle not in ("value", "grad_y"):
            return xp.zeros_like(y if oracle == "cross_transposed" else x)
        offset = y if self.centre is None else y - self.centre
        slope = offset * self.weight
        return slope if oracle == "grad_y" else xp.dot(slope, offset) * 0.5


@tree.container
@dataclass(eq=False)
class Linear(Objective):
    """``dot(slope, y)``, which adds the constant ``slope`` to a step's gradient."""

    slope: Array

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        if oracle in ("value", "grad_y"):
            return self.slope if oracle == "grad_y" else xp.dot(self.slope, y)
        return xp.zeros_like(x if oracle in ("grad_x", "cross") else y)
