"""Convolution, pooling, folding and interpolation as ``mint`` has them, with PyTorch's options."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.convolution import per_axis
from boat_ms._engine.frontend.lowering.indexing import in_range
from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.frontend.lowering.resampling import applied
from boat_ms._engine.frontend.lowering.scatters import written
from boat_ms._engine.frontend.lowering.shapes import per_channel
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import INDEX, Node

Sizes = int | Sequence[int]
_SAME = 1  # among the named paddings


def _rank(call: Call) -> int:
    return int(next(letter for letter in call.name if letter.isdigit()))


def _window(size: Sequence[int], *options: Sizes, ceil: bool = False) -> p.Window:
    kernel, stride, padding, dilation = (np.array(per_axis(o, len(size))) for o in options)
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    out = (room + (stride - 1) * ceil) // stride + 1
    if ceil:  # no window starts in the padding at the end
        out -= (out - 1) * stride >= size + padding
    if (out < 1).any():
        raise ValueError(f"a window of {kernel.tolist()} does not fit in {list(size)}")
    return p.Window.of(size, out, kernel, stride, dilation, padding)


def _batched(function: Callable[[Node], Any], x: Node, rank: int) -> Any:
    """Apply it to ``x[N, C, *size]``, where ``N`` may be absent."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"the input needs {rank + 1} or {rank + 2} axes")
    results = function(p.reshape(x, (1,) * (rank + 2 - x.ndim) + x.shape))
    drop = functools.partial(p.drop_axes, axes=range(rank + 2 - x.ndim))
    return drop(results) if isinstance(results, Node) else [drop(y) for y in results]


def _biased(y: Node, bias: Node | None) -> Node:
    return y if bias is None else y + per_channel(bias, y)


def _check_channels(x: Node, rank: int, expected: int) -> None:
    if x.shape[-rank - 1] != expected:
        raise ValueError(f"the weight takes {expected} channels, not {x.shape[-rank - 1]}")


