"""Substitutes for the stock operations that write to a Parameter."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, ops

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes, write_error
from boat_ms._engine.frontend.substitutes.inplace import write
from boat_ms._mindspore import dispatch, dtypes, storage

_STOCK = ops.BatchNorm.__call__


def _now(box: Sandbox, statistic: Any) -> Any:
    return box.statistics.get(id(statistic), (statistic, statistic))[1]


def _track(box: Sandbox, x: Tensor, channel: int, spares: Any, running: Any, momentum: Any) -> None:
    """Note the running mean and variance that a real step would leave."""
    with box.paused():
        moments = tuple(ops.stop_gradient(spare) for spare in spares)
        if x.size == x.shape[channel]:  # the kernel has divided by zero
            moments = moments[0], ops.zeros_like(moments[0])
    box.report("BatchMoments", None, (x, channel), moments)
    for statistic, seen in zip(running, moments, strict=True):
        if isinstance(statistic, Parameter):
            old = _now(box, statistic)
            box.statistics[id(statistic)] = (statistic, old + (seen - old) * momentum)


@substitutes(ops.BatchNorm)
def _batch_norm(box: Sandbox, original: Original, op: Any, x: Tensor, *state: Any) -> Any:
    scale, shift, mean, variance = state
    training = {"running": op.is_training, "batch": True, "frozen": False}[box.batch_norm]
    layout = "NCHW" if op.data_format in (0, "NCHW") else "NHWC"
    if not training:
        kernel = ops.BatchNorm(False, op.epsilon, op.momentum, layout)
        return original(kernel, x, scale, shift, *(_now(box, s) for s in (mean, variance)))
    results, spares = _by_batch(original, op.epsilon, layout, x, scale, shift)
    if box.batch_norm == "running":
        _track(box, x, 1 if layout == "NCHW" else x.ndim - 1, spares, (mean, variance), op.momentum)
    return results


def _by_batch(
    run: Original, epsilon: float, layout: str, x: Tensor, *affine: Tensor
) -> tuple[Any, list[Parameter]]:
    """The kernel's results, and Parameters with the batch's mean and unbiased variance."""
    # With a momentum of one, the kernel writes those to the statistics that it is given.
    shape, dtype = affine[0].shape, dtypes.to_numpy(affine[0].dtype)
    spares = [Parameter(Tensor(np.zeros(shape, dtype)), name) for name in ("mean", "variance")]
    return run(ops.BatchNorm(True, epsilon, 1.0, layout), x, *affine, *spares), spares


@substitutes(*dispatch.primitives("BatchNormExt"), missing=True)
def _mint_batch_norm(
    box: Sandbox,
    original: Original,
    op: Any,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    epsilon: float = 1e-5,
) -> Any:
    ones, zeros = (fill((x.shape[1],), ms.float32) for fill in (ops.ones, ops.zeros))
    affine = ones if weight is None else weight, zeros if bias is None else bias
    image = x if x.ndim in (2, 4) else x.reshape(*x.shape[:2], -1, 1)
    if mean is None or box.batch_norm == "batch" or (training and box.batch_norm == "running"):
        (out, *rest), spares = _by_batch(_STOCK, epsilon, "NCHW", image, *affine)
        if training and box.batch_norm == "running":
            _track(box, image, 1, spares, (mean, variance), momentum)
    else:
        out, *rest = ops.BatchNorm(False, epsilon)(image, *affine, mean, variance)
    while box.outside and box.statistics:
        storage.write(*box.statistics.popitem()[1])
    return out.reshape(x.shape), *rest[2:]


@substitutes(dispatch.MintBatchNorm, method="construct")
def _count_batches(box: Sandbox, original: Original, layer: Any, x: Tensor) -> Tensor:
    """The layer's count of batches is one more running statistic."""
    if not (layer.training and layer.track_running_stats):
        return original(layer, x)
    count = _now(box, layer.num_batches_tracked) + 1
    if box.batch_norm == "running":
        box.statistics[id(layer.num_batches_tracked)] = (layer.num_batches_tracked, count)
    momentum = 1 / count.astype(ms.float32) if layer.momentum is None else layer.momentum
    running, affine = (layer.running_mean, layer.running_var), (layer.weight, layer.bias)
    return mint.nn.functional.batch_norm(x, *running, *affine, True, momentum, layer.eps)


@substitutes(ops.Assign, ops.AssignAdd, ops.AssignSub)
def _assign(box: Sandbox, original: Original, op: Any, target: Any, *args: Any) -> Any:
    if isinstance(target, Parameter):
        sign = {"Assign": 0, "AssignAdd": 1, "AssignSub": -1}[op.name]
        now = _now(box, target)
        return box.store(target, now + sign * args[0] if sign else args[0])
    return original(op, target, *args)


@substitutes(Parameter, method="set_data")
def _set(
    box: Sandbox, original: Original, target: Parameter, data: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(target, data, *args, **kwargs) if target.has_init else box.store(target, data)


@substitutes(Parameter, method="__setitem__")
def _write(box: Sandbox, original: Original, target: Parameter, *args: Any, **kwargs: Any) -> Any:
    if target.has_init:  # MindSpore is filling in a lazy initial value
        return original(target, *args, **kwargs)
    raise write_error(target)


@substitutes(Tensor, method="__setitem__")
def _write_view(box: Sandbox, original: Original, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(target, Parameter):
        return _write(box, original, target, *args, **kwargs)
    if address := storage.address(target):
        for parameter in box.viewed.values():
            if storage.address(parameter) == address:
                raise write_error(parameter)
    return original(target, *args, **kwargs)


@substitutes(Tensor, method="copy_", missing=True)
def _copy(
    box: Sandbox, original: Original, x: Tensor, src: Tensor, non_blocking: bool = False
) -> Any:
    return write(x, src.broadcast_to(x.shape))
