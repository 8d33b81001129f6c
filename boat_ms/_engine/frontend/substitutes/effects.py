"""Substitutes for the stock operations that write to a Parameter."""

from __future__ import annotations

from typing import Any

from mindspore import Parameter, Tensor, ops

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes, write_error
from boat_ms._mindspore import storage


@substitutes(ops.BatchNorm)
def _batch_norm(box: Sandbox, original: Original, op: Any, x: Tensor, *state: Any) -> Any:
    scale, shift, mean, variance = state
    training = {"running": op.is_training, "batch": True, "frozen": False}[box.batch_norm]
    channels_last = op.data_format not in (0, "NCHW")
    kernel = ops.BatchNorm(training, op.epsilon, op.momentum, "NHWC" if channels_last else "NCHW")
    if not training:
        stored = (box.statistics.get(id(s), (s, s))[1] for s in (mean, variance))
        return original(kernel, x, scale, shift, *stored)
    if box.batch_norm == "running":
        axes = tuple(a for a in range(x.ndim) if a != (x.ndim - 1 if channels_last else 1))
        count = x.size // scale.size
        centre = x.mean(axes, True)
        spread = ops.square(x - centre).mean(axes, True) * (count / max(count - 1, 1))
        for statistic, seen in (mean, centre), (variance, spread):
            if isinstance(statistic, Parameter):
                old = box.statistics.get(id(statistic), (statistic, statistic))[1]
                new = old + (seen.reshape(old.shape) - old) * op.momentum
                box.statistics[id(statistic)] = (statistic, new)
    # The kernel writes to the statistics that it is given, so it gets spare ones.
    spares = (Parameter(ops.ones(scale.shape, scale.dtype), name) for name in ("mean", "variance"))
    return original(kernel, x, scale, shift, *spares)


@substitutes(ops.Assign, ops.AssignAdd, ops.AssignSub)
def _assign(box: Sandbox, original: Original, op: Any, target: Any, *args: Any) -> Any:
    if isinstance(target, Parameter):
        sign = {"Assign": 0, "AssignAdd": 1, "AssignSub": -1}[op.name]
        now = box.statistics.get(id(target), (target, target))[1]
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
@substitutes(Tensor, method="copy_")
def _write_view(box: Sandbox, original: Original, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(target, Parameter):
        return _write(box, original, target, *args, **kwargs)
    if address := storage.address(target):
        for parameter in box.viewed.values():
            if storage.address(parameter) == address:
                raise write_error(parameter)
    return original(target, *args, **kwargs)


# MindSpore builds these three as graphs, which fails while operations are being watched.
@substitutes(Tensor, method="fill_")
def _fill(box: Sandbox, original: Original, x: Tensor, value: Any) -> Tensor:
    x[...] = value
    return x


@substitutes(Tensor, method="zero_")
def _zero(box: Sandbox, original: Original, x: Tensor) -> Tensor:
    return _fill(box, original, x, 0)


@substitutes(Tensor, method="masked_fill_")
def _masked_fill(box: Sandbox, original: Original, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _fill(box, original, x, x.masked_fill(mask, value))
