"""Convolution and max pooling, restated over strided views. No patch is ever copied."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node, Op, Shape, make
from boat_ms._engine.ir.primitives import convolution, pooling
from boat_ms._engine.ir.primitives.windows import Window

#: A view. Its parameters are the start on each axis of the argument, and for each axis of the
#: result, the axis of the argument that it walks and its step there.
STRIDED = Op("strided")
#: An array that its arguments fill. Its parameters are a start and a step on every axis for each
#: of them, and whether the first axis must be the innermost in memory.
ASSEMBLE = Op("assemble")

#: Work on each channel by itself is unrolled over the taps, if they are no more than this.
_UNROLLED = 27

#: On one axis: the first position, and for each axis that walks it, a length and a step.
Line = tuple[int, Sequence[tuple[int, int]]]


def supports(node: Node) -> bool:
    if node.op in convolution.CONVOLUTIONS:
        return True
    few = node.op in RULES and math.prod(node.params[0].kernel) <= _UNROLLED
    return few and node.args[0].is_float


def _view(x: Node, lines: Sequence[Line]) -> Node:
    """The leading axes of ``x``, then the first walk of each spatial axis, then the second."""
    lead = x.ndim - len(lines)
    axes = [(n, axis, 1) for axis, n in enumerate(x.shape[:lead])]
    for walks in zip(*(line[1] for line in lines), strict=True):
        axes += [(n, axis, step) for axis, (n, step) in enumerate(walks, lead)]
    params = (*[0] * lead, *(line[0] for line in lines)), tuple(axis[1:] for axis in axes)
    return make(STRIDED, (x,), params, [axis[0] for axis in axes], x.dtype)


def _assembled(
    parts: Sequence[tuple[Node, Sequence[int]]], steps: Shape, size: Shape, depthwise: bool = False
) -> Node:
    """Each part comes with its start on the spatial axes."""
    first = parts[0][0]
    if len(parts) == 1 and not depthwise:
        return first
    lead = first.shape[: -len(size)]
    boxes = [[*[(0, 1)] * len(lead), *zip(starts, steps, strict=True)] for _, starts in parts]
    params = tuple(map(tuple, boxes)), depthwise
    return make(ASSEMBLE, [x for x, _ in parts], params, (*lead, *size), first.dtype)


def _padded(
    x: Node, before: Sequence[int], after: Sequence[int], value: float, depthwise: bool
) -> Node:
    lead, inner = x.shape[: -len(before)], x.shape[-len(before) :]
    size = tuple(b + n + max(a, 0) for b, n, a in zip(before, inner, after, strict=True))
    parts: list[tuple[Node, Sequence[int]]] = [(x, before)]
    for axis, (low, n) in enumerate(zip(before, inner, strict=True)):
        for start, stop in (0, low), (low + n, size[axis]):
            shape = (*lead, *inner[:axis], stop - start, *size[axis + 1 :])
            corner = (*before[:axis], start, *[0] * (len(size) - axis - 1))
            parts += [(p.full(shape, value, x.dtype), corner)] * (stop > start)
    return _assembled(parts, (1,) * len(size), size, depthwise)


def _patches(x: Node, window: Window, value: float = 0, depthwise: bool = False) -> Node:
    """``[..., *out, *kernel]``."""
    axes = zip(window.out, window.stride, window.kernel, window.dilation, strict=True)
    lines = [(0, [(m, s), (k, d)]) for m, s, k, d in axes]
    return _view(_padded(x, window.before, window.after, value, depthwise), lines)


def _taps(patches: Node, rank: int) -> list[Node]:
    """The entries at each place of the last ``rank`` axes."""
    return [_view(patches, [(k, []) for k in tap]) for tap in np.ndindex(patches.shape[-rank:])]


def _is_depthwise(node: Node) -> bool:
    """Whether a node is a convolution whose vectors run along its groups."""
    if node.op not in convolution.CONVOLUTIONS:
        return False
    groups, outputs, channels = convolution.triple(node)[1].shape[:3]
    return groups >= 4 and outputs == channels == 1


def _correlated(patches: Node, w: Node, depthwise: bool) -> Node:
    """From ``[G, N, C, *out, *kernel]`` and ``[G, O, C, *kernel]``, with the channels last."""
    rank = w.ndim - 3
    if depthwise:
        w = _padded(w, [0] * rank, [0] * rank, 0, depthwise)
    if depthwise and math.prod(w.shape[3:]) <= _UNROLLED:
        weights = (p.reshape(tap, (-1, *[1] * (2 + rank))) for tap in _taps(w, rank))
        return functools.reduce(p.add, map(p.mul, _taps(patches, rank), weights))
    out, kernel = range(rank), range(rank, 2 * rank)
    result = p.contract(patches, w, [*"gnc", *out, *kernel], [*"goc", *kernel], [*"gn", *out, "o"])
    return p.move_axis(result, -1, 2)


def _conv(node: Node) -> Node:
    (x, w), depthwise = node.args, _is_depthwise(node)
    return _correlated(_patches(x, node.params[0], 0, depthwise), w, depthwise)


def _conv_weight(node: Node) -> Node:
    (x, y), (window,) = node.args, node.params
    out, kernel = range(len(window.out)), range(len(window.out), 2 * len(window.out))
    labels = [*"gnc", *out, *kernel], [*"gno", *out], [*"goc", *kernel]
    return p.contract(_patches(x, window, 0, _is_depthwise(node)), y, *labels)


def _by_phase(
    node: Node,
    sources: Sequence[tuple[Node, float]],
    part: Callable[[list[Node], list[Line], Shape], Node],
) -> Node:
    """The transpose of reading windows. Positions a stride apart are read by the same taps.

    For each such phase, ``part`` gets the windows that read its positions, as patches of the
    ``sources`` padded with their values; the taps that do so; and the phase's first position.
    """
    window: Window = node.params[0]
    phases, before, after = [], [], []
    for n, m, k, s, d, b in zip(*window, strict=True):
        taps = [[t for t in range(k) if (r + b - t * d) % s == 0] for r in range(min(s, n))]
        phases.append(list(enumerate(taps)))
        before.append(max(-((b - (k - 1) * d) // s), 0))
        after.append((n - 1 + b) // s + 1 - m)
    padded = [_padded(x, before, after, value, _is_depthwise(node)) for x, value in sources]
    parts = []
    for phase in itertools.product(*phases):
        starts = tuple(r for r, _ in phase)
        counts = [len(range(*x)) for x in zip(starts, window.size, window.stride, strict=True)]
        if not all(taps for _, taps in phase):
            parts.append((p.full((*node.shape[: -len(counts)], *counts), 0, node.dtype), starts))
            continue
        lines: list[Line] = []
        chosen: list[Line] = []
        for (r, own), count, low, *axis in zip(phase, counts, before, *window[3:], strict=True):
            (s, d, b), common = axis, math.gcd(*axis[:2])
            lines.append((low + (r + b - own[-1] * d) // s, [(count, 1), (len(own), d // common)]))
            chosen.append((own[-1], [(len(own), -s // common)]))
        parts.append((part([_view(x, lines) for x in padded], chosen, starts), starts))
    return _assembled(parts, window.stride, window.size)


def _conv_input(node: Node) -> Node:
    y, w = node.args

    def part(patches: list[Node], taps: list[Line], starts: Shape) -> Node:
        return _correlated(patches[0], p.move_axis(_view(w, taps), 1, 2), _is_depthwise(node))

    return _by_phase(node, [(y, 0)], part)


def _positions(table: np.ndarray, shape: Shape) -> Node:
    return p.constant(table.reshape(shape), INDEX)


def _pool_argmax(x: Node, window: Window) -> Node:
    table = window.table()
    best, *others = _taps(_patches(x, window, -np.inf), len(window.out))
    at = _positions(table[np.arange(len(table)), (table >= 0).argmax(1)], window.out)
    for tap, positions in zip(others, table.T[1:], strict=True):
        stays = p.logical_or(best >= tap, p.logical_not(p.equal(best, best)))  # a NaN wins
        at, best = p.where(stays, at, _positions(positions, window.out)), p.where(stays, best, tap)
    return p.broadcast(at, best.shape)


def _pool_take(x: Node, at: Node, window: Window) -> Node:
    result, *others = _taps(_patches(x, window, -np.inf), len(window.out))
    for tap, positions in zip(others, window.table().T[1:], strict=True):
        result = p.where(p.equal(at, _positions(positions, window.out)), tap, result)
    return result


def _unpool(node: Node) -> Node:
    (y, at), (window,) = node.args, node.params
    grid = np.arange(math.prod(window.size)).reshape(window.size)

    def part(patches: list[Node], taps: list[Line], starts: Shape) -> Node:
        own = grid[tuple(slice(r, None, s) for r, s in zip(starts, window.stride, strict=True))]
        pairs = zip(*(_taps(x, len(starts)) for x in patches), strict=True)
        shares = (p.where(p.equal(i, _positions(own, own.shape)), x, 0) for x, i in pairs)
        return functools.reduce(p.add, shares)

    return _by_phase(node, [(y, 0), (at, -1)], part)


RULES: dict[Op, Callable[[Node], Node]] = {
    convolution.CONV: _conv,
    convolution.CONV_INPUT: _conv_input,
    convolution.CONV_WEIGHT: _conv_weight,
    pooling.POOL_ARGMAX: lambda x: _pool_argmax(x.args[0], *x.params),
    pooling.POOL_TAKE: lambda x: _pool_take(x.args[0], x.args[1], *x.params),
    pooling.UNPOOL: _unpool,
}
