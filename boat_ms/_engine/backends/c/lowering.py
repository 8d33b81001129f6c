"""Lowers a graph to steps, and decides which values are stored, and in what layout."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from boat_ms._engine.backends.c import host, views
from boat_ms._engine.backends.c.nests import Expression, load, nest
from boat_ms._engine.backends.c.operations import CHEAP
from boat_ms._engine.backends.c.steps import Contraction, Host, Nest, Repeat, Row, Step
from boat_ms._engine.backends.c.views import Buffer, Runs, View
from boat_ms._engine.backends.c.windows import ASSEMBLE, STRIDED
from boat_ms._engine.ir.graph import CONSTANT, FLOAT, ITEM, Node, Op, Program, ordered
from boat_ms._engine.ir.primitives import elementwise, indexing, reduction, structure
from boat_ms._engine.ir.primitives.contraction import CONTRACT
from boat_ms._engine.ir.scan import SCAN, Loop

#: An expression is stored once it has this many operations, or reads this many large arrays.
_MOST_OPERATIONS, _MOST_STREAMS = 40, 10
#: One that has several readers is recomputed by each, if it has no more operations than this.
_RECOMPUTED = 5

#: A start and a step on each axis.
Box = Sequence[tuple[int, int]]


def lower(program: Program) -> tuple[list[Step], list[Buffer], list[Buffer]]:
    """The steps, and the buffers of the arguments and of the results."""
    inputs, outputs = ([_dense(x, external=True) for x in part] for part in program)
    scope = _Scope(program, inputs)
    for node, view in zip(program.outputs, outputs, strict=True):
        scope.store(node, view)
    return scope.steps, [x.buffer for x in inputs], [x.buffer for x in outputs]


def _dense(node: Node, runs: Runs | None = None, **options: Any) -> View:
    return View(Buffer(node.size, node.dtype, **options), runs or views.row_major(node.size))


def _vectorisable(shape: Sequence[int], short: int) -> Runs:
    """Row-major, but for a tall matrix of short rows, such as logits, which would waste lanes."""
    if len(shape) == 2 and shape[1] < short and shape[1] % 8 and shape[0] >= 8 * shape[1]:
        return views.merged([(shape[0], 1), (shape[1], shape[0])])
    return views.row_major(math.prod(shape))


def _filled(value: np.ndarray, size: int) -> Expression:
    if value.item() in (0, 1) and not np.signbit(float(value.item())):
        return Expression("literal", value.dtype, detail=int(value.item()))
    return load(View(Buffer(1, value.dtype, data=value), views.repeated(size)))


def _source(node: Node) -> Node:
    return node.args[0] if node.op is structure.RESHAPE else node


class _Scope:
    """Lowers the program, or the body of one of its loops."""

    def __init__(self, program: Program, inputs: Sequence[View]) -> None:
        self.steps: list[Step] = []
        self._values = dict(zip(program.inputs, map(load, inputs), strict=True))
        self._results: dict[Node, list[View]] = {}
        #: The buffers that steps of this scope have made, which may still be moved.
        self._own: set[Buffer] = set()
        order = ordered(program.outputs)
        self._readers: dict[Node, list[Node | None]] = collections.defaultdict(list)
        for node in order:
            if node.op is not structure.RESHAPE:
                for arg in dict.fromkeys(map(_source, node.args)):
                    self._readers[arg].append(node)
        for node in program.outputs:
            self._readers[_source(node)].append(None)
        for node in order:
            if node.size == 0:
                self._values[node] = load(_dense(node, data=np.zeros(1, node.dtype)))
            elif node.op is SCAN:
                self._results[node] = self._loop(node.params[0], node.args)
            elif node not in self._values and node.op is not structure.RESHAPE:
                value = self._RULES.get(node.op, _Scope._on_host)(self, node)
                self._values[node] = load(value) if isinstance(value, View) else value
                if self._values[node].args and not self._stays_lazy(node):
                    self.view(node)

    def _stays_lazy(self, node: Node) -> bool:
        value, readers = self._values[node], self._readers[node]
        if elementwise.widens(node):
            return True
        streams = sum(4 * view.extent > node.size > 1 for view in value.reads)
        if len(value.operations) >= _MOST_OPERATIONS or streams >= _MOST_STREAMS:
            return False
        if len(readers) == 1:
            return True
        if not all(reader is not None and reader.op in _FUSING for reader in readers):
            return False
        cheap = all(x.name in CHEAP for x in value.operations)
        return cheap and streams <= 1 and len(value.operations) <= _RECOMPUTED

    def _value(self, node: Node) -> Expression:
        return self._values[node if node in self._values else _source(node)]

    def _add(self, step: Step) -> View:
        self.steps.append(step)
        for view in step.writes:
            view.buffer.writers.append(step)
            self._own.add(view.buffer)
        return step.writes[0]

    def view(self, node: Node) -> View:
        """The node's value in memory."""
        value = self._value(node)
        if value.name == "literal":
            data = np.array(value.detail, value.dtype)
            return View(Buffer(1, value.dtype, data=data), views.repeated(node.size))
        if value.name != "load":
            stored = self._add(nest("store", [value], node.size, views.row_major(node.size)))
            value = self._values[_source(node)] = load(stored)
        assert value.view is not None
        return value.view

    def _in_row_major(self, node: Node) -> View:
        value, runs = self._value(node), views.row_major(node.size)
        if value.name != "load" or value.view is None or value.view.runs != runs:
            self._add(nest("store", [value], node.size, target := _dense(node)))
            value = self._values[_source(node)] = load(target)
        assert value.view is not None
        return value.view

    def _axes(self, node: Node, plain: Sequence[int] = ()) -> tuple[View, list[Runs]]:
        """The node in memory and each axis's runs there. The ``plain`` axes have at most one."""
        axes = views.by_axis((view := self.view(node)).runs, node.shape)
        if axes is None or any(len(axes[axis]) > 1 for axis in plain):
            axes = views.by_axis((view := self._in_row_major(node)).runs, node.shape)
        assert axes is not None
        return view, axes

    def _operands(self, nodes: Sequence[Node], cuts: frozenset[int]) -> list[Expression]:
        """The nodes' values, copied where need be so that one nest with these cuts reads all."""
        found = []
        for node in nodes:
            value = self._value(node)
            if not value.cuts <= cuts and views.nested(cuts | value.cuts) is None:
                value = load(self._in_row_major(node))
            cuts |= value.cuts
            found.append(value)
        return found

    def store(self, node: Node, target: View) -> None:
        """Put the node's value there: by having it computed there, if possible."""
        if node.size == 0:
            return
        (value,) = self._operands([node], views.cuts(target.runs))
        view = value.view if value.name == "load" else None
        movable = view and view.buffer in self._own and view.buffer.is_temporary and view.is_whole
        if view and movable and view.runs == target.runs:
            view.buffer.home = target.buffer, target.offset
            target.buffer.writers += view.buffer.writers
            self._own.add(target.buffer)
        else:
            self._add(nest("store", [value], node.size, target))

    def _layout(self, node: Node) -> Runs:
        """The dense layout that is nearest to the one in which the node comes."""
        value = self._value(node)
        if node.size == 0 or value.name == "literal":
            return views.row_major(node.size)
        return nest("store", [value], node.size, views.row_major(node.size)).writes[0].runs

    def _constant(self, node: Node) -> View | Expression:
        value = node.params[0].value
        return _filled(value, 1) if node.size == 1 else _dense(node, data=value)

    def _item(self, node: Node) -> View:
        return self._results[node.args[0]][node.params[0]]

    def _elementwise(self, node: Node) -> Expression:
        return Expression(node.op.name, node.dtype, self._operands(node.args, frozenset()))

    def _transpose(self, node: Node) -> View:
        view, axes = self._axes(node.args[0])
        return view._replace(runs=views.joined(axes[axis] for axis in node.params[0]))

    def _broadcast(self, node: Node) -> View | Expression:
        if (value := self._value(node.args[0])).name == "literal":
            return value
        view, axes = self._axes(node.args[0])
        runs = (own or views.repeated(n) for own, n in zip(axes, node.shape, strict=True))
        return view._replace(runs=views.joined(runs))

    def _narrow(self, node: Node) -> View:
        axis, start, stop = node.params
        view, axes = self._axes(node.args[0], [axis])
        stride = _stride(axes[axis])
        axes[axis] = ((stop - start, stride),)
        return View(view.buffer, views.joined(axes), view.offset + start * stride)

    def _strided(self, node: Node) -> View:
        (x,), (starts, walks) = node.args, node.params
        pairs = list(zip(node.shape, walks, strict=True))
        whole = [
            a for a, n in enumerate(x.shape) if [y for y in pairs if y[1][0] == a] == [(n, (a, 1))]
        ]
        view, axes = self._axes(x, [axis for axis in range(x.ndim) if axis not in whole])
        strides = list(map(_stride, axes))
        runs = (axes[a] if a in whole else ((n, strides[a] * step),) for n, (a, step) in pairs)
        offset = sum(start * stride for start, stride in zip(starts, strides, strict=True))
        return View(view.buffer, views.joined(runs), view.offset + offset)

    def _assemble(self, node: Node, boxes: Sequence[Box] = ()) -> View:
        """The array is laid out as its largest part comes."""
        like = max(node.args, key=lambda x: x.size * (structure.scalar_of(x) is None))
        axes = views.by_axis(self._layout(like), like.shape) or []
        order, long = list(range(node.ndim)), [axis for axis, own in enumerate(axes) if own]
        for place, axis in zip(long, sorted(long, key=lambda a: -axes[a][-1][1]), strict=True):
            order[place] = axis
        if not boxes and node.params[1]:
            order = [*range(1, node.ndim), 0]
        strides = views.dense_strides(node.shape, order)
        whole = _dense(node, views.merged(zip(node.shape, strides, strict=True)))
        for part, box in zip(node.args, boxes or node.params[0], strict=True):
            sides = list(zip(part.shape, box, strides, strict=True))
            runs = views.merged((n, step * stride) for n, (_, step), stride in sides)
            offset = sum(start * stride for _, (start, _), stride in sides)
            self.store(part, View(whole.buffer, runs, offset))
        return whole

    def _concat(self, node: Node) -> View:
        (axis,) = node.params
        starts = itertools.accumulate((x.shape[axis] for x in node.args[:-1]), initial=0)
        return self._assemble(
            node, [[(s * (a == axis), 1) for a in range(node.ndim)] for s in starts]
        )

    def _reduce(self, node: Node) -> View:
        (x,), combine = node.args, "Add" if node.op is structure.SUM else "Maximum"
        strides = views.dense_strides(x.shape, [a for a, n in enumerate(node.shape) if n > 1])
        runs = views.merged(zip(x.shape, strides, strict=True))
        operands = self._operands([x], views.cuts(runs))
        combine = "LogicalOr" if node.dtype.kind == "b" else combine
        view = self._add(nest("reduce", operands, x.size, runs, combine))
        return view._replace(runs=views.merged(run for run in view.runs if run[1]))

    def _spread_index(self, index: Node, before: Sequence[int], after: Sequence[int]) -> Expression:
        view = self.view(index)
        runs = [views.repeated(math.prod(before)), view.runs, views.repeated(math.prod(after))]
        return load(view._replace(runs=views.joined(runs)))

    def _take(self, node: Node) -> Expression:
        (x, index), (axis,) = node.args, node.params
        view, axes = self._axes(x, [axis]) if x.size else (self.view(x), [])
        runs = views.joined([*axes[:axis], views.repeated(index.size), *axes[axis + 1 :]])
        table = view._replace(runs=runs if x.size else views.repeated(node.size))
        at = self._spread_index(index, x.shape[:axis], x.shape[axis + 1 :])
        detail = (_stride(axes[axis]) if x.size else 0, x.shape[axis])
        return Expression("take", node.dtype, [at], table, detail)

    def _scatter(self, node: Node) -> View:
        (x, index), (axis, size) = node.args, node.params
        before, after = math.prod(node.shape[:axis]), math.prod(node.shape[axis + 1 :])
        runs = views.merged([(before, size * after), (index.size, 0), (after, 1)])
        at = self._spread_index(index, [before], [after])
        operands = self._operands([x], views.cuts(runs) | at.cuts)
        zero = Expression("literal", node.dtype, detail=0)
        whole = self._add(nest("store", [zero], node.size, _dense(node)))
        self._add(nest("scatter", [at, *operands], x.size, View(whole.buffer, runs), (after, size)))
        return whole

    def _contract(self, node: Node) -> View:
        if node.dtype != FLOAT:
            return self._on_host(node)
        left, right, out = node.params
        # The product widens a factor in half precision itself, a block at a time.
        factors = list(node.args)
        halves = [x for x in factors if elementwise.widens(x)]
        if halves:
            largest = max(halves, key=lambda x: x.size)
            factors[factors.index(largest)] = largest.args[0]
        (a, in_a), (b, in_b) = map(self._axes, factors)
        for k in set(left) & set(right):
            pair = in_a[left.index(k)], in_b[right.index(k)]
            if views.nested(views.cuts(pair[0]) | views.cuts(pair[1])) is None:
                self._in_row_major(min(factors, key=lambda x: x.size))
                (a, in_a), (b, in_b) = map(self._axes, factors)
        in_c = views.by_axis(_vectorisable(node.shape, 16), node.shape) or []
        for axis, k in enumerate(out[:-1]):  # rows stay in the order in which they come
            given = in_a[left.index(k)] if k in left else in_b[right.index(k)]
            in_c[axis] = views.dense_like(given, _stride(in_c[axis]))
        c = _dense(node, views.joined(in_c))
        tables = [
            dict(zip(*pair, strict=True)) for pair in ((left, in_a), (right, in_b), (out, in_c))
        ]
        groups = (
            [k for k in out if k in left and k in right],
            [k for k in out if k not in right],
            [k for k in out if k not in left],
            [k for k in left if k not in out],
        )
        indices: Any = [
            tuple(views.joined(table.get(k, ()) for k in labels) for table in tables)
            for labels in groups
        ]
        return self._add(Contraction([a, b], [c], indices))

    def _on_host(self, node: Node) -> View:
        reads, shapes = list(map(self._in_row_major, node.args)), [x.shape for x in node.args]
        return self._add(Host(reads, [_dense(node)], host.function(node), [*shapes, node.shape]))

    def _for_reuse(self, node: Node) -> View:
        """The node in memory, in a layout that is worth a copy if it is read many times."""
        view, runs = self.view(node), _vectorisable(node.shape, 32)
        if view.runs == views.row_major(node.size) != runs and node.size:
            return self._add(nest("store", [load(view)], node.size, _dense(node, runs)))
        return view

    def _loop(self, loop: Loop, args: Sequence[Node]) -> list[View]:
        constants, init, arrays = loop.split(args)
        fixed = [self._for_reuse(x) if loop.length > 4 else self.view(x) for x in constants]
        carry = [_dense(x, self._layout(x)) for x in init]
        for node, view in zip(init, carry, strict=True):
            if node.size:
                self._add(nest("store", [self._value(node)], node.size, view))
        rows, present = [], []
        for node in arrays:
            view, axes = self._axes(node, [0]) if node.size else (self.view(node), [()])
            buffer = Buffer(node.size // max(loop.length, 1), node.dtype, external=True)
            rows.append(Row(buffer, view, _stride(axes[0]), False))
            present.append(View(buffer, views.joined(axes[1:])))
        reads = [*fixed, *carry, *(row.array for row in rows)]

        body = _Scope(loop.body, [*fixed, *carry, *present])
        stacked = []
        for node in loop.body.outputs[loop.carries :]:
            row = _dense(node, body._layout(node), external=True)
            body.store(node, row)
            runs = views.merged([(loop.length, node.size), *row.runs])
            stacked.append(View(Buffer(loop.length * node.size, node.dtype), runs))
            rows.append(Row(row.buffer, stacked[-1], node.size, True))
        updates = [
            body._update(node, view, carry)
            for node, view in zip(loop.body.outputs, carry, strict=False)
            if node.size
        ]
        until = None if loop.until is None or stacked else carry[loop.until]
        results = [*carry, *stacked]
        self._add(
            Repeat(reads, results, body.steps, loop.length, loop.reverse, rows, until, updates)
        )
        return results

    def _update(self, node: Node, target: View, carry: Sequence[View]) -> Nest:
        """The copy of a carry's next value into it, from memory that no such copy changes."""
        (value,) = self._operands([node], views.cuts(target.runs))
        if value.args or any(view.buffer is x.buffer for view in value.reads for x in carry):
            value = load(self._add(nest("store", [value], node.size, _dense(node, target.runs))))
        return nest("store", [value], node.size, target)

    _RULES: ClassVar[Mapping[Op, Callable[..., View | Expression]]] = {
        **dict.fromkeys(elementwise.KERNELS, _elementwise),
        CONSTANT: _constant,
        ITEM: _item,
        CONTRACT: _contract,
        ASSEMBLE: _assemble,
        STRIDED: _strided,
        structure.TRANSPOSE: _transpose,
        structure.BROADCAST: _broadcast,
        structure.NARROW: _narrow,
        structure.CONCAT: _concat,
        structure.SUM: _reduce,
        reduction.MAX: _reduce,
        indexing.TAKE: _take,
        indexing.SCATTER: _scatter,
    }


def _stride(runs: Runs) -> int:
    return runs[0][1] if runs else 0


#: The operations that can compute their operands on the way.
_FUSING = {*elementwise.KERNELS, structure.SUM, reduction.MAX}
