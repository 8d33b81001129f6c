"""Tells MindSpore's part of an optimizer from the part that a user's subclass adds."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from mindspore import Parameter, nn
from mindspore.experimental import optim

from boat_ms._mindspore.optimizers import COMPILER_MARKS, quiet, registered_parameters

__all__ = ["is_stock", "own_attributes", "stock_attributes"]


def is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "mindspore"


def stock_attributes(optimizer: nn.Cell) -> frozenset[str]:
    """Return the attributes that MindSpore's part of its class sets, as seen on examples."""
    cls: type = type(optimizer)
    return _seen_on_examples(cls)


@cache
def _seen_on_examples(cls: type) -> frozenset[str]:
    names = set(COMPILER_MARKS)
    for base in cls.__mro__:
        if is_stock(base) and issubclass(base, nn.Optimizer | optim.Optimizer):
            with suppress(TypeError), quiet():  # It needs further arguments, so its base serves.
                example = _example(base)
                names.update(vars(example), registered_parameters(example))
    return frozenset(names)


def own_attributes(optimizer: nn.Cell) -> list[str]:
    """Return the attributes in which a user's class may keep state."""
    if is_stock(type(optimizer)):
        return []
    # `experimental.optim` offers subclasses the dict `state`.
    return sorted(vars(optimizer).keys() - (stock_attributes(optimizer) - {"state"}))


def _example(cls: type) -> Any:
    groups = [{"params": [Parameter(np.zeros(1, np.float32), name="example.weight")]}]
    if cls is nn.Optimizer:
        return cls(0.1, groups)
    if cls is optim.Optimizer:
        return cls(groups, {"lr": 0.1})
    return cls(groups, 0.1, 0.9) if cls is nn.Momentum else cls(groups)
