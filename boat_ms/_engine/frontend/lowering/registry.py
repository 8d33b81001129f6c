"""The table of lowerings, and what each is told about its operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.ir.graph import Node, Shape

Lowering = Callable[..., Any]
LOWERINGS: dict[str, Lowering] = {}


@dataclass(frozen=True)
class Call:
    """One operation that has just run."""

    name: str
    #: The primitive, whose attributes hold some options. None if C++ reported only a name.
    op: Any
    #: The shape and type of each real result.
    results: Sequence[tuple[Shape, np.dtype]]
    #: The value of an argument. Asking ties the trace to that value, as any host read does.
    value: Callable[[Node], np.ndarray]
    #: The same for a Tensor hidden inside an argument, such as a slice.
    read: Callable[[Tensor], np.ndarray]
    #: The stock operation's result for another first argument.
    rerun: Callable[[np.ndarray], np.ndarray]
    #: The Cell that ran it, or None.
    cell: Any

    @property
    def shape(self) -> Shape:
        return self.results[0][0]

    @property
    def dtype(self) -> np.dtype:
        return self.results[0][1]

    def static(self, argument: Any) -> Any:
        """An axis, size or the like as plain Python, even if it was given as a Tensor."""
        if isinstance(argument, tuple | list):
            return tuple(self.static(item) for item in argument)
        if isinstance(argument, Tensor):
            return self.static(self.read(argument).tolist())
        return (
            self.static(self.value(argument).tolist()) if isinstance(argument, Node) else argument
        )


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    """Register ``function(call, *args)`` for the operations of these names."""

    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def directly(table: dict[str, Lowering]) -> None:
    """Register functions of the arguments alone, each under space-separated names."""
    for names, function in table.items():
        lowers(*names.split())(lambda call, *args, _function=function: _function(*args))
