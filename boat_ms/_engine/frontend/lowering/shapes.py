"""Operations that reshape, join, split or convert."""

from __future__ import annotations

from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.registry import Call, directly, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node
from boat_ms._mindspore import dtypes


def per_channel(values: Node, like: Node) -> Node:
    """One value for each channel, shaped to broadcast against ``like[N, C, ...]``."""
    return p.reshape(values, (-1, *[1] * (like.ndim - 2)))


def typed(x: Node, dtype: int | None) -> Node:
    """``x`` in the type that a kernel's ``dtype`` argument names, if it names one."""
    return x if dtype is None else p.cast(x, dtypes.from_number(dtype))


@lowers("Reshape", "View", "ExpandDims", "ExpandDimsView", "Squeeze", "Flatten", "FlattenExt")
@lowers("Cast", "ToDtype", "ToDevice", "Contiguous", "Identity", "TensorMove")
def _same_entries(call: Call, x: Any, *_: Any) -> Node:
    if not isinstance(x, Node):
        raise NotImplementedError
    return p.reshape(x, call.shape)


@lowers("ToOther", "ViewAs")
def _same_entries_like(call: Call, x: Any, other: Any, *_: Any) -> Node:
    call.ignore(other)
    return _same_entries(call, x)


@lowers("TypeAs", kernel=False)
def _type_as(call: Call, x: Node, other: Node) -> Node:
    call.ignore(other)
    return p.cast(x, other.dtype)


@lowers("BroadcastTo", "BroadcastToView")
def _broadcast(call: Call, x: Node, *_: Any) -> Node:
    return p.broadcast(x, call.shape)


@lowers("ZerosLike", "OnesLike", "NewZeros", "NewOnes")
@lowers("Empty", "EmptyLike", "NewEmpty")
def _filled_like(call: Call, like: Any, *_: Any) -> Node:
    if call.name != "Empty":
        call.ignore(like)
    return p.full(call.shape, "Ones" in call.name, call.dtype)


@lowers("Transpose", "TransposeView")
def _transpose(call: Call, x: Node, order: Any) -> Node:
    return p.transpose(x, call.static(order))


@lowers("TransposeExtView")
def _swap(call: Call, x: Node, first: int, second: int) -> Node:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return p.transpose(x, order)


@lowers("Concat")
def _concat(call: Call, parts: Any, axis: int) -> Node:
    return p.concat([p.cast(part, call.dtype) for part in parts], axis)


@lowers("Stack")
@lowers("StackExt", kernel=False)
def _stack(call: Call, parts: Any, axis: int | None = None) -> Node:
    if len({x.shape for x in parts}) > 1:
        raise ValueError("the Tensors must have one shape")
    return p.stack(p.align(*parts), call.op.axis if axis is None else axis)


@lowers("Split")
def _split(call: Call, x: Node, axis: int, *_: Any) -> list[Node]:
    return p.split(x, [shape[axis] for shape, _ in call.results], axis)


@lowers("SplitTensor", "SplitTensorView", "SplitWithSize", "SplitWithSizeView")
@lowers("Chunk", "ChunkView")
def _chunk(call: Call, x: Node, sizes: Any, axis: int) -> list[Node]:
    return _split(call, x, axis)


@lowers("Unstack", "UnstackExtView")
def _unstack(call: Call, x: Node, axis: int | None = None) -> list[Node]:
    axis = call.op.axis if axis is None else axis
    return [p.reshape(part, call.shape) for part in p.split(x, [1] * x.shape[axis], axis)]


@lowers("Narrow", "NarrowView", "SelectExtView")
def _narrow(call: Call, x: Node, axis: int, start: Any, length: Any = 1) -> Node:
    start, length = call.static((start, length))
    start += x.shape[axis] * (start < 0)
    return p.reshape(p.narrow(x, axis, start, start + length), call.shape)


@lowers("Slice")
def _slice(call: Call, x: Node, starts: Any, sizes: Any) -> Node:
    for axis, start in enumerate(call.static(starts)):
        start += x.shape[axis] * (start < 0)
        x = p.narrow(x, axis, start, start + call.shape[axis])
    return x


@lowers("TExt")
def _reverse_axes(call: Call, x: Node) -> Node:
    return p.transpose(x, range(x.ndim)[::-1])


@lowers("Meshgrid")
def _meshgrid(call: Call, vectors: Any, indexing: int) -> list[Node]:
    axes = list(range(len(vectors)))
    if indexing == 1:  # "xy"
        axes[:2] = axes[:2][::-1]
    shapes = [[-1 if a == axis else 1 for a in range(len(axes))] for axis in axes]
    return [p.broadcast(p.reshape(v, s), call.shape) for v, s in zip(vectors, shapes, strict=True)]


@lowers("FillV2")
def _fill(call: Call, shape: Any, value: Node) -> Node:
    return p.broadcast(p.reshape(value, ()), call.shape)


@lowers("TensorShape")
def _shape(call: Call, x: Node) -> Node:
    call.ignore(x)
    return p.constant(x.shape, call.dtype)


@lowers("InplaceCopy")
def _copy(call: Call, x: Node, source: Node, *_: Any) -> Node:
    call.ignore(x)
    return p.broadcast(source, x.shape)


@lowers("ExpandAs", kernel=False)
def _expand_as(call: Call, x: Node, other: Node) -> Node:
    call.ignore(other)
    return p.broadcast(x, other.shape)


def _filled(shape: int | tuple[int, ...], value: Any, dtype: Any) -> Node:
    shape = (shape,) if isinstance(shape, int) else shape
    if isinstance(value, Node):
        return p.broadcast(p.cast(p.reshape(value, ()), dtype), shape)
    return p.full(shape, value, dtype)


def _type_of(*numbers: Any) -> np.dtype:
    """The type that ``mint`` gives an array of these Python numbers."""
    dtype = np.result_type(*(x.dtype if isinstance(x, Node) else type(x) for x in numbers))
    return FLOAT if dtype.kind == "f" and not isinstance(numbers[0], Node) else dtype


@lowers("FillScalar", "FillTensor", kernel=False)
def _full(shape: tuple[int, ...], value: Any, dtype: int | None) -> Node:
    return _filled(shape, value, dtypes.from_number(dtype) if dtype else _type_of(value))


@lowers("NewFull", kernel=False)
def _new_full(
    call: Call, like: Node, shape: tuple[int, ...], value: Any, dtype: int | None
) -> Node:
    call.ignore(like)
    return _filled(shape, value, typed(like, dtype).dtype)


@lowers("FullLike", kernel=False)
def _full_like(call: Call, like: Node, value: Any, dtype: int | None) -> Node:
    return _new_full(call, like, like.shape, value, dtype)


@lowers("ZerosLikeExt", "OnesLikeExt", kernel=False)
def _zeros_or_ones_like(call: Call, like: Node, dtype: int | None) -> Node:
    return _full_like(call, like, call.name.startswith("Ones"), dtype)


directly({"Clone Copy": lambda x: x}, kernel=False)


@lowers("Arange", kernel=False)
def _arange(start: float, stop: float, step: float, dtype: int | None) -> Node:
    kind = dtypes.from_number(dtype) if dtype else _type_of(start, stop, step)
    return p.constant(np.arange(start, stop, step), kind)


@lowers("LinSpaceExt", kernel=False)
def _linspace(start: float, stop: float, count: int, dtype: int | None) -> Node:
    return p.constant(
        np.linspace(start, stop, count), dtypes.from_number(dtype) if dtype else FLOAT
    )
