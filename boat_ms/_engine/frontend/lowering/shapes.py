"""Operations that reshape, join, split or convert."""

from __future__ import annotations

from typing import Any

from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node


def per_channel(values: Node, like: Node) -> Node:
    """One value for each channel, shaped to broadcast against ``like[N, C, ...]``."""
    return p.reshape(values, (-1, *[1] * (like.ndim - 2)))


@lowers("Reshape", "View", "ExpandDims", "ExpandDimsView", "Squeeze", "Flatten", "FlattenExt")
@lowers("Cast", "ToDtype", "ToDevice", "Contiguous", "Identity", "Clone", "TensorMove")
def _same_entries(call: Call, x: Any, *_: Any) -> Node:
    if not isinstance(x, Node):
        raise NotImplementedError
    return p.reshape(x, call.shape)


@lowers("Depend", "TypeAs", "ToOther", "ViewAs")
def _same_entries_like(call: Call, x: Any, other: Any, *_: Any) -> Node:
    call.ignore(other)
    return _same_entries(call, x)


@lowers("BroadcastTo", "BroadcastToView")
def _broadcast(call: Call, x: Node, *_: Any) -> Node:
    return p.broadcast(x, call.shape)


@lowers("ZerosLike", "ZerosLikeExt", "OnesLike", "OnesLikeExt", "NewZeros", "NewOnes")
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


@lowers("Stack", "StackExt")
def _stack(call: Call, parts: Any, axis: int | None = None) -> Node:
    return p.stack([p.cast(x, call.dtype) for x in parts], call.op.axis if axis is None else axis)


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
