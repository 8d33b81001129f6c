"""Random operations, drawn from the sandbox's stream so that they can be replayed."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._mindspore import layers


def _drop(box: Sandbox, x: Tensor, keep: float, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Dropout of ``x`` with a mask of this shape, and the mask."""
    mask = box.noise.draw("uniform", shape) < keep
    return x * (mask.astype(x.dtype) * (1 / keep if keep else 0.0)), mask


@substitutes(ops.Dropout)
def _dropout(box: Sandbox, original: Original, op: Any, x: Tensor) -> Any:
    return _drop(box, x, op.keep_prob, x.shape)


@substitutes(ops.Dropout2D, ops.Dropout3D)
def _channel_dropout(box: Sandbox, original: Original, op: Any, x: Tensor) -> Any:
    out, mask = _drop(box, x, op.keep_prob, (*x.shape[:2], *[1] * (x.ndim - 2)))
    return out, mask.broadcast_to(x.shape)


@substitutes(ops.StandardNormal)
def _normal(box: Sandbox, original: Original, op: Any, shape: Any) -> Tensor:
    return box.noise.draw("normal", shape)


@substitutes(ops.UniformReal)
def _uniform(box: Sandbox, original: Original, op: Any, shape: Any) -> Tensor:
    return box.noise.draw("uniform", shape)


@substitutes(ops.UniformInt)
def _integers(box: Sandbox, original: Original, op: Any, shape: Any, low: Any, high: Any) -> Tensor:
    offsets = box.noise.draw("uniform", shape) * (high - low).astype(ms.float32)
    return ops.minimum(low + offsets.astype(low.dtype), high - 1)


@substitutes(ops.Bernoulli)
def _bernoulli(box: Sandbox, original: Original, op: Any, x: Tensor, chance: Any) -> Tensor:
    return (box.noise.draw("uniform", x.shape) < chance).astype(x.dtype)


def _permutation(box: Sandbox, n: int) -> Tensor:
    return ops.sort(box.noise.draw("uniform", (n,)))[1]


@substitutes(ops.RandpermV2)
def _randperm(box: Sandbox, original: Original, op: Any, n: Any) -> Tensor:
    return _permutation(box, int(n)).astype(original(op, n).dtype)


@substitutes(layers.RandomShuffle)
def _shuffle(box: Sandbox, original: Original, op: Any, x: Tensor) -> Tensor:
    return ops.gather(x, _permutation(box, x.shape[0]), 0)


@substitutes(ops.Multinomial)
def _multinomial(box: Sandbox, original: Original, op: Any, weights: Tensor, count: Any) -> Tensor:
    bounds = ops.cumsum(ops.stop_gradient(weights).astype(ms.float32), -1)
    points = box.noise.draw("uniform", (*weights.shape[:-1], int(count))) * bounds[..., -1:]
    passed = points.expand_dims(-1) >= bounds[..., :-1].expand_dims(-2)
    return passed.astype(ms.float32).sum(-1).astype(op.dtype)
