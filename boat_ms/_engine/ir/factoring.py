"""Spares each task a copy of the large matrices, when it has few samples.

A dense layer's gradient on n samples is a product ``u^T v`` of rank n. So a task's adapted weights
``W - lr u^T v`` need never be formed: ``x W - lr (x u^T) v`` is one large product that all tasks
share, and two thin ones. The mean of such gradients over tasks is one product too.

Each choice depends only on what a value is computed from, so asking for more results changes no
rounding in the others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable, Iterable, Sequence

from boat_ms._engine.ir import passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node, rebuild, rewrite
from boat_ms._engine.ir.piecewise import by_pieces, scalar, source
from boat_ms._engine.ir.primitives.contraction import CONTRACT, Labels
from boat_ms._engine.ir.primitives.convolution import CONVOLUTIONS, triple
from boat_ms._engine.ir.primitives.elementwise import ADD, MUL, STOP, SUB
from boat_ms._engine.ir.primitives.structure import CONCAT, RESHAPE, TRANSPOSE
from boat_ms._engine.ir.vmap import TASK_MEAN, task_mean

_SMALLEST = 1 << 16  # entries over all tasks; fewer stay in the cache, where copies are cheap
_MOST_TERMS = 16  # each costs two kernels at every use

#: A sum, as each term's scalar factor. A term is a view of a thin product, or all tasks share it.
Terms = dict[Node, Node]
#: A node, and a label for each of its axes.
Operand = tuple[Node, Labels]


def factored(outputs: Sequence[Node], inputs: Collection[Node], tasks: int) -> tuple[Node, ...]:
    """A graph for one task, rearranged for when these inputs gain a task axis."""
    outputs = passes.decomposed(outputs, lambda node: not _hides_factors(node, tasks))
    factoring = _Factoring(inputs, tasks)
    return rewrite(outputs, {}, lambda node, args: factoring.improved(rebuild(node, args)))


def _hides_factors(node: Node, tasks: int) -> bool:
    """Whether to decompose it. A convolution of few windows is a thin product like any other."""
    if node.op not in CONVOLUTIONS:
        return node.op is STOP
    _, w, y = triple(node)
    patches = y.size // y.shape[2] * math.prod(w.shape[2:])
    return w.size * tasks >= _SMALLEST and 2 * (patches + y.size) <= w.size


class _Factoring:
    def __init__(self, inputs: Collection[Node], tasks: int) -> None:
        self._tasks = tasks
        self._varying = dict.fromkeys(inputs, True)
        self._sums: dict[Node, Terms | None] = {}

    def improved(self, node: Node) -> Node:
        """The same value, computed from its arguments' factors where they have any."""
        if node.op in (ADD, SUB, MUL, TASK_MEAN):
            node = self._by_parts(node)
        if node.op is TASK_MEAN and (terms := self._terms(node.args[0])):
            node = _sum(self._mean(term, scale) for term, scale in terms.items())
        elif node.op is CONTRACT:
            node = self._distributed(node)
        self._terms(node)  # in the graph's order, so that it never recurses far
        return node

    def _varies(self, node: Node) -> bool:
        if node not in self._varying:
            self._varying[node] = node.op is not TASK_MEAN and any(map(self._varies, node.args))
        return self._varying[node]

    def _terms(self, node: Node) -> Terms | None:
        """A value that differs among tasks as a sum, if that is much smaller than the value."""
        if node not in self._sums:
            large = node.size * self._tasks >= _SMALLEST and node.dtype == FLOAT
            terms = self._read(node) if self._varies(node) and large else {}
            own = [source(term) for term in terms if self._varies(term)]
            thin = 0 < 2 * sum(arg.size for term in own for arg in term.args) <= node.size
            self._sums[node] = terms if thin and len(terms) <= _MOST_TERMS else None
        return self._sums[node]

    def _read(self, node: Node) -> Terms:
        one = p.full((), 1)
        if node.op is CONTRACT:
            return {node: one}
        if node.op in (RESHAPE, TRANSPOSE):
            terms = self._terms(node.args[0]) or {}
            return _merged((rebuild(node, [term]), scale) for term, scale in terms.items())
        if node.op is MUL:
            for factor, rest in node.args, node.args[::-1]:
                if (number := scalar(factor)) is not None:
                    return {t: number * scale for t, scale in (self._terms(rest) or {}).items()}
        if node.op in (ADD, SUB):
            a, b = (self._terms(x) if self._varies(x) else {x: one} for x in node.args)
            if a and b:
                second = ((term, -scale if node.op is SUB else scale) for term, scale in b.items())
                return _merged([*a.items(), *second])
        return {}

    def _by_parts(self, node: Node) -> Node:
        """Arithmetic on a flat vector, done for each parameter, so that none is formed unread."""
        for flat in node.args:
            if flat.op is CONCAT and flat.ndim == 1 and any(map(self._terms, flat.args)):
                return by_pieces(node, flat, self.improved)
        return node

    def _mean(self, term: Node, scale: Node) -> Node:
        if not self._varies(term):
            return task_mean(scale) * term
        if term.op is not CONTRACT:
            return rebuild(term, [self._mean(term.args[0], scale)])
        u, v = term.args
        return task_mean(rebuild(term, [scale * u, v] if u.size < v.size else [u, scale * v]))

    def _distributed(self, node: Node) -> Node:
        """A product with a sum, as the sum of the products, if that takes fewer operations."""
        *labels, out = node.params
        first, second = zip(node.args, labels, strict=True)
        for (matrix, axes), other in (second, first), (first, second):
            parts, cost = [], 0.0
            for term, scale in (self._terms(matrix) or {}).items():
                if not self._varies(term):
                    pair = [term, other[0]] if other is second else [other[0], term]
                    parts.append(scale * rebuild(node, pair))
                elif factors := _factors(term, axes):
                    product, work = _chained(other, factors, out)
                    parts.append(scale * product)
                    cost += work
                else:
                    cost = math.inf
            if parts and cost < _work(first, second):
                return _sum(parts)
        return node


