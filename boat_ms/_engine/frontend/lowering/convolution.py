"""Convolutions, their transposes, and unfolding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node

Sizes = Sequence[int]


def per_axis(option: Any, rank: int) -> tuple[int, ...]:
    """An option that is one number or ends with the spatial axes, as a number for each."""
    values = (option,) if isinstance(option, int) else tuple(option)
    return values * rank if len(values) == 1 else values[-rank:]


def leading_padding(size: Sizes, out: Sizes, kernel: Sizes, stride: Sizes, dilation: Sizes) -> Any:
    """The padding before each axis in the modes "same" and "valid"."""
    sizes = zip(size, out, kernel, stride, dilation, strict=True)
    return [max((o - 1) * s + (k - 1) * d + 1 - n, 0) // 2 for n, o, k, s, d in sizes]


def _window(op: Any, size: Sizes, out: Sizes, kernel: Sizes) -> p.Window:
    if op.format not in ("NCHW", "NCDHW"):
        raise NotImplementedError
    rank = len(size)
    stride, dilation = (per_axis(op.attrs[name], rank) for name in ("stride", "dilation"))
    before = leading_padding(size, out, kernel, stride, dilation)
    if str(op.attrs["pad_mode"]).lower() in ("pad", "0"):
        before = per_axis(op.attrs["pad"], 2 * rank)[::2]
    return p.Window.of(size, out, kernel, stride, dilation, before)


@lowers("Conv2D", "Conv3D")
def _convolve(call: Call, x: Node, weight: Node) -> Node:
    window = _window(call.op, x.shape[2:], call.shape[2:], weight.shape[2:])
    return p.convolve(x, weight, window, x.shape[1] // weight.shape[1])


@lowers("Conv2DTranspose", "Conv2DBackpropInput", "Conv3DTranspose")
def _convolve_transposed(call: Call, x: Node, weight: Node, *_: Any) -> Node:
    window = _window(call.op, call.shape[2:], x.shape[2:], weight.shape[2:])
    return p.convolve_transposed(x, weight, window, call.shape[1] // weight.shape[1])


@lowers("Im2Col")
def _unfold(call: Call, x: Node) -> Node:
    names = ("ksizes", "strides", "dilations")
    kernel, stride, dilation = (per_axis(call.op.attrs[name], 2) for name in names)
    before = per_axis(call.op.attrs["pads"], 2)
    if len(call.op.attrs["pads"]) > 2:
        raise NotImplementedError
    sizes = zip(x.shape[2:], kernel, stride, dilation, before, strict=True)
    out = [(n + 2 * b - d * (k - 1) - 1) // s + 1 for n, k, s, d, b in sizes]
    table = p.Window.of(x.shape[2:], out, kernel, stride, dilation, before).table()
    return p.reshape(p.take_padded(p.reshape(x, (*x.shape[:2], -1)), table.T, 2), call.shape)
