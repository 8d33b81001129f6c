"""Label noise, for trying out methods that find it."""

from __future__ import annotations

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from boat_ms._support import checks
from boat_ms.datasets._checks import as_array
from boat_ms.errors import BoatValueError

__all__ = ["corrupt_labels"]


def corrupt_labels(
    labels: ArrayLike, fraction: float, *, classes: int | None = None, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Make exactly ``round(fraction * len(labels))`` labels wrong.

    Each chosen label moves to one of the other classes, with equal probability.

    Args:
        labels: Class numbers from 0. They are not changed.
        fraction: The share to corrupt, from 0 to 1.
        classes: The number of classes. By default, one more than the greatest label.
        seed: The seed of the choice.

    Returns:
        The noisy labels, in the same dtype, and a boolean mask of those that are wrong.

    Example:
        >>> from boat_ms.datasets import corrupt_labels
        >>> noisy, wrong = corrupt_labels([0, 1, 2, 3], 0.5)
        >>> int(wrong.sum())
        2
    """
    noisy = as_array(labels, "labels").copy()
    if noisy.ndim != 1 or noisy.dtype.kind not in "iu" or not noisy.size or noisy.min() < 0:
        raise BoatValueError(
            "labels must be a non-empty vector of integers from 0, "
            f"got {noisy.dtype} of shape {noisy.shape}."
        )
    if not isinstance(fraction, Real) or not 0 <= float(fraction) <= 1:
        raise BoatValueError(f"fraction must be a number from 0 to 1, got {fraction!r}.")
    seen = int(noisy.max()) + 1
    classes = seen if classes is None else checks.count("classes", classes, seen)
    if classes - 1 > np.iinfo(noisy.dtype).max:
        raise BoatValueError(f"{noisy.dtype} cannot hold {classes} classes. Use int32 labels.")
    count = round(float(fraction) * len(noisy))
    if count and classes < 2:
        raise BoatValueError("With one class no label can be wrong. Give classes=2 or more.")
    rng = np.random.default_rng(checks.count("seed", seed))
    wrong = rng.permutation(len(noisy)) < count
    noisy[wrong] = (noisy[wrong].astype(np.int64) + rng.integers(1, classes, count)) % classes
    return noisy, wrong
