"""The few operations that Python computes between two stretches of C."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.ir.foreign import FOREIGN, Kernel
from boat_ms._engine.ir.graph import Node
from boat_ms._engine.ir.primitives.reduction import ARGSORT, CUMSUM


def _argsort(axis: int, x: np.ndarray) -> np.ndarray:
    return x.argsort(axis, kind="stable")


def _cumsum(axis: int, reverse: bool, x: np.ndarray) -> np.ndarray:
    along = (*[slice(None)] * axis, slice(None, None, -1 if reverse else 1))
    return x[along].cumsum(axis, x.dtype)[along]


def _foreign(kernel: Kernel, *args: np.ndarray) -> np.ndarray:
    return kernel.runnable(*(Tensor(np.array(x)) for x in args)).asnumpy()


_FUNCTIONS: dict[Any, Callable[..., Any]] = {ARGSORT: _argsort, CUMSUM: _cumsum, FOREIGN: _foreign}


def function(node: Node) -> Callable[..., np.ndarray]:
    return functools.partial(_FUNCTIONS[node.op], *node.params)
