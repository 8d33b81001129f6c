"""Padding, repeating, reversing, and the parts of a matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.indexing import in_range
from boat_ms._engine.frontend.lowering.registry import Call, directly, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node


def _padded(x: Node, widths: Sequence[Sequence[int]], mode: Any, value: Any = None) -> Node:
    """Pad the last axes by NumPy's ``mode``. A negative width crops."""
    for axis, (before, after) in enumerate(widths, x.ndim - len(widths)):
        low, high = max(before, 0), max(after, 0)
        if mode == "constant":
            fill = value if isinstance(value, Node) else p.full((), value or 0, x.dtype)
            sides = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (low, high)]
            first, last = (p.broadcast(p.cast(fill, x.dtype), side) for side in sides)
            x = p.concat([first, x, last], axis)
        else:
            index = np.pad(np.arange(x.shape[axis]), (low, high), mode)
            x = p.take(x, p.constant(index, INDEX), axis)
        x = p.narrow(x, axis, low - before, x.shape[axis] - (high - after))
    return x


@lowers("Pad")
def _pad(call: Call, x: Node) -> Node:
    return _padded(x, call.op.paddings, "constant")


@lowers("MirrorPad")
def _mirror_pad(call: Call, x: Node, widths: Any) -> Node:
    return _padded(x, call.static(widths), call.op.mode.lower())


@lowers("PadV3")
def _pad_from_last_axis(call: Call, x: Node, widths: Any, value: Any = None) -> Node:
    flat = np.array(call.static(widths))
    pairs = flat.reshape(-1, 2) if call.op.paddings_contiguous else flat.reshape(2, -1).T
    mode = {"circular": "wrap"}.get(call.op.mode, call.op.mode)
    return _padded(x, pairs[::-1].tolist(), mode, value)


@lowers("ConstantPadND", "ReflectionPad1D", "ReflectionPad2D", "ReflectionPad3D", kernel=False)
@lowers("ReplicationPad1D", "ReplicationPad2D", "ReplicationPad3D", kernel=False)
def _pad_by_name(call: Call, x: Node, widths: tuple[int, ...], value: Any = None) -> Node:
    mode = {"Con": "constant", "Ref": "reflect", "Rep": "edge"}[call.name[:3]]
    return _padded(x, np.reshape(widths, (-1, 2))[::-1].tolist(), mode, value)


@lowers("Tile")
@lowers("Repeat", kernel=False)
def _tile(x: Node, counts: tuple[int, ...]) -> Node:
    rank = max(x.ndim, len(counts))
    sizes, counts = ((1,) * (rank - len(given)) + given for given in (x.shape, counts))
    pairs = list(zip(counts, sizes, strict=True))
    single = p.reshape(x, [k for n in sizes for k in (1, n)])
    repeated = p.broadcast(single, [k for pair in pairs for k in pair])
    return p.reshape(repeated, [count * n for count, n in pairs])


@lowers("RepeatInterleaveInt", "RepeatInterleaveTensor", kernel=False)
def _repeat_each(x: Node, counts: int | tuple[int, ...], axis: int | None, *_: Any) -> Node:
    x, axis = (p.reshape(x, (-1,)), 0) if axis is None else (x, axis % x.ndim)
    if not isinstance(counts, int):
        return p.take(x, p.constant(np.repeat(np.arange(x.shape[axis]), counts), INDEX), axis)
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    repeated = p.broadcast(p.reshape(x, (*before, n, 1, *after)), (*before, n, counts, *after))
    return p.reshape(repeated, (*before, n * counts, *after))


@lowers("Roll", kernel=False)
def _roll(x: Node, shifts: int | tuple[int, ...], axes: int | tuple[int, ...] | None) -> Node:
    if axes is None or axes == ():
        return p.reshape(_roll(p.reshape(x, (-1,)), shifts, 0), x.shape)
    if np.size(shifts) != np.size(axes):
        raise ValueError(f"it needs one shift for each axis, not {shifts} for {axes}")
    for shift, axis in zip(np.ravel(shifts).tolist(), np.ravel(axes).tolist(), strict=True):
        n = x.shape[axis]
        x = p.concat(p.split(x, [n - shift % n, shift % n], axis)[::-1], axis) if n else x
    return x


@lowers("ReverseV2")
def _flip(call: Call, x: Node, axes: Any) -> Node:
    for axis in call.static(axes):
        x = p.take(x, p.constant(np.arange(x.shape[axis])[::-1], INDEX), axis)
    return x


@lowers("ReverseSequence")
def _reverse_sequences(call: Call, x: Node, lengths: Node) -> Node:
    time, batch = (call.op.attrs[name] % x.ndim for name in ("seq_dim", "batch_dim"))
    steps = p.arange(x.shape[time], time, x.ndim)
    lengths = in_range(lengths, x.shape[time] + 1)
    lengths = p.reshape(lengths, [-1 if axis == batch else 1 for axis in range(x.ndim)])
    source = p.where(steps < lengths, lengths - 1 - steps, steps)
    return p.take_along(x, p.broadcast(source, x.shape), time)


@lowers("Tril", "Triu")
@lowers("TrilExt", kernel=False)
def _triangle(call: Call, x: Node, diagonal: int | None = None) -> Node:
    diagonal = call.op.diagonal if diagonal is None else diagonal
    part = np.tril if call.name.startswith("Tril") else np.triu
    return p.where(p.constant(part(np.ones(x.shape[-2:], bool), diagonal)), x, False)


def _diagonal(x: Node, offset: int = 0, first: int = 0, second: int = 1) -> Node:
    positions = np.arange(x.size).reshape(x.shape).diagonal(offset, first, second)
    return p.take(p.reshape(x, (-1,)), p.constant(positions, INDEX), 0)


@lowers("Diagonal", "Trace", "TraceV2")
def _trace(call: Call, x: Node, *options: Any) -> Node:
    entries = _diagonal(x, *options[:3])
    return entries if call.name == "Diagonal" else p.total(entries, -1, keep=False)


@lowers("DiagExt", kernel=False)
def _diagonal_or_matrix(x: Node, offset: int) -> Node:
    if x.ndim == 2:
        return _diagonal(x, offset)
    return p.take_padded(x, np.diag(np.arange(1, x.size + 1), offset) - 1, 0)


directly({"TraceExt": lambda x: p.total(_diagonal(x), keep=False)}, kernel=False)
directly({"DiagonalView": _diagonal})


@lowers("Diag")
def _diag(call: Call, x: Node) -> Node:
    index = np.where(np.eye(x.size, dtype=bool), np.arange(x.size), -1)
    return p.reshape(p.take_padded(p.reshape(x, (-1,)), index, 0), call.shape)


@lowers("MatrixSetDiagV3")
def _set_diagonal(call: Call, x: Node, entries: Node, offset: Any) -> Node:
    offsets = set(np.ravel(call.static(offset)))
    if len(offsets) > 1:
        raise NotImplementedError
    chosen = np.eye(x.shape[-2], x.shape[-1], offsets.pop(), dtype=bool)
    index = np.where(chosen, np.cumsum(chosen).reshape(chosen.shape) - 1, -1)
    rows = p.reshape(entries, (math.prod(x.shape[:-2]), -1))
    return p.where(p.constant(chosen), p.reshape(p.take_padded(rows, index, 1), x.shape), x)
