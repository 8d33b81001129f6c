"""Pooling. The first of a window's equal maxima takes the derivative, as in MindSpore."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.convolution import leading_padding, per_axis
from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node


@lowers("MaxPool", "MaxPool3D", "MaxPoolWithArgmax")
def _max_pool(call: Call, x: Node) -> Node:
    op, size, out = call.op, x.shape[2:], call.shape[2:]
    if op.format not in ("NCHW", "NCDHW"):
        raise NotImplementedError
    spatial = slice(1, 3) if call.name == "MaxPoolWithArgmax" else slice(2, None)
    kernel, stride = op.attrs["kernel_size"][spatial], op.attrs["strides"][spatial]
    dilation = (1,) * len(size)
    before = leading_padding(size, out, kernel, stride, dilation)
    if str(op.attrs["pad_mode"]).upper() in ("PAD", "CALCULATED", "0"):
        before = op.attrs["pad_list"][::2]
    return p.max_pool(x, p.Window.of(size, out, kernel, stride, dilation, before))[0]


@lowers("MaxPoolWithArgmaxV2", "MaxPool3DWithArgmax")
def _max_pool_with_positions(call: Call, x: Node) -> tuple[Node, Node]:
    size, out = x.shape[2:], call.shape[2:]
    names = ("kernel_size" if len(size) == 2 else "ksize", "strides", "dilation", "pads")
    options = (per_axis(call.op.attrs[name], len(size)) for name in names)
    return p.max_pool(x, p.Window.of(size, out, *options))


@lowers("AvgPool", "AvgPool3D")
def _average_pool(call: Call, x: Node, *options: Any) -> Node:
    size, out, rank = x.shape[2:], call.shape[2:], x.ndim - 2
    if options and options[3] in (1, "NHWC"):
        raise NotImplementedError
    given = options[:2] or (call.op.kernel_size, call.op.strides)
    kernel, stride, dilation = (per_axis(option, rank) for option in (*given, 1))
    before = leading_padding(size, out, kernel, stride, dilation)
    if not options and call.op.pad_mode == "PAD":
        before = call.op.pad_list[::2]
    window = p.Window.of(size, out, kernel, stride, dilation, before)
    # What a window at the border is divided by differs among options and devices, so ask.
    entries = (window.table() >= 0).sum(1).reshape(out)
    scale = call.rerun(np.ones((1, 1, *size), np.float32))[0, 0] / np.maximum(entries, 1)
    return p.sum_pool(x, window) * p.constant(scale, x.dtype)


@lowers("AdaptiveMaxPool2D", "AdaptiveMaxPool3D")
def _adaptive_max_pool(call: Call, x: Node, *_: Any) -> tuple[Node, Node]:
    rank = 2 if call.name.endswith("2D") else 3
    size, out = x.shape[-rank:], call.shape[-rank:]
    windows = [
        np.arange(math.prod(size)).reshape(size)[_window(at, size, out)].ravel()
        for at in np.ndindex(*out)
    ]
    table = np.full((len(windows), max(map(len, windows))), -1)
    for row, window in zip(table, windows, strict=True):
        row[: len(window)] = window
    return p.max_over(x, table, rank, out)


def _window(at: Any, size: Any, out: Any) -> tuple[slice, ...]:
    axes = zip(at, size, out, strict=True)
    return tuple(slice(i * n // m, -(-(i + 1) * n // m)) for i, n, m in axes)
