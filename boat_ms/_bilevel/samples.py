"""The samples of a batch, and the check that a loss may be taken on parts of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.frontend.batch import FlatBatch, copied, take_apart
from boat_ms._engine.frontend.eager import value_and_gradients
from boat_ms._engine.frontend.noise import Noise
from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms.errors import BoatValueError

_TOLERANCE = 1e-3


def count(parts: FlatBatch) -> int:
    """The number of samples: the length of the first array."""
    return next((int(x.shape[0]) for x in parts.data if getattr(x, "shape", ())), 1)


def rows(parts: FlatBatch, chosen: slice) -> Any:
    """The batch with these samples. Arrays of another length stay whole."""
    length = (count(parts),)
    return parts.rebuilt(
        [x[chosen] if getattr(x, "shape", ())[:1] == length else x for x in parts.data]
    )


class _NoNoise(Noise):
    """Draws that are the same for every sample, and with which dropout keeps everything."""

    def draw(self, kind: str, shape: Sequence[int]) -> Tensor:
        return Tensor.from_numpy(np.full(tuple(shape), 1e-3, np.float32))


def _mean(
    function: UserFunction, parts: FlatBatch, split: Sequence[slice]
) -> tuple[list[Any], Any]:
    """The value and each gradient as a weighted mean over the parts, and the sizes of the terms."""
    sums: list[Any] = [0.0] * (1 + len(function.parameters))
    sizes = np.zeros(len(sums))
    for chosen in split:
        part, box = take_apart(rows(parts, chosen)), Sandbox((0,), function.batch_norm)
        box.noise, weight = _NoNoise((0,)), count(part) / count(parts)
        batch = part.rebuilt(copied(part.tensors()))
        value, grads = value_and_gradients(function, batch, (0,), box=box)
        for i, tensor in enumerate((value, *grads)):
            term = weight * tensor.asnumpy()
            sums[i], sizes[i] = sums[i] + term, sizes[i] + np.linalg.norm(term)
    return sums, sizes


def require_mean(
    function: UserFunction, parts: FlatBatch, splits: Sequence[Sequence[slice]], remedy: str
) -> None:
    """Refuse a loss whose weighted mean differs between two ways to split this batch."""
    (a, _), (b, sizes) = (_mean(function, parts, split) for split in splits)
    gaps = np.array([np.linalg.norm(one - other) for one, other in zip(a, b, strict=True)])
    if (gaps > _TOLERANCE * sizes + 1e-7).any():
        raise BoatValueError(
            f"{function.name.capitalize()} is not a mean over its samples, so splitting them would "
            "change its gradient. Nothing was changed. End it with a mean, not a sum, and "
            "normalise nothing over the batch. For BatchNorm, use GroupNorm or "
            f'batch_norm="frozen". {remedy}'
        )
