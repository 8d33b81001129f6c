"""Random operations, drawn from the sandbox's stream so that they can be replayed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, ops

from boat_ms._engine.frontend.noise import Noise
from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._engine.frontend.substitutes.inplace import write
from boat_ms._engine.ir import random
from boat_ms._mindspore import dispatch, layers
from boat_ms.errors import BoatValueError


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


def _choices(box: Sandbox, weights: Tensor, count: int, replace: bool = True) -> Tensor:
    weights = ops.stop_gradient(weights).astype(ms.float32)
    if not replace:  # the first arrivals of Poisson processes with these rates
        return mint.argsort(_exponential(box, weights.shape) / weights)[..., :count]
    bounds = ops.cumsum(weights, -1)
    points = box.noise.draw("uniform", (*weights.shape[:-1], count)) * bounds[..., -1:]
    passed = points.expand_dims(-1) >= bounds[..., :-1].expand_dims(-2)
    return passed.astype(ms.float32).sum(-1).astype(ms.int64)


@substitutes(ops.Multinomial)
def _multinomial(box: Sandbox, original: Original, op: Any, weights: Tensor, count: Any) -> Tensor:
    return _choices(box, weights, int(count)).astype(op.dtype)


@substitutes(dispatch.GENERATOR_STEP[0], method=dispatch.GENERATOR_STEP[1], missing=True)
def _step(box: Sandbox, original: Original, generator: Any, step: Any) -> Any:
    """A loss leaves ``mint``'s generators where they are."""
    return dispatch.advance(original, generator, step) if box.outside else (Tensor(0), Tensor(0))


def _exponential(box: Sandbox, shape: Any) -> Tensor:
    return -ops.log((1 - 2.0**-24) - box.noise.draw("uniform", shape) * (1 - 2.0**-23))


def _between(box: Sandbox, shape: Any, low: Any, high: Any) -> Tensor:
    return box.noise.draw("uniform", shape) * (high - low) + low


def _whole(box: Sandbox, shape: Any, low: Any, high: Any) -> Tensor:
    return (box.noise.draw("uniform", shape).astype(ms.float64) * (high - low)).astype(
        ms.int64
    ) + low


def _gaussian(box: Sandbox, mean: Any, std: Any, shape: Any = None) -> Tensor:
    """As in ``mint``, the mean and the spread get no gradient."""
    shape = (mean + std).shape if shape is None else shape
    return ops.stop_gradient(box.noise.draw("normal", shape) * std + mean)


def _mint_dropout(
    box: Sandbox, x: Tensor, chance: float, training: bool, inplace: bool, rank: int | None = None
) -> Tensor:
    if not 0 <= chance <= 1:
        raise BoatValueError(f"The chance of dropout must lie in [0, 1], not {chance}.")
    if not (training and chance):
        return x
    shape = x.shape if rank is None else (*x.shape[:2], *[1] * (x.ndim - 2))
    out = _drop(box, x.clone() if inplace else x, 1 - chance, shape)[0]
    return write(x, out) if inplace else out


#: ``mint``'s random primitives, as functions of the arguments before their seed and offset.
_MINT: dict[str, Callable[..., Any]] = {
    "FuncDropoutExt": _mint_dropout,
    "Dropout2dExt": functools.partial(_mint_dropout, rank=2),
    "DropoutExt": lambda box, x, chance: _drop(box, x, 1 - chance, x.shape),
    "RandExt": lambda box, shape: box.noise.draw("uniform", shape),
    "Randn": lambda box, shape: box.noise.draw("normal", shape),
    "RandLikeExt": lambda box, x: box.noise.draw("uniform", x.shape).astype(x.dtype),
    "RandnLike": lambda box, x: box.noise.draw("normal", x.shape).astype(x.dtype),
    "RandInt": lambda box, low, high, shape: _whole(box, shape, low, high),
    "RandIntLike": lambda box, x, low, high: _whole(box, x.shape, low, high).astype(x.dtype),
    "RandpermExt": lambda box, n: _permutation(box, int(n)).astype(ms.int64),
    "UniformExt": lambda box, x, low, high: _between(box, x.shape, low, high).astype(x.dtype),
    "NormalFloatFloat NormalFloatTensor NormalTensorFloat NormalTensorTensor": _gaussian,
    "BernoulliExt": lambda box, x: (_between(box, x.shape, 0, 1) < x).astype(x.dtype),
    "MultinomialExt": lambda box, x, count, replace: _choices(box, x, int(count), replace),
    "InplaceNormal": lambda box, x, mean, std: write(x, _gaussian(box, mean, std, x.shape)),
    "InplaceUniform": lambda box, x, low, high: write(x, _between(box, x.shape, low, high)),
    "InplaceExponential": lambda box, x, rate: write(x, _exponential(box, x.shape) / rate),
    "InplaceRandom": lambda box, x, low, high: write(
        x, _whole(box, x.shape, *((0, low or 2**24) if high is None else (low, high)))
    ),
    "InplaceBernoulliScalar InplaceBernoulliTensor": lambda box, x, chance: write(
        x, _between(box, x.shape, 0, 1) < chance
    ),
}


def _register(kind: Any, draw: Callable[..., Any]) -> None:
    signature = inspect.signature(kind.__call__)

    @substitutes(kind, missing=True)
    def substitute(box: Sandbox, original: Original, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if box.outside:  # follow the generator, as the kernel would
            key = random.key([int(given[k]) % 2**64 for k in ("seed", "offset")])
            box.noise = Noise(key.tolist())
        result = draw(box, *bound.args[1 : list(given).index("seed")])
        return result if given.get("dtype") is None else result.astype(given["dtype"])


for _names, _draw in _MINT.items():
    for _kind in dispatch.primitives(_names):
        _register(_kind, _draw)
