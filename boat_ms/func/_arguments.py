"""Checks the arguments of the transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from mindspore import Parameter, nn

from boat_ms._engine.transforms.nested.derivatives import Weights
from boat_ms.errors import BoatTypeError, BoatValueError


def function(fn: Any, name: str = "fn") -> Callable[..., Any]:
    if not callable(fn):
        raise BoatTypeError(f"`{name}` must be a function or a Cell, not {type(fn).__name__}.")
    return fn


def positions(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    found = given if isinstance(given, tuple) else (given,)
    if not all(isinstance(i, int) for i in found):
        raise BoatTypeError(f"`grad_position` must be an int, a tuple of them or None: {given!r}.")
    if min(found, default=0) < 0 or len(set(found)) < len(found):
        raise BoatValueError(f"`grad_position` has a negative or repeated entry: {given!r}.")
    return found


def weights(given: Any) -> Weights:
    if given is None or isinstance(given, Parameter):
        return given
    listed = isinstance(given, Iterable) and not isinstance(given, nn.Cell)
    found = tuple(given) if listed else (given,)
    if not all(isinstance(weight, Parameter) for weight in found):
        raise BoatTypeError("`weights` must be Parameters, such as `cell.trainable_params()`.")
    return found
