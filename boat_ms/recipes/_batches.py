"""Minibatches of arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from boat_ms._engine.frontend.batch import is_data
from boat_ms._support import checks
from boat_ms.datasets._checks import as_array
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.optimizers._data import Reshuffled, check_data, one_pass


class Batches(Reshuffled):
    """Minibatches of arrays for ``fit``, shuffled anew on each pass.

    All batches have one size, so one compiled graph serves them: the last is filled up with the
    first samples of the pass.

    Args:
        *arrays: Arrays or Tensors with a row for each sample.
        size: The most rows in a batch.
        seed: The seed of all passes.

    Example:
        >>> import numpy as np
        >>> from boat_ms.recipes import Batches
        >>> [x.shape for x, y in Batches(np.ones((10, 3)), np.arange(10), size=6)]
        [(5, 3), (5, 3)]
    """

    def __init__(self, *arrays: Any, size: int = 256, seed: int = 0) -> None:
        if any(isinstance(array, tuple) and any(map(is_data, array)) for array in arrays):
            raise BoatTypeError("Pass the arrays one by one: `Batches(inputs, labels)`.")
        self._arrays = [as_array(array, "Each array") for array in arrays]
        lengths = {array.shape[:1] for array in self._arrays}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            raise BoatValueError(
                "The arrays must each have one row for every sample, but their shapes are "
                f"{[array.shape for array in self._arrays]}."
            )
        self._samples = len(self._arrays[0])
        self._count = math.ceil(self._samples / checks.count("The batch size", size, 1))
        self._seed, self._passes = checks.count("seed", seed), 0

    def __len__(self) -> int:
        return self._count

    def rewind(self) -> None:
        """Make the next pass the first again, as the first ``fit`` of a run does."""
        self._passes = 0

    def __iter__(self) -> Iterator[tuple[np.ndarray, ...]]:
        if self._count == 1:
            return iter([tuple(self._arrays)])
        self._passes += 1
        order = np.random.default_rng([self._seed, self._passes]).permutation(self._samples)
        table = np.resize(order, (self._count, math.ceil(self._samples / self._count)))
        return (tuple(array[rows] for array in self._arrays) for rows in table)


def columns(data: Any, name: str) -> list[np.ndarray]:
    """``(inputs, targets)`` as arrays, from two arrays or from one pass over batches of them."""
    if isinstance(data, tuple | list) and any(map(is_data, data)):
        batches = [data]
    elif is_data(data):
        batches = [(data,)]
    else:
        check_data(name, data)
        batches = list(one_pass(data))
    if not batches or not all(isinstance(b, tuple | list) and len(b) == 2 for b in batches):
        raise BoatTypeError(f"`{name}` must be (inputs, labels), or batches of such pairs.")
    parts = [[as_array(part, name) for part in column] for column in zip(*batches, strict=True)]
    if len(batches) > 1 and not all(labels.ndim for labels in parts[1]):
        raise BoatValueError(f"`{name}` yields single samples. Batch it, as with `.batch(256)`.")
    return [column[0] if len(column) == 1 else np.concatenate(column) for column in parts]
