"""Constants, and the linear operations that move, repeat or add up entries."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from boat_ms._engine.ir.graph import CONSTANT, FLOAT, Literal, Node, Op, Shape, make


def constant(value: Any, dtype: Any = None) -> Node:
    array = np.asarray(value, dtype)
    if array.ndim and array.size and (array == array.flat[0]).all():
        return full(array.shape, array.flat[0], array.dtype)
    return make(CONSTANT, (), (Literal(array),), array.shape, array.dtype)


def full(shape: Sequence[int], value: Any, dtype: Any = FLOAT) -> Node:
    one = np.asarray(value).astype(dtype).reshape((1,) * len(shape))
    return broadcast(make(CONSTANT, (), (Literal(one),), one.shape, one.dtype), shape)


def zeros_like(x: Node) -> Node:
    return full(x.shape, 0, x.dtype)


def scalar_of(x: Node) -> Any:
    """The value of every entry of ``x`` if that is one known number, else None."""
    source = x.args[0] if x.op is BROADCAST else x
    return source.params[0].value.item() if source.op is CONSTANT and source.size == 1 else None


def value_of(x: Node) -> np.ndarray | None:
    """The entries of ``x`` if it is a constant, else None."""
    source = x.args[0] if x.op is BROADCAST else x
    return np.broadcast_to(source.params[0].value, x.shape) if source.op is CONSTANT else None


def axes_of(x: Node, axes: int | Iterable[int] | None) -> tuple[int, ...]:
    """Sorted, non-negative axes; None means all."""
    if axes is None or x.ndim == 0:
        return tuple(range(x.ndim))
    return tuple(sorted({a % x.ndim for a in ([axes] if isinstance(axes, int) else axes)}))


def with_size(shape: Shape, axes: Iterable[int], size: int) -> Shape:
    chosen = set(axes)
    return tuple(size if axis in chosen else n for axis, n in enumerate(shape))


def reshape(x: Node, shape: Sequence[int]) -> Node:
    if -1 in shape:
        shape = [x.size // -math.prod(shape) if n == -1 else n for n in shape]
    shape = tuple(shape)
    if math.prod(shape) != x.size:
        raise ValueError(f"cannot reshape {x.shape} to {shape}")
    if x.op is RESHAPE:
        x = x.args[0]
    if x.shape == shape:
        return x
    if (scalar := scalar_of(x)) is not None:
        return full(shape, scalar, x.dtype)
    if x.op is CONSTANT:
        return constant(x.params[0].value.reshape(shape))
    return make(RESHAPE, (x,), (shape,), shape, x.dtype)


def transpose(x: Node, order: Sequence[int]) -> Node:
    order = tuple(axis % x.ndim for axis in order)
    if x.op is TRANSPOSE:
        x, order = x.args[0], tuple(x.params[0][axis] for axis in order)
    shape = [x.shape[axis] for axis in order]
    long = [axis for axis in order if x.shape[axis] != 1]
    if long == sorted(long) or scalar_of(x) is not None:
        return reshape(x, shape)
    return make(TRANSPOSE, (x,), (order,), shape, x.dtype)


def move_axis(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return transpose(x, order)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(n != 1 and n != m for n, m in pairs):
        raise ValueError(f"cannot broadcast {x.shape} to {shape}")
    if x.op is BROADCAST:
        x = x.args[0]
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    return x if x.shape == shape else make(BROADCAST, (x,), (shape,), shape, x.dtype)


def total(x: Node, axes: int | Iterable[int] | None = None, keep: bool = True) -> Node:
    """The sum over ``axes``, which stay with size one if ``keep``."""
    axes = axes_of(x, axes)
    long = tuple(axis for axis in axes if x.shape[axis] != 1)
    shape = with_size(x.shape, axes, 1)
    if x.size == 0 or scalar_of(x) is not None:
        count = math.prod(x.shape[axis] for axis in axes)
        result = full(shape, count * (scalar_of(x) or 0), x.dtype)
    else:
        result = make(SUM, (x,), (long,), shape, x.dtype) if long else x
    return result if keep else drop_axes(result, axes)


def drop_axes(x: Node, axes: Sequence[int]) -> Node:
    return reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])


def narrow(x: Node, axis: int, start: int, stop: int) -> Node:
    """``x[start:stop]`` along ``axis``, with bounds inside the array."""
    axis, start, stop = axis % x.ndim, int(start), int(stop)
    shape = with_size(x.shape, [axis], stop - start)
    if shape == x.shape:
        return x
    if stop == start or scalar_of(x) is not None:
        return full(shape, scalar_of(x) or 0, x.dtype)
    if x.op is NARROW and x.params[0] == axis:
        return narrow(x.args[0], axis, x.params[1] + start, x.params[1] + stop)
    if x.op is CONCAT and x.params[0] == axis:
        for part, low in zip(x.args, _starts(x.args, axis), strict=False):
            if low <= start and stop <= low + part.shape[axis]:
                return narrow(part, axis, start - low, stop - low)
    return make(NARROW, (x,), (axis, start, stop), shape, x.dtype)


def split(x: Node, sizes: Iterable[int], axis: int = 0) -> list[Node]:
    bounds = itertools.accumulate(sizes, initial=0)
    return [narrow(x, axis, low, high) for low, high in itertools.pairwise(bounds)]


def concat(parts: Sequence[Node], axis: int = 0) -> Node:
    axis %= parts[0].ndim
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    starts = _starts(parts, axis)
    shape = with_size(parts[0].shape, [axis], starts[-1])
    if len({(with_size(part.shape, [axis], 0), part.dtype) for part in parts}) != 1:
        raise ValueError(f"cannot concatenate {list(parts)}")
    if all(scalar_of(part) == 0 for part in parts):
        return full(shape, 0, parts[0].dtype)
    whole = parts[0].args[0] if parts[0].op is NARROW else parts[0]
    if whole.shape == shape and all(
        part.op is NARROW and part.args[0] is whole and part.params[:2] == (axis, start)
        for part, start in zip(parts, starts, strict=False)
    ):
        return whole
    return make(CONCAT, parts, (axis,), shape, parts[0].dtype)


def stack(parts: Sequence[Node], axis: int = 0) -> Node:
    axis %= parts[0].ndim + 1
    return concat([reshape(p, (*p.shape[:axis], 1, *p.shape[axis:])) for p in parts], axis)


def pad(x: Node, axis: int, before: int, after: int, value: float = 0) -> Node:
    axis %= x.ndim
    low, high = (full(with_size(x.shape, [axis], n), value, x.dtype) for n in (before, after))
    return concat([low, x, high], axis)


def _starts(parts: Sequence[Node], axis: int) -> list[int]:
    return list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))


def shifted(axes: Iterable[int]) -> tuple[int, ...]:
    """The same axes once a task axis leads."""
    return tuple(axis + 1 for axis in axes)


def _broadcast_vjp(node: Node, g: Node, i: int) -> Node:
    return total(g, [a for a, n in enumerate(node.args[0].shape) if n != node.shape[a]])


def _narrow_vjp(node: Node, g: Node, i: int) -> Node:
    axis, start, stop = node.params
    return pad(g, axis, start, node.args[0].shape[axis] - stop)


def _concat_vjp(node: Node, g: Node, i: int) -> Node:
    starts = _starts(node.args, node.params[0])
    return narrow(g, node.params[0], starts[i], starts[i + 1])


RESHAPE = Op(
    "reshape",
    reshape,
    vjp=lambda node, g, i: reshape(g, node.args[0].shape),
    batch=lambda node, x: reshape(x, (x.shape[0], *node.shape)),
)
TRANSPOSE = Op(
    "transpose",
    transpose,
    vjp=lambda node, g, i: transpose(g, np.argsort(node.params[0]).tolist()),
    batch=lambda node, x: transpose(x, (0, *shifted(node.params[0]))),
)
BROADCAST = Op(
    "broadcast",
    broadcast,
    vjp=_broadcast_vjp,
    batch=lambda node, x: broadcast(x, (x.shape[0], *node.shape)),
)
SUM = Op(
    "sum",
    total,
    vjp=lambda node, g, i: broadcast(g, node.args[0].shape),
    batch=lambda node, x: total(x, shifted(node.params[0])),
)
NARROW = Op(
    "narrow",
    narrow,
    vjp=_narrow_vjp,
    batch=lambda node, x: narrow(x, node.params[0] + 1, *node.params[1:]),
)
CONCAT = Op(
    "concat",
    lambda *args: concat(args[:-1], args[-1]),
    vjp=_concat_vjp,
    batch=lambda node, *parts: concat(parts, node.params[0] + 1),
)