def _sum(parts: Iterable[Node]) -> Node:
    return functools.reduce(p.add, parts)


def _merged(pairs: Iterable[tuple[Node, Node]]) -> Terms:
    terms: Terms = {}
    for term, scale in pairs:
        terms[term] = terms[term] + scale if term in terms else scale
    return terms


def _factors(term: Node, axes: Labels) -> list[Operand]:
    """The two operands of a product whose result has these labels. None of a reshaped one."""
    if term.op is TRANSPOSE:
        order = term.params[0]
        return _factors(term.args[0], [axes[order.index(a)] for a in range(term.ndim)])
    if term.op is not CONTRACT:
        return []
    *labels, out = term.params
    names = dict(zip(out, axes, strict=True))
    return [
        (arg, [names.get(label, ("rank", label)) for label in own])
        for arg, own in zip(term.args, labels, strict=True)
    ]


def _contract(a: Operand, b: Operand, out: Labels) -> Node:
    return p.contract(a[0], b[0], a[1], b[1], out)


def _work(*operands: Operand) -> int:
    """The multiplications in a product."""
    sizes: dict[Hashable, int] = {}
    for node, labels in operands:
        sizes.update(zip(labels, node.shape, strict=True))
    return math.prod(sizes.values())


def _chained(x: Operand, pair: Sequence[Operand], out: Labels) -> tuple[Node, int]:
    """``x`` times one of the pair and then the other, the cheaper way; and its multiplications."""
    routes = []
    for near, far in pair, pair[::-1]:
        kept = [k for k in dict.fromkeys([*x[1], *near[1]]) if k in out or k in far[1]]
        middle = (_contract(x, near, kept), kept)
        routes.append((_contract(middle, far, out), _work(x, near) + _work(middle, far)))
    return min(routes, key=lambda route: route[1])
