"""The core of batch, layer, group and RMS normalisation: no scale and no shift."""

from __future__ import annotations

import math
from collections.abc import Iterable

from boat_ms._engine.ir.graph import Node, Op, make
from boat_ms._engine.ir.primitives.elementwise import sqrt
from boat_ms._engine.ir.primitives.reduction import mean
from boat_ms._engine.ir.primitives.structure import axes_of, shifted, with_size


def normalize(x: Node, axes: Iterable[int], epsilon: float, centre: bool = True) -> Node:
    """``(x - mean) / sqrt(variance + epsilon)`` over ``axes``. Unless ``centre``, the mean is 0."""
    params = axes_of(x, axes), float(epsilon), centre
    return make(NORMALIZE, (x,), params, x.shape, x.dtype) if x.size else x


def _inverse_std(x: Node, axes: tuple[int, ...], epsilon: float, centre: bool) -> Node:
    return make(INVERSE_STD, (x,), (axes, epsilon, centre), with_size(x.shape, axes, 1), x.dtype)


def _centred(x: Node, axes: tuple[int, ...], centre: bool) -> Node:
    return x - mean(x, axes) if centre else x


def _expand_inverse_std(x: Node, axes: tuple[int, ...], epsilon: float, centre: bool) -> Node:
    centred = _centred(x, axes, centre)
    return 1 / sqrt(mean(centred * centred, axes) + epsilon)


def _expand_normalize(x: Node, axes: tuple[int, ...], epsilon: float, centre: bool) -> Node:
    return _centred(x, axes, centre) * _inverse_std(x, axes, epsilon, centre)


def _normalize_vjp(node: Node, g: Node, i: int) -> Node:
    axes, _, centre = node.params
    tangential = _centred(g, axes, centre) - node * mean(g * node, axes)
    return tangential * _inverse_std(node.args[0], *node.params)


def _inverse_std_vjp(node: Node, g: Node, i: int) -> Node:
    (x,), axes = node.args, node.params[0]
    count = math.prod(x.shape[axis] for axis in axes)
    return normalize(x, *node.params) * (g * node * node / -count)


NORMALIZE = Op(
    "normalize",
    normalize,
    _normalize_vjp,
    lambda node, x: normalize(x, shifted(node.params[0]), *node.params[1:]),
    decompose=_expand_normalize,
)
INVERSE_STD = Op(
    "inverse_std",
    _inverse_std,
    _inverse_std_vjp,
    lambda node, x: _inverse_std(x, shifted(node.params[0]), *node.params[1:]),
    decompose=_expand_inverse_std,
)
