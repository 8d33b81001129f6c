"""Layers that have no CPU kernel, or whose kernel has a wrong value or derivative."""

from __future__ import annotations

from typing import Any

import numpy as np
from mindspore import Tensor, ops

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._mindspore import layers
from boat_ms.errors import BoatValueError

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@substitutes(ops.SeLU)
def _selu(box: Sandbox, original: Original, op: Any, x: Tensor) -> Tensor:
    below = ops.relu(-x)
    return _SELU_SCALE * (x + below + _SELU_ALPHA * ops.expm1(-below))


@substitutes(ops.Logit)
def _logit(box: Sandbox, original: Original, op: Any, x: Tensor) -> Tensor:
    # The stock gradient corrupts memory, and the self-check would run it.
    x = x if op.eps < 0 else ops.clamp(x, op.eps, 1 - op.eps)
    return ops.log(x) - ops.log1p(-x)


@substitutes(ops.L2Normalize)
def _l2_normalize(box: Sandbox, original: Original, op: Any, x: Tensor) -> Tensor:
    energy = ops.square(x).sum(tuple(op.attrs["axis"]), True)
    return x * ops.rsqrt(ops.maximum(energy, op.epsilon))


def _standardized(x: Tensor, axes: tuple[int, ...], epsilon: float) -> tuple[Tensor, ...]:
    mean = x.mean(axes, True)
    scale = ops.rsqrt(ops.square(x - mean).mean(axes, True) + epsilon)
    return (x - mean) * scale, mean, scale


@substitutes(layers.LayerNormExt)
def _layer_norm(
    box: Sandbox,
    original: Original,
    op: Any,
    x: Tensor,
    shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if x.shape[-len(shape) :] != shape:
        raise BoatValueError(f"layer_norm needs an input that ends in {shape}, not {x.shape}.")
    out, *moments = _standardized(x, tuple(range(x.ndim - len(shape), x.ndim)), eps)
    out = out if weight is None else out * weight
    return (out if bias is None else out + bias), *moments


@substitutes(layers.InstanceNorm)
def _instance_norm(box: Sandbox, original: Original, op: Any, x: Tensor, *state: Tensor) -> Any:
    """Always each instance's own statistics. The layer's running ones stay as they are."""
    scale, shift = (values.reshape(-1, *[1] * (x.ndim - 2)) for values in state[:2])
    out, *moments = _standardized(x, tuple(range(2, x.ndim)), op.epsilon)
    return out * scale + shift, *moments


@substitutes(layers.RmsNormFunction)
def _rms_norm(box: Sandbox, original: Original, op: Any, x: Tensor, *args: Any) -> Any:
    gain, epsilon = args
    scale = ops.rsqrt(ops.square(x).mean(tuple(range(x.ndim - gain.ndim, x.ndim)), True) + epsilon)
    return x * scale * gain, scale


@substitutes(layers.RmsNorm)
def _rms_norm_op(box: Sandbox, original: Original, op: Any, *args: Tensor) -> Any:
    return _rms_norm(box, original, op, *args, op.epsilon)


@substitutes(layers.RollFunction)
def _roll(box: Sandbox, original: Original, op: Any, x: Tensor, shifts: Any, axes: Any) -> Tensor:
    if axes is None or np.size(axes) == 0:
        return _roll(box, original, op, x.reshape(-1), shifts, 0).reshape(x.shape)
    if np.size(shifts) != np.size(axes):
        raise BoatValueError(f"roll needs one shift for each axis, not {shifts} for {axes}.")
    for shift, axis in zip(np.ravel(shifts).tolist(), np.ravel(axes).tolist(), strict=True):
        x = ops.gather(x, Tensor(np.roll(np.arange(x.shape[axis], dtype=np.int32), shift)), axis)
    return x


@substitutes(ops.Roll)
def _roll_op(box: Sandbox, original: Original, op: Any, x: Tensor) -> Tensor:
    return _roll(box, original, op, x, op.shifts, op.dims)


@substitutes(layers.Pad)
def _pad(box: Sandbox, original: Original, op: Any, x: Tensor, widths: Any, *fill: Any) -> Tensor:
    """The kernel misplaces rows when a negative width crops, so cropping is done apart."""
    if isinstance(widths, Tensor) or not op.paddings_contiguous or min(widths) >= 0:
        return original(op, x, widths, *fill)
    x = original(op, x, tuple(max(width, 0) for width in widths), *fill)
    pairs = zip(widths[::2], widths[1::2], strict=True)
    crops = [slice(max(-before, 0), after if after < 0 else None) for before, after in pairs]
    return x[(..., *crops[::-1])]
