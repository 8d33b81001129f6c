"""Inner learning rates that are outer variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops

from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import Space, join
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods._objective import Objective


class OfOuter(Objective):
    """A function of the outer parameters alone, which can be asked at any inner ones."""

    def __init__(self, function: Objective) -> None:
        self._function, self._nothing = function, lazy.apply(join)

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        return self._function.evaluate(oracle, x, self._nothing, v)


def _own_rates(optimizer: Any, inner: Space) -> list[Any]:
    """The object that holds each parameter's rate in the stock optimizer."""
    if not isinstance(optimizer, nn.Optimizer):
        rates = {id(q): group["lr"] for group in optimizer.param_groups for q in group["params"]}
        return [rates[id(q)] for q in inner.parameters]
    rate = optimizer.learning_rate
    return list(rate) if optimizer.is_group_lr else [rate] * len(inner.parameters)


def rate_function(
    given: Any, optimizer: Any, inner: Space, outer: Space
) -> Callable[..., Any] | None:
    """The learned rate as a function like a loss, giving one value or one for each entry."""
    if given is None:
        # The outer optimizer may hold the stock optimizer's own rate.
        own = _own_rates(optimizer, inner)
        if all(outer.position(rate) is None for rate in own):
            return None
        given = own[0] if all(rate is own[0] for rate in own) else own
    usage = (
        "The inner learning_rate must be a Parameter, a list with one for each inner parameter, or "
        "a function of `hyper` that gives either. A fixed rate goes to the MindSpore optimizer."
    )
    if not (callable(given) or isinstance(given, Tensor | list | tuple)):
        raise BoatTypeError(f"{usage} Got {given!r}.")

    # Not `inner` itself: through it the watcher would reach the engine's state, and retrace.
    shapes = inner.shapes

    def rate(batch: Any, hyper: Any, model: Any) -> Tensor:
        value = given if isinstance(given, Tensor | list | tuple) else given(hyper)
        if isinstance(value, Tensor) and value.size == 1:
            return value.reshape(-1)
        parts = list(value) if isinstance(value, list | tuple) else [value]
        if len(parts) != len(shapes) or not all(
            isinstance(part, Tensor) and _fits(part.shape, shape)
            for part, shape in zip(parts, shapes, strict=True)
        ):
            got = [getattr(part, "shape", part) for part in parts]
            raise BoatValueError(f"{usage} Got {got} for the shapes {list(shapes)}.")
        pairs = zip(parts, shapes, strict=True)
        return ops.cat([(part * ops.ones(shape, part.dtype)).reshape(-1) for part, shape in pairs])

    return rate


def _fits(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    try:
        return bool(np.prod(np.broadcast_shapes(shape, target)) == np.prod(target))
    except ValueError:
        return False
