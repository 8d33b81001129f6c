"""The parts of an inner update that may read the outer parameters: rate, transform and prox."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from boat_ms._engine.frontend.batch import FlatBatch, take_apart
from boat_ms._engine.transforms.space import Space
from boat_ms.errors import BoatTypeError, BoatValueError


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


def hooks(transform: Any, prox: Any, inner: Space) -> dict[str, tuple[Any, FlatBatch]]:
    """Those that are given, as functions like a loss, each with an argument to trace it on."""
    shapes = inner.shapes

    def like_loss(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def call(batch: Any, hyper: Any, model: Any) -> list[Tensor]:
            given = function(list(batch[0]), hyper, batch[1])
            parts = list(given) if isinstance(given, list | tuple) else [given]
            got = [part.shape if isinstance(part, Tensor) else part for part in parts]
            if got != list(shapes):
                raise BoatValueError(
                    f"The inner {name} returned {got}. It must give a Tensor for each inner "
                    f"parameter, of the shapes {list(shapes)}."
                )
            return [part.astype(ms.float32) for part in parts]

        return call

    random, found = np.random.default_rng(0), {}
    extras = {"transform": np.zeros((), np.int32), "prox": 0.1}
    for name, function in {"transform": transform, "prox": prox}.items():
        if function is not None:
            values = [random.standard_normal(shape, np.float32) for shape in shapes]
            found[name] = like_loss(function, name), take_apart((values, extras[name]))
    return found
