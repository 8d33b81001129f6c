"""Products of two arrays summed over shared axes: every kind of matrix multiplication."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from boat_ms._engine.ir.graph import Node, Op, make
from boat_ms._engine.ir.primitives.elementwise import cast
from boat_ms._engine.ir.primitives.structure import broadcast, full, reshape, total, transpose

Labels = Sequence[Hashable]


def contract(a: Node, b: Node, left: Labels, right: Labels, out: Labels) -> Node:
    """``einsum(left, right -> out)``. No label may repeat within one operand."""
    sizes = dict(zip(left, a.shape, strict=True))
    for label, n in zip(right, b.shape, strict=True):
        sizes[label] = np.broadcast_shapes((sizes.get(label, 1),), (n,))[0]
    shape = [sizes[label] for label in out]
    dtype = (a if a.is_float else b).dtype
    if a.size == 0 or b.size == 0:
        return full(shape, 0, dtype)
    a, left = _without(cast(a, dtype), left, [])
    b, right = _without(cast(b, dtype), right, [])
    a, left = _without(a, left, [k for k in left if k not in right and k not in out])
    b, right = _without(b, right, [k for k in right if k not in left and k not in out])
    out = [label for label in out if sizes[label] != 1]
    if all(label in out for label in left):
        return reshape(_spread(a, left, out) * _spread(b, right, out), shape)
    numbers = {label: n for n, label in enumerate(dict.fromkeys([*left, *right]))}
    params = tuple(tuple(numbers[label] for label in labels) for labels in (left, right, out))
    return reshape(make(CONTRACT, (a, b), params, [sizes[k] for k in out], dtype), shape)


def _without(x: Node, labels: Labels, summed: Labels) -> tuple[Node, Labels]:
    """Sum out the ``summed`` axes, and drop all of size one."""
    x = total(x, [axis for axis, label in enumerate(labels) if label in summed])
    kept = [(label, n) for label, n in zip(labels, x.shape, strict=True) if n != 1]
    return reshape(x, [n for _, n in kept]), [label for label, _ in kept]


def _spread(x: Node, labels: Labels, out: Labels) -> Node:
    sizes = dict(zip(labels, x.shape, strict=True))
    x = transpose(x, [labels.index(label) for label in out if label in labels])
    return reshape(x, [sizes.get(label, 1) for label in out])


def matmul(a: Node, b: Node, transpose_a: bool = False, transpose_b: bool = False) -> Node:
    """As ``numpy.matmul``, with the last two axes of either operand swapped on request."""
    left: list[Hashable] = [*range(2 - a.ndim, 0), *("km" if transpose_a else "mk")]
    right: list[Hashable] = [*range(2 - b.ndim, 0), *("nk" if transpose_b else "kn")]
    out = [*range(2 - max(a.ndim, b.ndim), 0), *"m" * (a.ndim > 1), *"n" * (b.ndim > 1)]
    return contract(a, b, left if a.ndim > 1 else "k", right if b.ndim > 1 else "k", out)


def vdot(a: Node, b: Node) -> Node:
    """The sum of the products of all entries."""
    return total(a * b, keep=False)


def _contract_vjp(node: Node, g: Node, i: int) -> Node:
    left, right, out = node.params
    if i == 0:
        return broadcast(contract(g, node.args[1], out, right, left), node.args[0].shape)
    return broadcast(contract(node.args[0], g, left, out, right), node.args[1].shape)


def _contract_batch(node: Node, a: Node, b: Node) -> Node:
    left, right, out = node.params
    left, right = (("task",) * (x.ndim - len(k)) + k for x, k in ((a, left), (b, right)))
    return contract(a, b, left, right, ("task", *out))


def _contract_work(node: Node) -> int:
    left, _, out = node.params
    summed = (n for label, n in zip(left, node.args[0].shape, strict=True) if label not in out)
    return node.size * math.prod(summed)


CONTRACT = Op("contract", contract, _contract_vjp, _contract_batch, mixed=True, work=_contract_work)
