"""``grid_sample``: reading an image at computed positions."""

from __future__ import annotations

import itertools

from boat_ms._engine.frontend.lowering.registry import lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


def _pixel(coordinate: Node, n: int, padding: int, corners: bool) -> Node:
    """A coordinate in [-1, 1] as a position on an axis of ``n`` pixels."""
    low, span = (0.0, n - 1) if corners else (-0.5, n)
    at = (coordinate + 1) * (span / 2)
    if padding == _REFLECTION and span:
        at = at - 2 * span * p.floor(p.quotient(at, 2 * span))
        at = p.where(at > span, 2 * span - at, at)
    at = at + low
    return at if padding == _ZEROS else p.where(at <= 0, 0, p.where(at >= n - 1, n - 1, at))


def _taps(at: Node, n: int, mode: int) -> list[tuple[Node, Node, Node]]:
    """Each pixel that is read on one axis: its index, whether that is inside, and its weight."""
    if mode == _BILINEAR:
        low = p.floor(at)
        taps = [(low, 1 - (at - low)), (low + 1, at - low)]
    else:
        taps = [(p.round_to_even(at), p.full(at.shape, 1, at.dtype))]
    inside = [(pixel >= 0) & (pixel < n) for pixel, _ in taps]
    pairs = zip(taps, inside, strict=True)
    return [(p.cast(p.where(ok, pixel, 0), INDEX), ok, weight) for (pixel, weight), ok in pairs]


@lowers("GridSampler2D", "GridSampler3D")
def _grid_sample(x: Node, grid: Node, mode: int, padding: int, corners: bool) -> Node:
    if mode not in (_BILINEAR, _NEAREST):
        raise NotImplementedError
    (batch, channels), size = x.shape[:2], x.shape[2:]
    rows = p.reshape(p.move_axis(x, 1, -1), (-1, channels))
    coordinates = p.split(p.reshape(grid, (batch, -1, len(size))), [1] * len(size), 2)[::-1]
    pairs = zip(coordinates, size, strict=True)
    axes = [_taps(_pixel(c, n, padding, corners), n, mode) for c, n in pairs]
    total = p.full((), 0, x.dtype)
    for corner in itertools.product(*axes):
        index, inside, weight = (
            p.arange(batch, 0, 3),
            p.full((), True, bool),
            p.full((), 1, x.dtype),
        )
        for (pixel, ok, share), n in zip(corner, size, strict=True):
            index, inside, weight = index * n + pixel, inside & ok, weight * share
        total = total + p.where(inside, p.take(rows, p.drop_axes(index, [2]), 0), 0) * weight
    return p.reshape(p.move_axis(total, 2, 1), (batch, channels, *grid.shape[1:-1]))
