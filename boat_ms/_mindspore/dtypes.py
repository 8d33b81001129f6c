"""Conversions between MindSpore's and NumPy's element types."""

from typing import Any

import mindspore as ms
import numpy as np

from boat_ms.errors import UnsupportedOperationError

_NAMES = [f"float{n}" for n in (16, 32, 64)]
_NAMES += [f"{sign}int{n}" for sign in ("", "u") for n in (8, 16, 32, 64)]
_TO_MINDSPORE = {np.dtype(name): getattr(ms, name) for name in _NAMES} | {np.dtype(bool): ms.bool_}
_TO_NUMPY = {value: key for key, value in _TO_MINDSPORE.items()}


def to_mindspore(dtype: np.dtype) -> Any:
    return _TO_MINDSPORE[dtype]


def to_numpy(dtype: Any) -> np.dtype:
    try:
        return _TO_NUMPY[dtype]
    except KeyError:
        raise UnsupportedOperationError(
            f"Tensors of type {dtype} cannot be differentiated twice. Use float32."
        ) from None
