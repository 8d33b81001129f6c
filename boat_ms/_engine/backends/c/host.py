"""The few operations that Python computes between two stretches of C."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.ir.foreign import FOREIGN, Kernel
from boat_ms._engine.ir.graph import Node
from boat_ms._engine.ir.primitives.contraction import CONTRACT, Labels
from boat_ms._engine.ir.primitives.reduction import ARGSORT, CUMSUM


def _argsort(axis: int, x: np.ndarray) -> np.ndarray:
    return x.argsort(axis, kind="stable")


def _cumsum(axis: int, reverse: bool, x: np.ndarray) -> np.ndarray:
    along = (*[slice(None)] * axis, slice(None, None, -1 if reverse else 1))
    return x[along].cumsum(axis, x.dtype)[along]


def _contract(left: Labels, right: Labels, out: Labels, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    sizes = dict(zip((*left, *right), (*a.shape, *b.shape), strict=True))
    batch = [k for k in out if k in left and k in right]
    rows, columns = [k for k in left if k not in right], [k for k in right if k not in left]
    summed = [k for k in left if k not in out]

    def matrices(x: np.ndarray, labels: Labels, *groups: Labels) -> np.ndarray:
        x = x.transpose([labels.index(k) for group in groups for k in group])
        return x.reshape([math.prod(sizes[k] for k in group) for group in groups])

    product = matrices(a, left, batch, rows, summed) @ matrices(b, right, batch, summed, columns)
    labels = [*batch, *rows, *columns]
    return product.reshape([sizes[k] for k in labels]).transpose([labels.index(k) for k in out])


def _foreign(kernel: Kernel, *args: np.ndarray) -> np.ndarray:
    return kernel.runnable(*(Tensor(np.array(x)) for x in args)).asnumpy()


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    CONTRACT: _contract,
    ARGSORT: _argsort,
    CUMSUM: _cumsum,
    FOREIGN: _foreign,
}


def function(node: Node) -> Callable[..., np.ndarray]:
    return functools.partial(_FUNCTIONS[node.op], *node.params)
