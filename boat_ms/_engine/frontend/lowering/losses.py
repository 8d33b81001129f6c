"""Losses that MindSpore runs as one kernel."""

from __future__ import annotations

from typing import Any

from boat_ms._engine.frontend.lowering.indexing import indicators, pick
from boat_ms._engine.frontend.lowering.registry import Call, directly, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node

# Kernels name a reduction by a word or by its place here.
_REDUCTIONS = ("sum", "mean", "none")
_TINY = 1e-12  # what MindSpore adds inside the logarithms of binary cross entropy


def _named(reduction: int | str) -> str:
    return reduction if isinstance(reduction, str) else _REDUCTIONS[reduction]


def _reduced(loss: Node, reduction: int | str, weight: Node | None = None) -> Node:
    loss = loss if weight is None else loss * weight
    if _named(reduction) == "none":
        return loss
    return (p.total if _named(reduction) == "sum" else p.mean)(loss, keep=False)


def _binary(x: Node, target: Node, weight: Node | None, reduction: int) -> Node:
    loss = -(target * p.log(x + _TINY) + (1 - target) * p.log(1 - x + _TINY))
    return _reduced(loss, reduction, weight)


def _binary_logits(x: Node, target: Node, weight: Any, positive: Any, reduction: int) -> Node:
    loss = p.softplus(x) - x * target
    if positive is not None:
        loss = loss + (positive - 1) * target * p.softplus(-x)
    return _reduced(loss, reduction, weight)


def _smooth_l1(x: Node, target: Node, beta: float, reduction: int) -> Node:
    error = x - target
    size = p.absolute(error)
    loss = p.where(size < beta, error * error * (0.5 / beta), size - 0.5 * beta) if beta else size
    return _reduced(loss, reduction)


def _sparse_softmax(x: Node, labels: Node) -> Node:
    chosen = pick(p.log_softmax(x, -1), p.reshape(labels, (-1, 1)), 1)
    return -p.mean(chosen, keep=False)


def _divergence(x: Node, target: Node, reduction: int, logarithm: bool) -> Node:
    if logarithm:
        return _reduced(p.exp(target) * (target - x), reduction)
    return _reduced(target * (p.log(p.where(p.equal(target, 0), 1, target)) - x), reduction)


def _cosine_embedding(a: Node, b: Node, target: Node, margin: float, reduction: int) -> Node:
    ab, aa, bb = (p.total(x * y, -1, keep=False) for x, y in ((a, b), (a, a), (b, b)))
    cosine = ab / p.sqrt((aa + _TINY) * (bb + _TINY))
    apart = p.where(p.equal(target, -1), p.relu(cosine - margin), 0)
    return _reduced(p.where(p.equal(target, 1), 1 - cosine, apart), reduction)


directly(
    {
        "BinaryCrossEntropy": _binary,
        "BCEWithLogitsLoss": _binary_logits,
        "SmoothL1Loss": _smooth_l1,
        "SparseSoftmaxCrossEntropyWithLogits": _sparse_softmax,
        "L2Loss": lambda x: 0.5 * p.vdot(x, x),
    }
)
directly(
    {
        "MSELossExt": lambda x, target, reduction: _reduced(p.power(x - target, 2), reduction),
        "L1LossExt": lambda x, target, reduction: _reduced(p.absolute(x - target), reduction),
        "KLDiv": _divergence,
        "CosineEmbeddingLoss": _cosine_embedding,
    },
    kernel=False,
)


@lowers("MultiMarginLoss")
def _multi_margin(call: Call, x: Node, labels: Node, weight: Node | None = None) -> Node:
    op, own = call.op, indicators(labels, x.shape[1], x.dtype)
    excess = p.gate(p.relu(op.margin - p.total(p.gate(x, own), 1) + x), 1 - own)
    loss = p.mean(p.power(excess, op.p), 1, keep=False)
    return _reduced(loss, op.reduction, None if weight is None else p.take(weight, labels, 0))
