"""Convolution in any number of dimensions, and its two gradients.

Each of three ops gives one of ``x[G, N, C, *size]``, ``w[G, O, C, *kernel]`` and
``y[G, N, O, *out]`` from the other two, so their derivatives are each other. The groups have an
axis of their own, which vmap widens without moving data. The decompositions are im2col over rows of
channels, and a matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from boat_ms._engine.ir.graph import Node, Op, make
from boat_ms._engine.ir.primitives.contraction import contract
from boat_ms._engine.ir.primitives.elementwise import cast
from boat_ms._engine.ir.primitives.indexing import take_padded
from boat_ms._engine.ir.primitives.structure import full, move_axis, reshape
from boat_ms._engine.ir.primitives.windows import Window


def convolve(x: Node, weight: Node, window: Window, groups: int = 1) -> Node:
    """Convolve ``x[N, C, *size]`` with ``weight[O, C / groups, *kernel]`` into ``[N, O, *out]``."""
    return _ungrouped(conv(*_grouped(x, weight, groups), window))


def convolve_transposed(y: Node, weight: Node, window: Window, groups: int = 1) -> Node:
    """The transpose of `convolve`: from ``y[N, O, *out]`` to ``[N, C, *size]``."""
    return _ungrouped(conv_input(*_grouped(y, weight, groups), window))


def _grouped(x: Node, weight: Node, groups: int) -> tuple[Node, Node]:
    return move_axis(_split(x, 1, groups), 1, 0), _split(cast(weight, x.dtype), 0, groups)


def _ungrouped(x: Node) -> Node:
    return _merged(move_axis(x, 0, 1), 1)


def _split(x: Node, axis: int, outer: int) -> Node:
    return reshape(x, (*x.shape[:axis], outer, x.shape[axis] // outer, *x.shape[axis + 1 :]))


def _merged(x: Node, axis: int) -> Node:
    """With ``axis`` and the next as one."""
    return reshape(x, (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))


def _node(op: Op, a: Node, b: Node, window: Window, shape: Sequence[int]) -> Node:
    shape = (a.shape[0], *shape)
    if a.size == 0 or b.size == 0:
        return full(shape, 0, a.dtype)
    return make(op, (a, b), (window,), shape, a.dtype)


def conv(x: Node, w: Node, window: Window) -> Node:
    return _node(CONV, x, w, window, (x.shape[1], w.shape[1], *window.out))


def conv_input(y: Node, w: Node, window: Window) -> Node:
    return _node(CONV_INPUT, y, w, window, (y.shape[1], w.shape[2], *window.size))


def conv_weight(x: Node, y: Node, window: Window) -> Node:
    return _node(CONV_WEIGHT, x, y, window, (y.shape[2], x.shape[2], *window.kernel))


def _conv_vjp(node: Node, y: Node, i: int) -> Node:
    x, w = node.args
    return conv_weight(x, y, *node.params) if i else conv_input(y, w, *node.params)


def _input_vjp(node: Node, x: Node, i: int) -> Node:
    y, w = node.args
    return conv_weight(x, y, *node.params) if i else conv(x, w, *node.params)


def _weight_vjp(node: Node, w: Node, i: int) -> Node:
    x, y = node.args
    return conv(x, w, *node.params) if i else conv_input(y, w, *node.params)


def _batch(node: Node, *args: Node) -> Node:
    """Tasks become more groups or, if only one operand has them, more of its free axis."""
    assert node.op.build is not None
    stacked = [i for i in (0, 1) if args[i].ndim > node.args[i].ndim]
    source, target = (0, 0) if len(stacked) == 2 else _FREE_AXES[node.op][stacked[0]]
    operands = list(args)
    for i in stacked:
        operands[i] = _merged(move_axis(args[i], 0, source), source)
    result = node.op.build(*operands, *node.params)
    return move_axis(_split(result, target, args[stacked[0]].shape[0]), target, 0)


def triple(node: Node) -> tuple[Node, Node, Node]:
    """Which of a convolution and its operands are ``x``, ``w`` and ``y``."""
    a, b = node.args
    return {CONV: (a, b, node), CONV_INPUT: (node, b, a), CONV_WEIGHT: (a, node, b)}[node.op]


def _work(node: Node) -> int:
    _, w, y = triple(node)
    return y.size * math.prod(w.shape[2:])


def _rows(x: Node) -> Node:
    """``[G, A, B, *spatial]`` as ``[G, A, position, B]``."""
    return move_axis(reshape(x, (*x.shape[:3], -1)), 2, 3)


def _planes(rows: Node, spatial: Sequence[int]) -> Node:
    return reshape(move_axis(rows, 3, 2), (*rows.shape[:2], rows.shape[3], *spatial))


def _patches(x: Node, table: np.ndarray) -> Node:
    return take_padded(_rows(x), table, 2)


def _expand_conv(x: Node, w: Node, window: Window) -> Node:
    patches = _patches(x, window.table())
    return _planes(contract(patches, _rows(w), "gnpkc", "gokc", "gnpo"), window.out)


def _expand_input(y: Node, w: Node, window: Window) -> Node:
    patches = _patches(y, window.inverse_table())
    return _planes(contract(patches, _rows(w), "gnqko", "gokc", "gnqc"), window.size)


def _expand_weight(x: Node, y: Node, window: Window) -> Node:
    patches = _patches(x, window.table())
    return _planes(contract(_rows(y), patches, "gnpo", "gnpkc", "gokc"), window.kernel)


CONV, CONV_INPUT, CONV_WEIGHT = (
    Op(build.__name__, build, vjp, _batch, mixed=True, decompose=expand, work=_work)
    for build, vjp, expand in (
        (conv, _conv_vjp, _expand_conv),
        (conv_input, _input_vjp, _expand_input),
        (conv_weight, _weight_vjp, _expand_weight),
    )
)
CONVOLUTIONS = (CONV, CONV_INPUT, CONV_WEIGHT)
#: For each operand: the axis that it shares with the result only, and that axis in the result.
_FREE_AXES = {CONV: ((1, 1), (1, 2)), CONV_INPUT: ((1, 1), (2, 2)), CONV_WEIGHT: ((2, 2), (2, 1))}
