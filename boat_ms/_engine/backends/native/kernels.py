"""The MindSpore kernels that run each primitive."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from boat_ms._engine.backends.native.calls import CALL
from boat_ms._engine.backends.native.views import (
    Buffer,
    Names,
    View,
    Writer,
    dense,
    reshaped,
    runs_of,
)
from boat_ms._engine.ir import foreign
from boat_ms._engine.ir.graph import BFLOAT, BOOL, CONSTANT, FLOAT, Node, Op, Shape
from boat_ms._engine.ir.primitives import contraction, elementwise, indexing, reduction, structure
from boat_ms._mindspore import dtypes

Kernel = Callable[..., View]
KERNELS: dict[Op, Kernel] = {}


def kernel(*primitives: Op) -> Callable[[Kernel], Kernel]:
    """Register ``function(writer, node, *argument_views)`` as the code for these primitives."""

    def register(function: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(primitives, function))
        return function

    return register


@kernel(CONSTANT)
def _constant(w: Writer, node: Node) -> View:
    return dense(Buffer(node.dtype, value=node.params[0].value), node.shape)


@kernel(structure.RESHAPE)
def _reshape(w: Writer, node: Node, x: View) -> View:
    return (
        reshaped(x, node.shape)
        or reshaped(w.arranged(x, range(len(x.shape))), node.shape)
        or dense(w.solid(x).buffer, node.shape)
    )


@kernel(structure.TRANSPOSE)
def _transpose(w: Writer, node: Node, x: View) -> View:
    return View(x.buffer, node.shape, tuple(x.strides[axis] for axis in node.params[0]))


@kernel(structure.BROADCAST)
def _broadcast(w: Writer, node: Node, x: View) -> View:
    return View(x.buffer, node.shape, x.strides)


def _shared_order(views: Sequence[View], also: Sequence[int] = ()) -> list[int]:
    """An order for all axes that any view stores, in which the largest need not move."""
    order = max(views, key=lambda view: view.stored).order
    for axis in sorted({*also, *(a for view in views for a in view.order)} - set(order)):
        order.insert(next((i for i, other in enumerate(order) if other > axis), len(order)), axis)
    return order


def _bounds(shape: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul))


def _held_as(buffer: Buffer, shape: Shape) -> Shape | None:
    """A shape that the buffer already has and that broadcasts like ``shape``."""
    if buffer.value is not None:
        return shape
    return next((s for s in buffer.names if (1,) * (len(shape) - len(s)) + s == shape), None)


# These kernels take operands of one shape only, or are many times slower when they broadcast.
_SAME_SHAPE = {"Select", "ReluGrad", "Maximum", "Minimum", "BitwiseXor", "BitwiseAnd", "RightShift"}


@kernel(*elementwise.KERNELS)
def _elementwise(w: Writer, node: Node, *views: View) -> View:
    name = elementwise.KERNELS[node.op]
    if node.op is elementwise.GATE and node.args[0] is node.args[1]:
        name, views = "ReLU", views[:1]
    order = _shared_order(views)
    same_shape = name in _SAME_SHAPE
    place = w.solid if same_shape else w.arranged
    if node.dtype == BFLOAT and w.device != "Ascend":  # no kernel could move the result
        order, place = [axis for axis, n in enumerate(node.shape) if n > 1], w.solid
    views = tuple(place(view, order) for view in views)
    blocks = runs_of(order, lambda axis: [view.strides[axis] == 0 for view in views])
    merged = tuple(views[0].extent(block) for block in blocks) or (1,)
    ends = _bounds(merged)

    def operand_shape(view: View, shape: Shape) -> Shape:
        stored = [bool(view.strides[block[0]]) for block in blocks] or [False]
        within = (next(b for b, end in enumerate(ends) if at <= end) for at in _bounds(shape))
        return tuple(n if stored[b] else 1 for n, b in zip(shape, within, strict=True))

    def held(view: View, shape: Shape) -> Shape | None:
        wanted = operand_shape(view, shape)
        if same_shape and view.buffer.value is None:
            return wanted if wanted in view.buffer.names else None
        return _held_as(view.buffer, wanted)

    # Every reshape is a kernel launch, so prefer a shape that the operands already have.
    options = [
        shape
        for view in views
        for shape in view.buffer.names
        if math.prod(shape) == ends[-1] and set(ends) <= {1, *_bounds(shape)} and len(shape) < 6
    ]
    best = min([*options, merged], key=lambda s: sum(held(view, s) is None for view in views))
    shapes = [operand_shape(v, best) if (s := held(v, best)) is None else s for v in views]
    args = [w.name(view.buffer, shape) for view, shape in zip(views, shapes, strict=True)]
    if node.op is elementwise.CAST:
        args.append(w.refer(node.dtype, lambda: dtypes.to_mindspore(node.dtype)))
    if name == "FloorDiv":  # which is marked for removal
        name, args = "DivMod", [*args, repr("floor")]
    result = w.call(w.primitive(name), args, np.broadcast_shapes(*shapes), node.dtype)
    return dense(result, node.shape, order)


def _around(view: View, order: Sequence[int], axis: int) -> list[Sequence[int]]:
    """The axes before, at and after ``axis``, leaving out an empty side."""
    at = order.index(axis)
    return [group for group in (order[:at], [axis], order[at + 1 :]) if group]


@kernel(structure.NARROW)
def _narrow(w: Writer, node: Node, x: View) -> View:
    axis, start, stop = node.params
    if not x.strides[axis]:
        return View(x.buffer, node.shape, x.strides)
    groups = _around(x, x.order, axis)
    begin = tuple(start if group == [axis] else 0 for group in groups)
    size = tuple(stop - start if group == [axis] else x.extent(group) for group in groups)
    # `ops.slice` is marked for removal, but `ops.narrow`, which stays, runs the same kernel.
    result = w.call(w.primitive("Slice"), [w.grouped(x, *groups), begin, size], size, node.dtype)
    result.borrowed |= x.buffer.borrowed  # run eagerly, it gives a view
    return dense(result, node.shape, x.order)


@kernel(structure.CONCAT)
def _concat(w: Writer, node: Node, *parts: View) -> View:
    (axis,) = node.params
    order = _shared_order(parts, [axis])
    groups = _around(parts[0], order, axis)
    names = Names(w.grouped(part, *groups) for part in parts)
    shape = tuple(math.prod(node.shape[a] for a in group) for group in groups)
    result = w.call(w.primitive("Concat", groups.index([axis])), [names], shape, node.dtype)
    return dense(result, node.shape, order)


def _reduce_block(w: Writer, name: str, x: Buffer, before: int, n: int, after: int) -> Buffer:
    """Reduce the middle axis of ``x[before, n, after]``."""
    on_cpu = w.device == "CPU"
    # The CPU sums any axis but the first one entry at a time; a product with ones is far faster.
    if on_cpu and name == "ReduceSum" and x.dtype == FLOAT and before * n * after >= 8192:
        if after == 1:
            args = [w.name(x, (before, n)), w.filled((n, 1), 1, FLOAT)]
            return w.call(w.primitive("MatMul", False, False), args, (before, 1), FLOAT)
        if before > 1 and n * after >= 64:
            args = [w.filled((before, 1, n), 1, FLOAT), w.name(x, (before, n, after))]
            return w.call(w.primitive("BatchMatMul", False, False), args, (before, 1, after), FLOAT)
    for shape in [*x.names, (*[before] * (before > 1), n, *[after] * (after > 1))]:
        axes = tuple(a for a, at in enumerate(_bounds(shape)) if before < at <= before * n)
        if math.prod(shape[a] for a in axes) == n and math.prod(shape[: axes[0]]) == before:
            break
    kept = structure.with_size(shape, axes, 1)
    return w.call(w.primitive(name, True), [w.name(x, shape), axes], kept, x.dtype)


@kernel(structure.SUM, reduction.MAX)
def _reduce(w: Writer, node: Node, x: View) -> View:
    (axes,) = node.params
    name = "ReduceSum" if node.op is structure.SUM else "ReduceMax"
    buffer, blocks = x.buffer, runs_of(x.order, lambda axis: axis in axes)
    sizes = [x.extent(block) for block in blocks]
    for b, block in enumerate(blocks):
        if block[0] in axes:
            before, after = math.prod(sizes[:b]), math.prod(sizes[b + 1 :])
            buffer, sizes[b] = _reduce_block(w, name, buffer, before, sizes[b], after), 1
    repeats = x.extent([axis for axis in axes if not x.strides[axis]])
    if repeats > 1 and node.op is structure.SUM:
        shape = next(iter(buffer.names), (math.prod(sizes),))
        args = [w.name(buffer, shape), w.filled((), repeats, node.dtype)]
        buffer = w.call(w.primitive("Mul"), args, shape, node.dtype)
    return dense(buffer, node.shape, [axis for axis in x.order if axis not in axes])


@kernel(reduction.ARGMAX, reduction.CUMSUM)
def _along_axis(w: Writer, node: Node, x: View) -> View:
    axis = node.params[0]
    order = _shared_order([x], [axis])
    groups = _around(x, order, axis)
    at, source = groups.index([axis]), w.grouped(x, *groups)
    shape = tuple(x.extent(group) for group in groups)
    if node.op is reduction.ARGMAX:
        buffer = w.call(
            w.primitive("Argmax", at), [source], shape[:at] + shape[at + 1 :], node.dtype
        )
    else:
        buffer = w.call(
            w.primitive("CumSum", False, node.params[1]), [source, at], shape, node.dtype
        )
    return dense(buffer, node.shape, order)


@kernel(contraction.CONTRACT)
def _contract(w: Writer, node: Node, a: View, b: View) -> View:
    left, right, out = node.params
    # The operand that owns the first free axis goes first, so the result needs no transpose.
    if next((k for k in out if (k in left) != (k in right)), None) in right:
        a, b, left, right = b, a, right, left

    def in_memory(view: View, labels: Sequence[int]) -> list[int]:
        return [labels[axis] for axis in _shared_order([view], range(len(labels)))]

    in_a, in_b = in_memory(a, left), in_memory(b, right)
    larger = in_a if a.stored >= b.stored else in_b
    batch = [k for k in larger if k in left and k in right and k in out]
    summed = [k for k in larger if k not in out]
    rows, columns = [k for k in in_a if k not in right], [k for k in in_b if k not in left]

    def operand(view: View, labels: Sequence[int], *pair: list[int]) -> tuple[str, bool]:
        flipped = bool(all(pair) and in_memory(view, labels) == [*batch, *pair[1], *pair[0]])
        groups = [*[batch] * bool(batch), *(pair[::-1] if flipped else pair)]
        return w.grouped(view, *([labels.index(k) for k in group] for group in groups)), flipped

    (first, flip_a), (second, flip_b) = (
        operand(a, left, rows, summed),
        operand(b, right, summed, columns),
    )
    groups = [[out.index(k) for k in group] for group in [*[batch] * bool(batch), rows, columns]]
    shape = tuple(math.prod(node.shape[axis] for axis in group) for group in groups)
    product = w.primitive("BatchMatMul" if batch else "MatMul", flip_a, flip_b)
    result = w.call(product, [first, second], shape, node.dtype)
    return dense(result, node.shape, [axis for group in groups for axis in group])


def _index(w: Writer, index: View) -> tuple[str, Shape]:
    """The indices in row-major order, in whatever shape they already have."""
    buffer = w.solid(index).buffer
    shape = next((s for s in buffer.names if 0 < len(s) < 4), (math.prod(index.shape),))
    return w.name(buffer, shape), shape


@kernel(indexing.TAKE)
def _take(w: Writer, node: Node, x: View, index: View) -> View:
    (axis,) = node.params
    groups = _around(x, [a for a, n in enumerate(x.shape) if n > 1 or a == axis], axis)
    at, sizes = groups.index([axis]), tuple(x.extent(group) for group in groups)
    indices, count = _index(w, index)
    shape = (*sizes[:at], *count, *sizes[at + 1 :])
    args = [w.grouped(x, *groups), indices, at]
    return dense(w.call(w.primitive("Gather"), args, shape, node.dtype), node.shape)


@kernel(CALL)
def _call(w: Writer, node: Node, *views: View) -> View:
    name, attributes, template, pick = node.params
    attributes = (dtypes.to_mindspore(x) if isinstance(x, np.dtype) else x for x in attributes)
    operands = map(w.plain, views)
    args = [next(operands) if x is ... else x for x in template]
    result = w.call(w.primitive(name, *attributes), args, node.shape, node.dtype, pick)
    return dense(result, node.shape)


@kernel(foreign.FOREIGN)
def _foreign(w: Writer, node: Node, *args: View) -> View:
    function = w.refer(node.params[0], lambda: node.params[0].runnable)
    return dense(w.call(function, [w.plain(a) for a in args], node.shape, node.dtype), node.shape)


def _copied(w: Writer, buffer: Buffer, shape: Shape) -> Buffer:
    """The graph compiler would drop an Identity."""

    def cast(buffer: Buffer, dtype: np.dtype) -> Buffer:
        args = [w.name(buffer, shape), w.refer(dtype, lambda: dtypes.to_mindspore(dtype))]
        return w.call(w.primitive("Cast"), args, shape, dtype)

    if buffer.dtype == BFLOAT:
        return cast(_copied(w, cast(buffer, FLOAT), shape), BFLOAT)
    copy = w.primitive("LogicalOr" if buffer.dtype == BOOL else "Maximum")
    return w.call(copy, [w.name(buffer, shape)] * 2, shape, buffer.dtype)


def result(w: Writer, view: View) -> str:
    """A variable that holds the value in memory of its own, fit to hand to the caller."""
    buffer = w.solid(view).buffer
    # Equal calls are merged, so a value that is returned many times is a chain of copies.
    while buffer.borrowed or buffer.value is not None:
        buffer = _copied(w, buffer, view.shape)
    buffer.borrowed = True
    return w.name(buffer, view.shape)