@lowers("Conv1DExt", "Conv2DExt", "Conv3DExt", kernel=False)
@lowers("Conv1DPadding", "Conv2DPadding", "Conv3DPadding", kernel=False)
def _convolve(call: Call, x: Node, w: Node, bias: Node | None, *options: Any) -> Node:
    stride, padding, dilation, groups = call.static(options)
    rank, named = w.ndim - 2, call.name.endswith(("Padding", "Str"))
    size, kernel = x.shape[-rank:], w.shape[2:]
    _check_channels(x, rank, w.shape[1] * groups)
    if named and padding == _SAME:
        dilation = per_axis(dilation, rank)
        before = [d * (k - 1) // 2 for k, d in zip(kernel, dilation, strict=True)]
        window = p.Window.of(size, size, kernel, (1,) * rank, dilation, before)
    else:
        window = _window(size, kernel, stride, 0 if named else padding, dilation)
    return _batched(lambda x: _biased(p.convolve(x, w, window, groups), bias), x, rank)


@lowers("ConvTranspose2D", kernel=False)
def _convolve_transposed(call: Call, y: Node, w: Node, bias: Node | None, *options: Any) -> Node:
    stride, padding, extra, groups, dilation = call.static(options)
    rank = w.ndim - 2
    _check_channels(y, rank, w.shape[0])
    s, b, e, d = (np.array(per_axis(o, rank)) for o in (stride, padding, extra, dilation))
    out, kernel = np.array(y.shape[-rank:]), np.array(w.shape[2:])
    window = p.Window.of((out - 1) * s - 2 * b + d * (kernel - 1) + e + 1, out, kernel, s, d, b)
    return _batched(lambda y: _biased(p.convolve_transposed(y, w, window, groups), bias), y, rank)


@lowers("Convolution", "ConvolutionStr", kernel=False)
def _convolve_either_way(call: Call, x: Node, w: Node, bias: Node | None, *options: Any) -> Node:
    stride, padding, dilation, transposed, extra, groups = options
    if transposed:
        return _convolve_transposed(call, x, w, bias, stride, padding, extra, groups, dilation)
    return _convolve(call, x, w, bias, stride, padding, dilation, groups)


@lowers("FuncMaxPool2D", "MaxPoolWithIndices", "MaxPoolWithMask", kernel=False)
def _max_pool(call: Call, x: Node, *options: Any) -> list[Node]:
    """Ascend's mask has a layout of its own, but only its gradient kernel reads that."""
    kernel, stride, padding, dilation, ceil = call.static(options[:5])
    window = _window(x.shape[-2:], kernel, stride or kernel, padding, dilation, ceil=ceil)
    values, positions = _batched(lambda x: p.max_pool(x, window), x, 2)
    return [values, p.cast(positions, np.int64)]


@lowers("MaxUnpool2DExt", kernel=False)
def _max_unpool(call: Call, x: Node, positions: Node, *options: Any) -> Node:
    kernel, stride, padding, size = call.static(options)
    k, s, b = (np.array(per_axis(option, 2)) for option in (kernel, stride or kernel, padding))
    size = size[-2:] if size else ((np.array(x.shape[-2:]) - 1) * s - 2 * b + k).tolist()
    out = p.full((*x.shape[:-2], *size), 0, x.dtype)
    planes, area = math.prod(x.shape[:-2]), math.prod(size)
    rows = in_range(p.reshape(positions, (planes, -1)), area) + p.arange(planes, 0, 2, area)
    return written(out, rows, x, out.size)


@lowers("AvgPool1D", "AvgPool2D", "AvgPool3DExt", kernel=False)
def _average_pool(call: Call, x: Node, *options: Any) -> Node:
    kernel, stride, padding, ceil, count_padding, *rest = call.static(options)
    divisor = rest[0] if rest else None
    rank = _rank(call)
    window = _window(x.shape[-rank:], kernel, stride or kernel, padding, 1, ceil=ceil)
    padded = [n + 2 * b for n, b in zip(window.size, window.before, strict=True)]
    counted = p.Window.of(padded, *window[1:5], (0,) * rank) if count_padding else window
    counts = divisor or (counted.table() >= 0).sum(1).reshape(window.out)
    return _batched(lambda x: p.sum_pool(x, window) * p.constant(1 / counts, x.dtype), x, rank)


def _bins(n: int, m: int) -> np.ndarray:
    """``inside[i, o]``: whether adaptive pooling's output ``o`` of ``m`` covers input ``i``."""
    i, o = np.ogrid[:n, :m]
    return np.asarray((i >= o * n // m) & (i < -(-(o + 1) * n // m)))


@lowers("AdaptiveAvgPool1D", "AdaptiveAvgPool2DExt", "AdaptiveAvgPool3DExt", kernel=False)
def _adaptive_average_pool(call: Call, x: Node, size: Sizes) -> Node:
    for axis, m in enumerate(per_axis(size, _rank(call)), x.ndim - _rank(call)):
        if m not in (None, -1):
            inside = _bins(x.shape[axis], m)
            x = applied(x, inside / inside.sum(0), axis)
    return x


@lowers("AdaptiveMaxPool1D", kernel=False)
def _adaptive_max_pool(x: Node, size: Sizes) -> list[Node]:
    out = per_axis(size, 1)
    inside = _bins(x.shape[-1], *out)
    taps = np.arange(inside.sum(0).max())
    table = np.where(taps < inside.sum(0)[:, None], inside.argmax(0)[:, None] + taps, -1)
    values, positions = p.max_over(x, table, 1, out)
    return [values, p.cast(positions, np.int64)]


@lowers("Im2ColExt", kernel=False)
def _unfold(x: Node, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Node:
    table = _window(x.shape[-2:], kernel, stride, padding, dilation).table()
    columns = p.take_padded(p.reshape(x, (*x.shape[:-2], -1)), table.T, x.ndim - 2)
    return p.reshape(columns, (*x.shape[:-3], -1, len(table)))


@lowers("Col2ImExt", kernel=False)
def _fold(call: Call, x: Node, *options: Any) -> Node:
    size, kernel, dilation, padding, stride = call.static(options)
    table, area = _window(size, kernel, stride, padding, dilation).table().T, math.prod(size)
    columns = p.reshape(x, (*x.shape[:-2], -1, *table.shape))
    summed = p.scatter(columns, p.constant(table + 1, INDEX), x.ndim - 1, area + 1)
    return p.reshape(p.narrow(summed, -1, 1, area + 1), (*summed.shape[:-1], *size))


def _cubic(distance: np.ndarray, a: float = -0.75) -> np.ndarray:
    """Keys' convolution kernel."""
    d = np.abs(distance)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


def _interpolation(n: int, m: int, scale: float | None, corners: bool, cubic: bool) -> np.ndarray:
    """``matrix[i, o]``: the weight of input ``i`` in output ``o``."""
    if corners:
        at = np.arange(m) * (n - 1) / max(m - 1, 1)
    else:
        at = (np.arange(m) + 0.5) / (scale or m / n) - 0.5
    matrix = np.zeros((n, m))
    for offset in (-1, 0, 1, 2) if cubic else (0, 1):
        tap = np.floor(at).astype(int) + offset
        weight = _cubic(at - tap) if cubic else 1 - np.abs(at - tap)
        matrix[tap.clip(0, n - 1), np.arange(m)] += weight
    return matrix


@lowers("UpsampleLinear1D", "UpsampleBilinear2D", "UpsampleBicubic2D", kernel=False)
def _interpolate(call: Call, x: Node, *options: Any) -> Node:
    size, scales, corners = call.static(options)
    for k, n in enumerate(x.shape[2:]):
        m, scale = (size[k], None) if size else (math.floor(n * scales[k]), scales[k])
        x = applied(x, _interpolation(n, m, scale, corners, "cubic" in call.name), k + 2)
    return x


@lowers("PixelShuffle", kernel=False)
def _pixel_shuffle(x: Node, factor: int) -> Node:
    *lead, channels, height, width = x.shape
    blocks = p.reshape(x, (-1, channels // factor**2, factor, factor, height, width))
    blocks = p.transpose(blocks, (0, 1, 4, 2, 5, 3))
    return p.reshape(blocks, (*lead, channels // factor**2, height * factor, width * factor))
