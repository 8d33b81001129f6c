"""The views that have no CPU kernel on MindSpore 2.7.0, through those that have one.

A lowering would give a copy, which a write to the base would not reach.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mindspore import Tensor, ops

from boat_ms._mindspore import releases


def _narrow(x: Tensor, axis: int, start: Any, length: Any) -> Tensor:
    n, start, length = x.shape[axis], int(start), int(length)
    start += n * (start < 0)
    if not 0 <= start <= start + length <= n:
        raise ValueError(f"{length} entries from {start} do not fit into an axis of {n}.")
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, start + length),)]


def _split(x: Tensor, sizes: Sequence[int], axis: int) -> tuple[Tensor, ...]:
    if sum(sizes) != x.shape[axis]:
        raise ValueError(f"The sizes {sizes} do not add up to {x.shape[axis]}.")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(_narrow(x, axis, start, n) for start, n in zip(starts, sizes, strict=False))


def _split_evenly(x: Tensor, size: int, axis: int) -> tuple[Tensor, ...]:
    n = x.shape[axis]
    return _split(x, [min(size, n - start) for start in range(0, max(n, 1), size)], axis)


def _unstack(x: Tensor, axis: int) -> tuple[Tensor, ...]:
    return tuple(x[(slice(None),) * (axis % x.ndim) + (i,)] for i in range(x.shape[axis]))


def _flatten(x: Tensor, first: int, last: int) -> Tensor:
    shape = x.shape or (1,)
    first, last = (range(len(shape))[axis] for axis in (first, last))
    return ops.reshape(x, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def _swap(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return ops.transpose(x, tuple(order))


_VIEWS: dict[str, Callable[..., Any]] = {
    "FlattenExt": _flatten,
    "Narrow": _narrow,
    "SplitTensor": _split_evenly,
    "SplitWithSize": _split,
    "TExt": lambda x: ops.transpose(x, tuple(range(x.ndim))[::-1]),
    "TransposeExtView": _swap,  # whose kernel the backward pass does not find
    "UnstackExtView": _unstack,
    "ViewAs": lambda x, other: ops.reshape(x, other.shape),
}
#: By the primitive's name, a function of its arguments.
MISSING = {} if releases.HAS_CPU_VIEWS else _VIEWS
