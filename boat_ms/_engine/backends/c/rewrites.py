"""Restates nodes in the terms that lower best."""

from __future__ import annotations

import math
from collections.abc import Sequence

from boat_ms._engine.backends.c import windows
from boat_ms._engine.backends.c.operations import is_half
from boat_ms._engine.ir import passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node, rebuild
from boat_ms._engine.ir.primitives import indexing, reduction, structure
from boat_ms._engine.ir.primitives.contraction import CONTRACT
from boat_ms._engine.ir.primitives.convolution import CONVOLUTIONS

_ADDING = (CONTRACT, structure.SUM, indexing.SCATTER, reduction.CUMSUM, *CONVOLUTIONS)
#: A batch of products with fewer multiplications each is better vectorised along the batch.
_TINY = 64
#: A product in float64 with this many goes to NumPy's BLAS.
_WORTH_NUMPY = 1 << 17


def rewritten(outputs: Sequence[Node]) -> tuple[Node, ...]:
    return passes.expanded(outputs, _rule)


def _rule(node: Node) -> Node:
    if node.op in _ADDING and is_half(node.dtype):
        args = [p.cast(x, FLOAT) if is_half(x.dtype) else x for x in node.args]
        return p.cast(rebuild(node, args), node.dtype)
    if node.op in windows.RULES:
        return windows.RULES[node.op](node)
    if node.op is CONTRACT:
        return _contract(node)
    if node.op is reduction.ARGMAX:
        return _argmax(node.args[0], *node.params)
    return node


def _contract(node: Node) -> Node:
    """A product of matrices stays. Any other is a sum of products, which fuses."""
    (a, b), (left, right, out) = node.args, node.params
    sizes = dict(zip((*left, *right), (*a.shape, *b.shape), strict=True))
    each = math.prod(n for k, n in sizes.items() if not (k in left and k in right and k in out))
    matrices = {*left} - {*right} and {*right} - {*left}
    if matrices and node.is_float and each >= (_TINY if node.dtype == FLOAT else _WORTH_NUMPY):
        return node
    labels = list(dict.fromkeys((*left, *right) if a.size >= b.size else (*right, *left)))

    def spread(x: Node, own: Sequence[int]) -> Node:
        x = p.transpose(x, [own.index(k) for k in labels if k in own])
        return p.reshape(x, [sizes[k] if k in own else 1 for k in labels])

    summed = [axis for axis, k in enumerate(labels) if k not in out]
    total = p.total(spread(a, left) * spread(b, right), summed, keep=False)
    return p.transpose(total, [[k for k in labels if k in out].index(k) for k in out])


def _argmax(x: Node, axis: int) -> Node:
    last = x.shape[axis] - 1
    wins = p.logical_or(p.equal(x, p.largest(x, axis)), p.logical_not(p.equal(x, x)))
    return last - p.largest(p.where(wins, last - p.arange(last + 1, axis, x.ndim), 0), axis)
