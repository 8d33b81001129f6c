"""Layers that have no CPU kernel, or whose kernel has a wrong value or derivative."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._mindspore import layers, releases
from boat_ms.errors import UnsupportedOperationError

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


@substitutes(layers.InstanceNorm, missing=True)
def _instance_norm(box: Sandbox, original: Original, op: Any, x: Tensor, *state: Tensor) -> Any:
    """Always each instance's own statistics. The layer's running ones stay as they are."""
    scale, shift = (values.reshape(-1, *[1] * (x.ndim - 2)) for values in state[:2])
    mean = x.mean(axes := tuple(range(2, x.ndim)), True)
    inverse = ops.rsqrt(ops.square(x - mean).mean(axes, True) + op.epsilon)
    return (x - mean) * inverse * scale + shift, mean, inverse


@substitutes(ops.ResizeBicubic)
def _bicubic(box: Sandbox, original: Original, *args: Any) -> Any:
    if releases.BICUBIC_IS_STALE and ms.get_context("device_target") == "CPU":
        raise UnsupportedOperationError(
            f"On MindSpore {ms.__version__}, the CPU's bicubic kernel can leave a part of its "
            "result unwritten. Use `mint.nn.functional.interpolate`, or install 2.7.1 or later."
        )
    return original(*args)


@substitutes(layers.Pad)
def _pad(box: Sandbox, original: Original, op: Any, x: Tensor, widths: Any, *fill: Any) -> Tensor:
    """The kernel misplaces rows when a negative width crops, so cropping is done apart."""
    if isinstance(widths, Tensor) or not op.paddings_contiguous or min(widths) >= 0:
        return original(op, x, widths, *fill)
    x = original(op, x, tuple(max(width, 0) for width in widths), *fill)
    pairs = zip(widths[::2], widths[1::2], strict=True)
    crops = [slice(max(-before, 0), after if after < 0 else None) for before, after in pairs]
    return x[(..., *crops[::-1])]
