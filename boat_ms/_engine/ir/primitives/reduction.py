"""Reductions and scans other than the plain sum."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from boat_ms._engine.ir.graph import INDEX, Node, Op, make
from boat_ms._engine.ir.primitives.elementwise import cast, equal, exp, log, stop_gradient, where
from boat_ms._engine.ir.primitives.structure import axes_of, full, shifted, total, with_size

Axes = int | Iterable[int] | None


def mean(x: Node, axes: Axes = None, keep: bool = True) -> Node:
    axes = axes_of(x, axes)
    return total(x, axes, keep) / math.prod(x.shape[axis] for axis in axes)


def largest(x: Node, axes: Axes = None) -> Node:
    """The maximum over ``axes``, which stay with size one. Ties share the derivative."""
    long = tuple(axis for axis in axes_of(x, axes) if x.shape[axis] != 1)
    if any(x.shape[axis] == 0 for axis in long):
        raise ValueError("There is no maximum of no entries.")
    return make(MAX, (x,), (long,), with_size(x.shape, long, 1), x.dtype) if long else x


def _shares(x: Node, axes: Sequence[int]) -> Node:
    winners = cast(equal(x, largest(x, axes)), x.dtype)
    return winners / total(winners, axes)


def _pin_max(node: Node, args: Sequence[Node], base: Sequence[Node]) -> Node:
    shares = _shares(base[0], node.params[0])
    return total(shares * where(shares > 0, args[0], 0), node.params[0])


def argmax(x: Node, axis: int) -> Node:
    """The index of the first maximum along ``axis``, which stays with size one."""
    axis %= x.ndim
    shape = with_size(x.shape, [axis], 1)
    return full(shape, 0, INDEX) if shape == x.shape else make(ARGMAX, (x,), (axis,), shape, INDEX)


def argsort(x: Node, axis: int) -> Node:
    """The indices that put ``x`` in ascending order along ``axis``."""
    return make(ARGSORT, (x,), (axis % x.ndim,), x.shape, INDEX)


def cumsum(x: Node, axis: int, reverse: bool = False) -> Node:
    return make(CUMSUM, (x,), (axis % x.ndim, reverse), x.shape, x.dtype)


def softmax(x: Node, axis: int) -> Node:
    return make(SOFTMAX, (x,), (axis % x.ndim,), x.shape, x.dtype)


def log_softmax(x: Node, axis: int) -> Node:
    return make(LOG_SOFTMAX, (x,), (axis % x.ndim,), x.shape, x.dtype)


def _lowered(x: Node, axis: int) -> Node:
    return x - stop_gradient(largest(x, axis))


def _expand_softmax(x: Node, axis: int) -> Node:
    weights = exp(_lowered(x, axis))
    return weights * (1 / total(weights, axis))


def _expand_log_softmax(x: Node, axis: int) -> Node:
    return _lowered(x, axis) - log(total(exp(_lowered(x, axis)), axis))


def _softmax_vjp(node: Node, g: Node, i: int) -> Node:
    weighted = g * node
    return weighted - node * total(weighted, node.params[0])


def _log_softmax_vjp(node: Node, g: Node, i: int) -> Node:
    return g - softmax(node.args[0], node.params[0]) * total(g, node.params[0])


MAX = Op(
    "max",
    largest,
    vjp=lambda node, g, i: g * _shares(node.args[0], node.params[0]),
    batch=lambda node, x: largest(x, shifted(node.params[0])),
    pin=_pin_max,
)
ARGMAX = Op("argmax", argmax, batch=lambda node, x: argmax(x, node.params[0] + 1))
ARGSORT = Op("argsort", argsort, batch=lambda node, x: argsort(x, node.params[0] + 1))
CUMSUM = Op(
    "cumsum",
    cumsum,
    vjp=lambda node, g, i: cumsum(g, node.params[0], not node.params[1]),
    batch=lambda node, x: cumsum(x, node.params[0] + 1, node.params[1]),
)
SOFTMAX = Op(
    "softmax",
    softmax,
    _softmax_vjp,
    batch=lambda node, x: softmax(x, node.params[0] + 1),
    decompose=_expand_softmax,
)
LOG_SOFTMAX = Op(
    "log_softmax",
    log_softmax,
    _log_softmax_vjp,
    batch=lambda node, x: log_softmax(x, node.params[0] + 1),
    decompose=_expand_log_softmax,
)
