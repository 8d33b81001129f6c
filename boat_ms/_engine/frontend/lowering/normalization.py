"""Normalization layers, norms and distances."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.frontend.lowering.shapes import per_channel
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node


def _widened(x: Node) -> Node:
    """In single precision at least, as half precision would overflow in the squares."""
    return x if x.dtype.itemsize > 4 else p.cast(x, FLOAT)


def normalized(x: Node, axes: Iterable[int], epsilon: float, centre: bool = True) -> Node:
    return p.normalize(_widened(x), axes, epsilon, centre)


@lowers("BatchNorm")
def _batch_norm(call: Call, x: Node, *args: Any) -> Node:
    training, epsilon, _, layout = args[4:]
    channel = x.ndim - 1 if layout == 1 else 1
    scale, shift, mean, variance = (a if layout == 1 else per_channel(a, x) for a in args[:4])
    if training:
        call.ignore(args[2:4])
        return normalized(x, [a for a in range(x.ndim) if a != channel], epsilon) * scale + shift
    return (x - mean) * (scale / p.sqrt(variance + epsilon)) + shift


@lowers("BatchMoments")
def _moments(x: Node, channel: int) -> list[Node]:
    """No stock operation: the mean and unbiased variance that BatchNorm's kernel found."""
    x = _widened(x)
    axes, count = [a for a in range(x.ndim) if a != channel], x.size // x.shape[channel]
    centred = x - (mean := p.mean(x, axes))
    variance = p.mean(centred * centred, axes) * (count / max(count - 1, 1))
    return [p.reshape(moment, (-1,)) for moment in (mean, variance)]


@lowers("LayerNorm")
def _layer_norm(call: Call, x: Node, scale: Node, shift: Node, *options: Any) -> Node:
    first, _, epsilon = options
    return normalized(x, range(first % x.ndim, x.ndim), epsilon) * scale + shift


@lowers("GroupNorm")
def _group_norm(call: Call, x: Node, groups: int, scale: Any, shift: Any, epsilon: float) -> Node:
    grouped = p.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    out = p.reshape(normalized(grouped, range(2, grouped.ndim), epsilon), x.shape)
    out = out if scale is None else out * per_channel(scale, x)
    return out if shift is None else out + per_channel(shift, x)


@lowers("LRN")
def _local_response(call: Call, x: Node) -> Node:
    op, channels = call.op, np.arange(x.shape[1])
    band = p.constant(abs(channels[:, None] - channels) <= op.depth_radius, x.dtype)
    energy = p.contract(x * x, band, "nchw", "cd", "ndhw")
    return x * p.power(op.bias + op.alpha * energy, -op.beta)


def norm(x: Node, order: float, axes: Any) -> Node:
    """The p-norm. Its derivatives at the origin are taken as zero."""
    if order == 2:
        return p.safe_sqrt(p.total(x * x, axes))
    size = p.absolute(x)
    if order == 0:
        return p.total(p.sign(size), axes)
    if order == 1:
        return p.total(size, axes)
    if math.isinf(order):
        return p.largest(size, axes) if order > 0 else -p.largest(-size, axes)
    if order < 0:
        return p.power(p.total(p.power(size, order), axes), 1 / order)

    def raised(base: Node, exponent: float) -> Node:
        return p.where(base <= 0, 0, p.power(base + p.cast(base <= 0, base.dtype), exponent))

    return raised(p.total(raised(size, order), axes), 1 / order)


@lowers("LpNorm")
def _lp_norm(call: Call, x: Node) -> Node:
    axes = call.op.axis
    return p.reshape(norm(x, call.op.p, None if axes in ((), []) else axes), call.shape)


@lowers("Cdist")
def _distances(call: Call, a: Node, b: Node, order: float) -> Node:
    rows = p.reshape(a, (*a.shape[:-1], 1, a.shape[-1]))
    columns = p.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return p.reshape(norm(rows - columns, order, -1), call.shape)
