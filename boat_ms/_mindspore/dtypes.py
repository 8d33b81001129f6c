"""Conversions between MindSpore's and NumPy's element types."""

from typing import Any

import mindspore as ms
import ml_dtypes
import numpy as np
from mindspore.ops._utils.arg_handler import dtype_to_type_id

from boat_ms.errors import UnsupportedOperationError

_NAMES = [f"float{n}" for n in (16, 32, 64)]
_NAMES += [f"{sign}int{n}" for sign in ("", "u") for n in (8, 16, 32, 64)]
_TO_MINDSPORE = {np.dtype(name): getattr(ms, name) for name in _NAMES} | {np.dtype(bool): ms.bool_}
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_TO_MINDSPORE[_BFLOAT16] = ms.bfloat16
_TO_NUMPY = {value: key for key, value in _TO_MINDSPORE.items()}
_BY_NUMBER = {dtype_to_type_id("Cast", "dtype", key): value for key, value in _TO_NUMPY.items()}


def from_number(number: Any) -> np.dtype:
    """The type that a kernel's argument names, usually by a number."""
    return _BY_NUMBER[number] if number in _BY_NUMBER else to_numpy(number)


def array(tensor: ms.Tensor) -> np.ndarray:
    """``asnumpy``, with ml_dtypes' bfloat16 in place of MindSpore's own, which can do little."""
    values: np.ndarray = tensor.asnumpy()
    return values.view(_BFLOAT16) if values.dtype.kind == "V" else values


def to_mindspore(dtype: np.dtype) -> Any:
    return _TO_MINDSPORE[dtype]


def to_numpy(dtype: Any) -> np.dtype:
    try:
        return _TO_NUMPY[dtype]
    except KeyError:
        raise UnsupportedOperationError(
            f"Tensors of type {dtype} cannot be differentiated twice. Use float32."
        ) from None
