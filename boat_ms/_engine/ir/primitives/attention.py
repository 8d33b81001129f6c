"""Scaled dot-product attention."""

from __future__ import annotations

import numpy as np

from boat_ms._engine.ir.graph import Node, Op, make
from boat_ms._engine.ir.primitives.contraction import matmul
from boat_ms._engine.ir.primitives.elementwise import cast
from boat_ms._engine.ir.primitives.reduction import softmax
from boat_ms._engine.ir.primitives.structure import broadcast, full, total


def attention(q: Node, k: Node, v: Node, bias: Node | None, scale: float) -> Node:
    """``softmax(scale q k^T + bias) v`` on the last two axes. The others broadcast."""
    bias = full((), 0, q.dtype) if bias is None else bias
    lead = np.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, bias)))
    shapes = q.shape[-2:], k.shape[-2:], v.shape[-2:], (q.shape[-2], k.shape[-2])
    pairs = zip((q, k, v, bias), shapes, strict=True)
    args = [broadcast(cast(x, q.dtype), (*lead, *shape)) for x, shape in pairs]
    return make(ATTENTION, args, (float(scale),), (*lead, q.shape[-2], v.shape[-1]), q.dtype)


def _weights(q: Node, k: Node, bias: Node, scale: float) -> Node:
    return softmax(matmul(q * scale, k, transpose_b=True) + bias, -1)


def _attention_vjp(node: Node, g: Node, i: int) -> Node:
    (q, k, v, bias), (scale,) = node.args, node.params
    weights = _weights(q, k, bias, scale)
    if i == 2:
        return matmul(weights, g, transpose_a=True)
    scores = weights * (matmul(g, v, transpose_b=True) - total(g * node, -1))
    if i == 0:
        return matmul(scores, k) * scale
    return matmul(scores, q * scale, transpose_a=True) if i == 1 else scores


ATTENTION = Op(
    "attention",
    attention,
    _attention_vjp,
    lambda node, q, k, v, bias: attention(q, k, v, bias, *node.params),
    decompose=lambda q, k, v, bias, scale: matmul(_weights(q, k, bias, scale), v),
    work=lambda node: node.args[3].size * (node.args[0].shape[-1] + node.shape[-1]),
)
