"""Losses whose stock form is slow, has no CPU kernel, or gives targets or weights no derivative."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._mindspore import compiler, dispatch, layers


def _reduced(loss: Tensor, reduction: int | str) -> Tensor:
    if reduction in (0, "sum"):
        return loss.sum()
    return loss.mean() if reduction in (1, "mean") else loss


@substitutes(layers.LOSSES, method=layers.LOG_SOFTMAX_HELPER)
def _log_softmax(box: Sandbox, original: Original, x: Tensor, axis: int) -> Tensor:
    return ops.log_softmax(x, axis)


@substitutes(layers.LOSSES, method=layers.NLL_HELPER)
def _nll(
    box: Sandbox,
    original: Original,
    scores: Tensor,
    labels: Tensor,
    axis: int = -1,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    reduction: str = "none",
    label_smoothing: float = 0.0,
) -> Tensor:
    """One product of the scores with coefficients that no parameter of the model enters."""
    axis %= scores.ndim
    classes = scores.shape[axis]
    labels = labels.expand_dims(axis) if labels.ndim < scores.ndim else labels
    kept = ops.ones_like(labels) if ignore_index is None else labels != ignore_index
    labels = labels * kept.astype(labels.dtype)
    # A negative label would count from the last class. Moved further down, the table refuses it.
    table = Tensor(np.arange(classes, dtype=np.int32))
    labels = ops.gather(table, labels - (labels < 0).astype(labels.dtype) * classes, 0)
    compiler.synchronize()  # a kernel that is queued behind a failed one can crash the process
    kept = kept.astype(scores.dtype)
    share = kept if weight is None else kept * ops.gather(weight, labels, 0)
    scale = -1 / share.sum() if reduction == "mean" else -1
    loss = ops.gather_elements(scores, axis, labels) * (share * (scale * (1 - label_smoothing)))
    if label_smoothing:
        if weight is not None:
            scores = scores * weight.reshape(-1, *[1] * (scores.ndim - axis - 1))
        loss = loss + scores.sum(axis, True) * (kept * (scale * (label_smoothing / classes)))
    return loss.sum() if reduction in ("sum", "mean") else loss.squeeze(axis)


@substitutes(layers.LOSSES, method=layers.MINT_NLL_HELPER, missing=True)
def _mint_nll(
    box: Sandbox, original: Original, scores: Tensor, labels: Tensor, *args: Any
) -> Tensor:
    """With label smoothing, the stock function reads the labels on the host."""
    *options, axis, _ = args
    return _nll(box, original, scores, labels, axis, *options)


@substitutes(ops.SoftmaxCrossEntropyWithLogits)
def _softmax_loss(box: Sandbox, original: Original, op: Any, x: Tensor, target: Tensor) -> Any:
    scores = ops.log_softmax(x, -1)
    return -(scores * target).sum(-1), ops.exp(scores) - target


@substitutes(layers.SoftMarginFunction, missing=True)
def _soft_margin(box: Sandbox, original: Original, op: Any, x: Tensor, *args: Any) -> Tensor:
    target, reduction = args
    return _reduced(ops.Softplus()(-x * target), reduction)


@substitutes(ops.SoftMarginLoss, missing=True)
def _soft_margin_op(box: Sandbox, original: Original, op: Any, *args: Tensor) -> Tensor:
    return _soft_margin(box, original, op, *args, op.reduction)


@substitutes(layers.NLLFunction, *dispatch.primitives("NLLLoss2d"), missing=True)
def _nll_kernel(box: Sandbox, original: Original, op: Any, x: Tensor, *args: Any) -> Any:
    labels, weight, reduction, ignored = args
    reduction = ("sum", "mean", "none")[reduction] if isinstance(reduction, int) else reduction
    kept = labels != ignored
    mass = (ops.gather(weight, labels * kept.astype(labels.dtype), 0) * kept).sum()
    return _nll(box, original, x, labels, min(1, x.ndim - 1), weight, ignored, reduction), mass


@substitutes(ops.NLLLoss)
def _nll_op(box: Sandbox, original: Original, op: Any, *args: Tensor) -> Any:
    return _nll_kernel(box, original, op, *args, op.reduction, op.ignore_index)


@substitutes(layers.BinaryCrossEntropyFunction)
def _binary(box: Sandbox, original: Original, op: Any, x: Tensor, *args: Any) -> Tensor:
    target, weight, reduction = args
    if weight is None:
        return original(op, x, *args)
    return _reduced(original(op, x, target, None, "none") * weight, reduction)


@substitutes(layers.BinaryCrossEntropy)
def _binary_op(
    box: Sandbox, original: Original, op: Any, x: Tensor, target: Tensor, weight: Any = None
) -> Tensor:
    if weight is None:
        return original(op, x, target)
    return _reduced(original(type(op)("none"), x, target) * weight, op.reduction)


def _weighted_logits(plain: Original, x: Tensor, target: Tensor, *args: Any) -> Tensor:
    weight, positive, reduction = args
    loss = plain(x, target)
    if positive is not None:
        loss = loss + (positive - 1) * target * plain(x, ops.ones_like(x))
    return _reduced(loss if weight is None else loss * weight, reduction)


@substitutes(layers.BCEWithLogitsFunction)
def _logits(box: Sandbox, original: Original, op: Any, *args: Any) -> Tensor:
    return _weighted_logits(lambda *pair: original(op, *pair, None, None, "none"), *args)


@substitutes(layers.BCEWithLogits)
def _logits_op(
    box: Sandbox,
    original: Original,
    op: Any,
    x: Tensor,
    target: Tensor,
    weight: Any = None,
    posWeight: Any = None,
) -> Tensor:
    plain = functools.partial(original, type(op)("none"))
    return _weighted_logits(plain, x, target, weight, posWeight, op.reduction)


@substitutes(ops.SigmoidCrossEntropyWithLogits)
def _sigmoid_loss(box: Sandbox, original: Original, op: Any, x: Tensor, target: Tensor) -> Tensor:
    return ops.binary_cross_entropy_with_logits(x, target, reduction="none")


@substitutes(ops.CTCLossV2, missing=True)
def _ctc(box: Sandbox, original: Original, op: Any, *args: Any) -> Any:
    """The CPU's kernel follows ``zero_infinity`` in the gradient only."""
    loss, alpha = original(op, *args)
    return ops.where(
        ops.isinf(loss), 0 * ops.ones_like(loss), loss
    ) if op.zero_infinity else loss, alpha


@substitutes(ops.KLDivLoss)
def _divergence(box: Sandbox, original: Original, op: Any, x: Tensor, target: Tensor) -> Tensor:
    present = target > 0
    safe = ops.where(present, target, ops.ones_like(target))
    loss = safe * ops.where(present, ops.log(safe) - x, ops.zeros_like(x))
    return loss.sum() / x.shape[0] if op.reduction == "batchmean" else _reduced(loss, op.reduction)


@substitutes(layers.TripletMarginLoss, missing=True)
def _triplet(box: Sandbox, original: Original, op: Any, anchor: Tensor, *args: Tensor) -> Tensor:
    positive, negative, margin = args

    def distance(a: Tensor, b: Tensor) -> Tensor:
        return ((a - b + op.eps).abs() ** op.p).sum(1) ** (1 / op.p)

    far = distance(anchor, negative)
    far = ops.minimum(far, distance(positive, negative)) if op.swap else far
    return _reduced(ops.relu(distance(anchor, positive) - far + margin), op.reduction)
