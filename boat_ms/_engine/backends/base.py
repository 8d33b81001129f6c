"""What a backend is."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.ir.graph import Node, Program
from boat_ms._mindspore import storage

#: A Tensor, or on the CPU a C-contiguous NumPy array.
Value = Any
#: ``run(arguments, limit)`` gives results that share no memory with the arguments or each other.
#: With a limit, each loop runs that many of its first rows only, and stacks zeros in the others.
#: An index out of range raises IndexError.
Runnable = Callable[[Sequence[Value], int | None], Sequence[Value]]


class Backend(abc.ABC):
    """Runs graphs. Backends with the same options are equal, as they key caches."""

    #: Whether `compile` is slow, for the sake of fast runs.
    compiled: bool

    @property
    def identity(self) -> str:
        """The same in every process in which this backend would make the same code."""
        return repr(self)

    @abc.abstractmethod
    def supports(self, node: Node) -> bool:
        """Whether to take this node whole. It is asked of nodes that have a decomposition."""

    @abc.abstractmethod
    def compile(self, program: Program) -> Runnable:
        """``program`` reads all of its inputs, and no input or output is empty."""


def as_tensor(value: Value) -> Tensor:
    return Tensor.from_numpy(value) if type(value) is np.ndarray else value


def as_numpy(value: Value) -> np.ndarray:
    """On the CPU, a view."""
    return value if type(value) is np.ndarray else storage.view(value)
