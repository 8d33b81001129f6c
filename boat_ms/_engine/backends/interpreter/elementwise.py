"""NumPy's form of each operation that works entry by entry, by the operation's name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special


def _gate(x: Any, switch: Any, out: Any = None) -> Any:
    if x is switch:
        return np.maximum(x, 0, out, dtype=x.dtype)
    # A product of the bits has no branches, unlike `where`, and clears an infinity too.
    bits = f"i{x.itemsize}"
    return np.multiply(x.view(bits), switch > 0, None if out is None else out.view(bits)).view(
        x.dtype
    )


def _sigmoid(x: Any, out: Any = None) -> Any:
    return np.reciprocal(np.add(np.exp(np.negative(x, out), out), 1, out, dtype=x.dtype), out)


def _softplus(x: Any, out: Any = None) -> Any:
    return np.add(np.maximum(x, 0, dtype=x.dtype), np.log1p(np.exp(-np.abs(x))), out)


def _erf(x: Any, out: Any = None) -> Any:
    return special.erf(x, out).astype(x.dtype, copy=False)


def _power(x: Any, exponent: Any, out: Any = None) -> Any:
    if x.dtype.kind == "i":  # NumPy refuses an integer's negative powers
        return np.where((exponent < 0) & (abs(x) != 1), 0, x ** abs(exponent)).astype(x.dtype)
    return np.power(x, exponent, out)


#: Each takes operands that broadcast, and then optionally an array that it may write to.
IN_PLACE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Pow": _power,
    "Select": lambda condition, a, b, out=None: np.where(condition, a, b),
    "ReluGrad": _gate,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sqrt": np.sqrt,
    "Sin": np.sin,
    "Cos": np.cos,
    "Asin": np.arcsin,
    "ACos": np.arccos,
    "Atan": np.arctan,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Erf": _erf,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Sign": np.sign,
    "Floor": np.floor,
    "FloorDiv": np.floor_divide,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Equal": np.equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalNot": np.logical_not,
    "BitwiseXor": np.bitwise_xor,
    "BitwiseAnd": np.bitwise_and,
    "RightShift": np.right_shift,
}
