"""A loss whose samples lie on several workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.frontend.batch import FlatBatch, copied, map_data, take_apart
from boat_ms._engine.frontend.eager import value_and_gradients
from boat_ms._engine.frontend.noise import Noise
from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms.distributed._channel import Channel
from boat_ms.errors import BoatValueError
from boat_ms.methods._objective import Objective, Statistics

_TOLERANCE = 1e-3


def count(parts: FlatBatch) -> int:
    """The number of samples: the length of the first array."""
    return next((int(x.shape[0]) for x in parts.data if getattr(x, "shape", ())), 1)


def rows(parts: FlatBatch, start: int, stop: int) -> Any:
    """The batch with these samples. Arrays of another length stay whole."""
    length = (count(parts),)
    return map_data(
        lambda x: x[start:stop] if getattr(x, "shape", ())[:1] == length else x, parts.batch
    )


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
        return lazy.array(self._channel.sum(place, (own * self._weight).tensor()))


class _NoNoise(Noise):
    """Draws that are the same for every sample, and with which dropout keeps everything."""

    def draw(self, kind: str, shape: Sequence[int]) -> Tensor:
        return Tensor.from_numpy(np.full(tuple(shape), 1e-3, np.float32))


def _figures(function: UserFunction, batch: Any) -> list[np.ndarray]:
    parts, box = take_apart(batch), Sandbox((0,), function.batch_norm)
    box.noise = _NoNoise((0,))
    value, grads = value_and_gradients(
        function, parts.rebuilt(copied(parts.tensors())), (0,), box=box
    )
    return [
        np.concatenate([np.zeros(0), *(tensor.asnumpy().ravel() for tensor in tensors)])
        for tensors in ([value], *([g] for g in grads))
    ]


def require_mean(function: UserFunction, parts: FlatBatch) -> None:
    """Refuse a loss that is not the weighted mean of its values on two parts of this batch."""
    total = count(parts)
    if total < 2:
        return
    cut = total // 2
    batches = parts.batch, rows(parts, 0, cut), rows(parts, cut, total)
    for whole, a, b in zip(*(_figures(function, batch) for batch in batches), strict=True):
        a, b = a * (cut / total), b * (1 - cut / total)
        allowed = _TOLERANCE * (np.linalg.norm(a) + np.linalg.norm(b)) + 1e-7
        if not whole.shape == a.shape == b.shape or np.linalg.norm(whole - a - b) > allowed:
            raise BoatValueError(
                f"{function.name.capitalize()} is not a mean over its samples, so sharing them out "
                "would change its gradient. Nothing was changed. End it with a mean, not a sum, "
                "and normalise nothing over the batch. For BatchNorm, use GroupNorm or "
                'batch_norm="frozen". To accept the mean of each worker\'s own loss, use '
                "DataParallel(check=False)."
            )
