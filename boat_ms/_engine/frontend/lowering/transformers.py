"""Ascend's fused kernels for transformers: attention, normalization, rotation and gating."""

from __future__ import annotations

from typing import Any

import numpy as np

from boat_ms._engine.frontend.lowering.normalization import normalized
from boat_ms._engine.frontend.lowering.registry import Call, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import BOOL, FLOAT, Node

# By their number in the kernel: where each layout has the batch, the heads and the tokens.
_LAYOUTS = {0: (0, 2, 1), 1: (0, 1, 2), 2: (1, 2, 0), 3: (0, 2, 1)}
_HIDDEN = -1e30  # finite, so that a row with every key hidden is no NaN


def _band(rows: int, columns: int, mode: int, before: int, after: int) -> np.ndarray:
    """The keys that a sparse mode hides from each query."""
    ahead = np.arange(columns) - np.arange(rows)[:, None] - (columns - rows) * (mode in (3, 4))
    if mode in (2, 3):
        return np.asarray(ahead > 0)
    return np.asarray(((ahead > after) | (ahead < -before)) & (mode != 1))


@lowers("FlashAttentionScore", kernel=False)
def _flash_attention(call: Call, q: Node, k: Node, v: Node, *args: Any) -> list[Any]:
    shift, dropped, _, mask = args[:4]
    heads, keep, scale, before, after, _, layout, mode = call.static(args[7:])
    if dropped is not None or keep != 1 or layout not in _LAYOUTS or mode > 4:
        raise NotImplementedError
    order, shape, dtype = (*_LAYOUTS[layout], 3), q.shape, q.dtype
    width = q.shape[-1] // (heads if q.ndim == 3 else 1)
    q, k, v = (p.reshape(x, (*x.shape[:2], -1, width)) if x.ndim == 3 else x for x in (q, k, v))
    q, k, v = (p.transpose(p.cast(x, np.promote_types(x.dtype, FLOAT)), order) for x in (q, k, v))
    (batch, _, rows, _), (_, groups, columns, _) = q.shape, k.shape
    bias = p.full((), 0, q.dtype) if shift is None else p.cast(shift, q.dtype)
    if mask is not None:
        hidden = p.constant(_band(rows, columns, mode, before, after))
        if mode > 1:
            call.ignore(mask)  # a fixed triangle, which the mode stands for
        bias = p.where(hidden if mode > 1 else hidden | p.cast(mask, BOOL), _HIDDEN, bias)
    if bias.ndim == 4:
        bias = p.reshape(bias, (bias.shape[0], min(bias.shape[1], groups), -1, rows, columns))
    # Each group of query heads shares one head of keys and values.
    q, k, v = (p.reshape(x, (batch, groups, -1, *x.shape[2:])) for x in (q, k, v))
    out = p.reshape(p.attention(q, k, v, bias, scale), (batch, heads, rows, -1))
    out = p.reshape(p.transpose(out, np.argsort(order).tolist()), (*shape[:-1], -1))
    scores = p.matmul(q, k, transpose_b=True) * scale + bias
    top = p.largest(scores, -1)
    statistics = (
        p.reshape(x, (batch, heads, rows, 1)) for x in (top, p.total(p.exp(scores - top), -1))
    )
    first, second = (p.broadcast(x, (batch, heads, rows, 8)) for x in statistics)
    return [first, second, p.full((1,), 0, dtype), p.cast(out, dtype)]


@lowers("RotaryPositionEmbedding", kernel=False)
def _rotate(x: Node, cos: Node, sin: Node, interleaved: int) -> Node:
    axis = -1 if interleaved else -2
    pairs = p.reshape(x, (*x.shape[:-1], *((-1, 2) if interleaved else (2, -1))))
    first, second = p.split(pairs, [1, 1], axis)
    return x * cos + p.reshape(p.concat([-second, first], axis), x.shape) * sin


@lowers("Swiglu", kernel=False)
def _swiglu(x: Node, axis: int) -> Node:
    switch, value = p.split(x, [x.shape[axis] // 2] * 2, axis)
    return switch * p.sigmoid(switch) * value


@lowers("LayerNormExt", kernel=False)
def _layer_norm(
    x: Node, shape: int | tuple[int, ...], scale: Any, shift: Any, epsilon: float
) -> list[Node]:
    shape = (shape,) if isinstance(shape, int) else shape
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"the input must end in {shape}")
    axes = range(x.ndim - len(shape), x.ndim)
    out = normalized(x, axes, epsilon) * (1 if scale is None else scale)
    mean = p.mean(x, axes)
    spread = p.mean(p.power(x - mean, 2), axes)
    return [
        p.cast(out + (0 if shift is None else shift), x.dtype),
        mean,
        1 / p.sqrt(spread + epsilon),
    ]


@lowers("RmsNorm", kernel=False)
def _rms_norm(x: Node, gain: Node, epsilon: float) -> list[Node]:
    axes = range(x.ndim - gain.ndim, x.ndim)
    energy = p.mean(p.power(p.cast(x, np.promote_types(x.dtype, FLOAT)), 2), axes)
    return [
        p.cast(normalized(x, axes, epsilon, False) * gain, x.dtype),
        1 / p.sqrt(energy + epsilon),
    ]


@lowers("AddRmsNorm", kernel=False)
def _add_rms_norm(a: Node, b: Node, gain: Node, epsilon: float) -> list[Node]:
    return [*_rms_norm(a + b, gain, epsilon), a + b]


@lowers("AddLayerNormV2", kernel=False)
def _add_layer_norm(a: Node, b: Node, scale: Node, shift: Node, epsilon: float, _: bool) -> Any:
    return [*_layer_norm(a + b, scale.shape, scale, shift, epsilon), a + b]
