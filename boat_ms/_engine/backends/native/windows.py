"""Convolution and pooling in one or two dimensions, by the device's own kernels."""

from __future__ import annotations

import math
from collections.abc import Callable

from boat_ms._engine.backends.native.calls import call
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, HALVES, INDEX, Node, Op, Shape
from boat_ms._engine.ir.primitives import pooling
from boat_ms._engine.ir.primitives.convolution import CONV, CONV_INPUT, CONVOLUTIONS, triple
from boat_ms._engine.ir.primitives.windows import Window

#: Ascend's Conv2D takes one group, or one for each channel. Up to this many get a call each.
_MOST_GROUPS = 32


def supports(node: Node, device: str) -> bool:
    if node.op not in RULES or node.args[0].dtype not in (FLOAT, *HALVES):
        return False
    if node.op in (pooling.POOL_TAKE, pooling.UNPOOL):
        return True
    window: Window = node.params[0]
    if len(window.size) > 2 or max(window.stride) > 63 or max(*window.kernel, *window.before) > 255:
        return False
    if node.op in CONVOLUTIONS:
        return not _one_by_one(node, device) or node.shape[0] <= _MOST_GROUPS
    return max(window.dilation) == 1 and math.prod(window.kernel) <= 255


def _one_by_one(node: Node, device: str) -> bool:
    return device == "Ascend" and node.shape[0] > 1 and triple(node)[1].shape[1:3] != (1, 1)


def _planar(window: Window) -> Window:
    """A window along a line as one over an image of one row."""
    if len(window.size) == 2:
        return window
    return Window.of(
        *((first, *rest) for first, rest in zip((1, 1, 1, 1, 1, 0), window, strict=True))
    )


def _pads_itself(window: Window) -> bool:
    """Whether padding both ends alike, which is all that every kernel can do, gives this window."""
    axes = zip(window.before, window.after, window.stride, window.kernel, strict=True)
    return all(0 <= b - a < s and 0 <= b <= k // 2 for b, a, s, k in axes)


def _unpadded(window: Window) -> Window:
    """The same windows over what `_padded` gives."""
    size = map(sum, zip(window.size, window.before, window.after, strict=True))
    return window._replace(size=tuple(size), before=(0, 0))


def _padded(x: Node, before: Shape, after: Shape, fill: float = 0) -> Node:
    """A negative amount crops."""
    for axis, low, high in zip((2, 3), before, after, strict=True):
        x = p.pad(x, axis, max(low, 0), max(high, 0), fill)
        x = p.narrow(x, axis, max(-low, 0), x.shape[axis] - max(-high, 0))
    return x


def _cropped(x: Node, window: Window) -> Node:
    """The transpose of `_padded`."""
    return _padded(x, tuple(-n for n in window.before), tuple(-n for n in window.after))


def _convolution(node: Node, device: str) -> Node:
    groups = node.shape[0]
    if _one_by_one(node, device):
        parts = zip(*(p.split(x, [1] * groups) for x in node.args), strict=True)
        assert node.op.build is not None
        return p.concat([node.op.build(*pair, *node.params) for pair in parts])
    window = _planar(node.params[0])
    own = window if _pads_itself(window) else _unpadded(window)
    x, w, y = triple(node)
    n, c, o = x.shape[1], groups * x.shape[2], groups * y.shape[2]
    x = p.reshape(p.move_axis(x, 0, 1), (n, c, *window.size))
    x = x if own is window else _padded(x, window.before, window.after)
    w = p.reshape(w, (o, c // groups, *window.kernel))
    y = p.reshape(p.move_axis(y, 0, 1), (n, o, *window.out))
    pads = (own.before[0], own.before[0], own.before[1], own.before[1])
    steps = own.stride, own.dilation, groups
    if node.op is CONV:
        result = call("Conv2D", (o, own.kernel, 1, "pad", pads, *steps), [x, w], y.shape)
    elif node.op is CONV_INPUT:
        attributes = o, own.kernel, "pad", pads, pads, 1, *steps
        result = call("Conv2DTranspose", attributes, [y, w, x.shape], x.shape)
        result = result if own is window else _cropped(result, window)
    else:
        attributes = o, own.kernel, "pad", pads, pads, 1, *steps
        result = call("Conv2DBackpropFilter", attributes, [y, x, w.shape], w.shape)
        return p.reshape(result, node.shape)
    return p.move_axis(p.reshape(result, (n, groups, *node.shape[2:])), 1, 0)


def _images(x: Node, window: Window, spatial: Shape) -> Node:
    return p.reshape(x, (-1, x.shape[-len(window.size) - 1], *spatial))


def _argmax(node: Node, device: str) -> Node:
    (x,), (given,) = node.args, node.params
    window = _planar(given)
    own = window if _pads_itself(window) else _unpadded(window)
    images = p.cast(_images(x, given, window.size), FLOAT)
    images = images if own is window else _padded(images, window.before, window.after, -math.inf)
    kernel = "MaxPoolWithIndices" if device == "Ascend" else "MaxPoolWithArgmaxV2"
    attributes = own.kernel, own.stride, own.before, (1, 1), False, INDEX
    shape = (*images.shape[:2], *own.out)
    found = call(kernel, attributes, [images], shape, INDEX, pick=1)
    # In a window of nothing but NaN or -inf, a kernel may give any position.
    row = p.floor_div(found, own.size[1])
    at = [row, found - row * own.size[1]]
    for axis, (n, m, k, s, _, before) in enumerate(zip(*window, strict=True)):
        first = p.arange(m, axis + 2, 4, s) - before
        at[axis] = p.maximum(at[axis] - (before - own.before[axis]), p.maximum(first, 0))
        at[axis] = p.minimum(at[axis], p.minimum(first + (k - 1), n - 1))
    return p.reshape(at[0] * window.size[1] + at[1], node.shape)


def _planes(x: Node, rank: int) -> Node:
    return p.reshape(x, (-1, math.prod(x.shape[-rank:])))


def _take(node: Node, device: str) -> Node:
    x, positions = (_planes(x, len(node.params[0].size)) for x in node.args)
    return p.reshape(call("GatherD", (), [x, 1, positions], positions.shape), node.shape)


def _unpool(node: Node, device: str) -> Node:
    y, positions, zeros = (_planes(x, len(node.params[0].size)) for x in (*node.args, node))
    args = [p.zeros_like(zeros), 1, positions, y]
    return p.reshape(call("GatherDGradV2", (), args, zeros.shape), node.shape)


def _sum_pool(node: Node, device: str) -> Node:
    window = _planar(node.params[0])
    x = _padded(_images(node.args[0], node.params[0], window.size), window.before, window.after)
    means = call("AvgPool", (window.kernel, window.stride), [x], (*x.shape[:2], *window.out))
    return p.reshape(means * math.prod(window.kernel), node.shape)


def _spread(node: Node, device: str) -> Node:
    window = _planar(node.params[0])
    y = _images(node.args[0], node.params[0], window.out) * math.prod(window.kernel)
    x = p.full((*y.shape[:2], *_unpadded(window).size), 0, y.dtype)
    result = call("AvgPoolGrad", (window.kernel, window.stride), [x, y, y], x.shape)
    return p.reshape(_cropped(result, window), node.shape)


RULES: dict[Op, Callable[[Node, str], Node]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    pooling.POOL_ARGMAX: _argmax,
    pooling.POOL_TAKE: _take,
    pooling.UNPOOL: _unpool,
    pooling.SUM_POOL: _sum_pool,
    pooling.SPREAD: _spread,
}
