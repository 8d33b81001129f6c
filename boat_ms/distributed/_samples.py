"""A loss whose samples lie on several workers."""

from __future__ import annotations

from boat_ms._bilevel import samples
from boat_ms._engine.frontend.batch import FlatBatch
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms.distributed._channel import Channel
from boat_ms.methods._objective import Objective, Statistics


class Summed(Objective):
    """The weighted sum of all workers' objectives. Every oracle is linear, so each is summed."""

    def __init__(self, own: Objective, weight: float, channel: Channel) -> None:
        self._own, self._weight, self._channel = own, weight, channel

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        return self._sum(f"a loss's {oracle}", self._own.evaluate(oracle, x, y, v))

    def may_read_x(self) -> bool:
        return self._own.may_read_x()

    def redrawn(self, index: int) -> Objective:
        return Summed(self._own.redrawn(index), self._weight, self._channel)

    def statistics(self, x: Array, y: Array, so_far: Statistics) -> Statistics:
        moved = self._own.statistics(x, y, so_far)
        if moved is so_far:
            return so_far
        return {key: (q, self._sum("statistics", value)) for key, (q, value) in moved.items()}

    def _sum(self, place: str, own: Array) -> Array:
        return lazy.array(self._channel.sum(place, (own * self._weight).tensor())[0])


def require_mean(function: UserFunction, parts: FlatBatch) -> None:
    """Refuse a loss that is not the weighted mean of its values on two halves of this batch."""
    if half := samples.count(parts) // 2:
        remedy = "To accept the mean of each worker's own loss, use DataParallel(check=False)."
        splits = [slice(None)], [slice(half), slice(half, None)]
        samples.require_mean(function, parts, splits, remedy)
