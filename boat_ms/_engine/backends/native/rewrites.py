"""Restates a graph without loops in the operations and types that a device has kernels for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from boat_ms._engine.backends.native import windows
from boat_ms._engine.backends.native.calls import call
from boat_ms._engine.ir import passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.foreign import FOREIGN
from boat_ms._engine.ir.graph import BFLOAT, FLOAT, HALVES, INDEX, Node, Op, rebuild, rewrite
from boat_ms._engine.ir.primitives import elementwise, reduction, structure
from boat_ms._engine.ir.primitives.contraction import CONTRACT
from boat_ms._engine.ir.primitives.convolution import CONVOLUTIONS
from boat_ms._engine.ir.primitives.indexing import SCATTER, TAKE

_SOFTMAXES = {reduction.SOFTMAX: "Softmax", reduction.LOG_SOFTMAX: "LogSoftmax"}
_MOVES = (
    *(structure.RESHAPE, structure.TRANSPOSE, structure.BROADCAST),
    *(structure.NARROW, structure.CONCAT, TAKE),
)


def supports(node: Node, device: str) -> bool:
    if device == "CPU":  # where the stock kernels for these are slower than their decompositions
        return False
    return windows.supports(node, device) or (node.op in _SOFTMAXES and node.dtype.itemsize <= 4)


def with_indices_checked(outputs: Sequence[Node]) -> tuple[Sequence[Node], Node | None]:
    """The graph with its indices clamped, and a number that is 1 if any had to be, else 0.

    With an index out of range, Ascend's kernels give anything and a GPU's kill the context.
    """
    faults: dict[Node, None] = {}

    def rule(node: Node, args: Sequence[Node]) -> Node:
        if node.op not in (TAKE, SCATTER):
            return rebuild(node, args)
        (x, index), size = args, (node if node.op is SCATTER else args[0]).shape[node.params[0]]
        known = p.value_of(index)
        if known is None or known.min() < 0 or known.max() >= size:
            clamped = p.minimum(p.maximum(index, 0), size - 1)
            faults[p.reshape(p.largest(1 - p.cast(p.equal(index, clamped), FLOAT)), ())] = None
            index = clamped
        return rebuild(node, [x, index])

    outputs = rewrite(outputs, {}, rule)
    return outputs, functools.reduce(p.maximum, faults) if faults else None


def _takes_half(node: Node, half: np.dtype, device: str) -> bool:
    """The accelerators' products accumulate in float32 by themselves. Their sums may not."""
    if node.op in (elementwise.CAST, FOREIGN):
        return True
    if node.op is CONTRACT or node.op in CONVOLUTIONS:
        return device == "Ascend" or (device == "GPU" and half != BFLOAT)
    if half == BFLOAT:
        return device == "Ascend" and node.op in _MOVES
    return node.op in _MOVES or node.op in elementwise.KERNELS


def _widened(outputs: Sequence[Node], device: str) -> Sequence[Node]:
    """What has no kernel in half precision is computed in float32, and rounded."""
    exact: dict[Node, Node] = {}

    def rule(node: Node, args: Sequence[Node]) -> Node:
        half = next((x.dtype for x in args if x.dtype in HALVES), None)
        if node.op is elementwise.CAST and args[0] in exact:
            return p.cast(exact[args[0]], node.dtype)
        if half is None or _takes_half(node, half, device):
            return rebuild(node, args)
        wide = [exact.get(x, p.cast(x, FLOAT)) if x.dtype in HALVES else x for x in args]
        result = p.cast(computed := rebuild(node, wide), node.dtype)
        if node.op in _MOVES:
            exact[result] = computed
        return result

    return rewrite(outputs, {}, rule)


def _along_rows(x: Node, axis: int, function: Callable[[Node], Node]) -> Node:
    """Ascend's kernels work along the last axis only."""
    moved = p.move_axis(x, axis, -1)
    rows = function(p.reshape(moved, (-1, x.shape[axis])))
    return p.move_axis(p.reshape(rows, moved.shape), -1, axis)


def _softmax(node: Node, device: str) -> Node:
    name = _SOFTMAXES[node.op]
    return _along_rows(node.args[0], node.params[0], lambda x: call(name, [-1], [x], x.shape))


def _argsort(node: Node, device: str) -> Node:
    def sort(x: Node) -> Node:
        if device == "Ascend":  # where Sort rounds to float16
            return p.cast(call("SortExt", (), [x, -1, False, True], x.shape, np.int64, 1), INDEX)
        return call("Sort", [-1], [x], x.shape, INDEX, 1)

    return _along_rows(node.args[0], node.params[0], sort)


def _scatter(node: Node, device: str) -> Node:
    (x, index), (axis, size) = node.args, node.params
    x = p.reshape(x, (math.prod(node.shape[:axis]), index.size, -1))
    zeros = p.full((x.shape[0], size, x.shape[2]), 0, x.dtype)
    args = [zeros, 1, p.broadcast(p.reshape(index, (-1, 1)), x.shape), x]
    return p.reshape(call("GatherDGradV2", (), args, zeros.shape), node.shape)


def _contract(node: Node, device: str) -> Node:
    """No device multiplies matrices of integers."""
    if node.is_float:
        return node
    labels = list(dict.fromkeys((*node.params[2], *node.params[0], *node.params[1])))
    a, b = (
        p.reshape(
            p.transpose(x, [own.index(k) for k in labels if k in own]),
            [x.shape[own.index(k)] if k in own else 1 for k in labels],
        )
        for x, own in zip(node.args, node.params, strict=False)
    )
    return p.total(a * b, range(node.ndim, len(labels)), keep=False)


_RULES: dict[Op, Callable[[Node, str], Node]] = {
    **windows.RULES,
    **dict.fromkeys(_SOFTMAXES, _softmax),
    reduction.ARGSORT: _argsort,
    SCATTER: _scatter,
    CONTRACT: _contract,
}


def lowered(outputs: Sequence[Node], device: str) -> Sequence[Node]:
    def rule(node: Node) -> Node:
        return _RULES[node.op](node, device) if node.op in _RULES and node.size else node

    return passes.expanded(_widened(outputs, device), rule)
