"""Argument checks shared by the loaders and samplers."""

from typing import Any

import numpy as np

from boat_ms.errors import BoatValueError

__all__ = ["as_array"]


def as_array(values: Any, name: str) -> np.ndarray:
    """A Tensor, an array or nested lists as an array."""
    try:
        return np.asarray(values.asnumpy() if hasattr(values, "asnumpy") else values)
    except ValueError as error:
        raise BoatValueError(f"{name} must be an array with rows of equal length.") from error
