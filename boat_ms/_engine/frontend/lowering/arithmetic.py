"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from boat_ms._engine.frontend.lowering.registry import Call, directly, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import BOOL, Node, is_float


def _logical(function: Any) -> Any:
    return lambda *args: function(*(p.cast(x, BOOL) for x in p.align(*args)))


def _bitwise(function: Any) -> Any:
    def lowering(a: Any, b: Any) -> Any:
        a, b = p.align(a, b)
        if a.dtype != BOOL:
            raise NotImplementedError
        return function(a, b)

    return lowering


def _xor(a: Node, b: Node) -> Node:
    return ~p.equal(a, b)


def _clamp(x: Node, low: Any = None, high: Any = None) -> Node:
    """The bounds themselves count as inside."""
    x = x if low is None else p.where(x < low, low, x)
    return x if high is None else p.where(x > high, high, x)


def _log(x: Node) -> Node:
    """MindSpore spells softplus and log-sigmoid with ``exp``, which overflows: undo that."""
    if x.op.name == "Sigmoid":
        return -p.softplus(-x.args[0])
    if x.op.name == "Add":
        for one, other in x.args, x.args[::-1]:
            if p.scalar_of(one) == 1 and other.op.name == "Exp":
                return p.softplus(other.args[0])
    if x.op.name == "RealDiv" and p.scalar_of(x.args[0]) == 1:
        return -_log(x.args[1])
    return p.log(x)


def _trunc(x: Node) -> Node:
    return p.sign(x) * p.floor(p.absolute(x)) if x.is_float else x


def _rounded_quotient(a: Any, b: Any, rounding: Callable[[Node], Node]) -> Node:
    """In double precision for floats, or a large quotient would be rounded to a wrong integer."""
    a, b = p.align(a, b)
    if a.is_float:
        return rounding(p.quotient(p.cast(a, np.float64), p.cast(b, np.float64)))
    if rounding is p.floor:
        return p.floor_div(a, b)
    return p.sign(a) * p.sign(b) * p.floor_div(p.absolute(a), p.absolute(b))


def _remainder(a: Any, b: Any, rounding: Callable[[Node], Node]) -> Node:
    a, b = p.align(a, b)
    return p.cast(a - b * _rounded_quotient(a, b, rounding), a.dtype)


def _divide(a: Any, b: Any, mode: int | None = None) -> Node:
    """``mode`` is 1 to round towards zero, and 2 to round down."""
    a, b = p.align(a, b)
    if mode is None or (mode == 1 and a.is_float):
        return _trunc(p.quotient(a, b)) if mode else p.quotient(a, b)
    return p.cast(_rounded_quotient(a, b, _trunc if mode == 1 else p.floor), a.dtype)


def _less(a: Any, b: Any) -> Node:
    """Only in this comparison does a Python integer not wrap around to the Tensor's type."""
    if isinstance(a, Node) and a.dtype.kind in "iu" and isinstance(b, int):
        a = a if np.iinfo(a.dtype).min <= b <= np.iinfo(a.dtype).max else p.cast(a, np.int64)
    return p.greater(b, a)


def _round(x: Node, decimals: int = 0) -> Node:
    """Halves go to the even neighbour."""
    if decimals:
        return p.quotient(_round(x * 10.0**decimals), 10.0**decimals)
    if not x.is_float:
        return x
    low = p.floor(x)
    odd = low - 2 * p.floor(low * 0.5) > 0
    return low + p.cast((x - low > 0.5) | (p.equal(x - low, 0.5) & odd), x.dtype)


def _asinh(x: Node) -> Node:
    side = p.cast(x >= 0, x.dtype) * 2 - 1  # not `sign`, whose zero would lose the slope at 0
    size = x * side
    return side * p.log1p(size + size * (size / (1 + p.sqrt(1 + size * size))))


def _unless_zero(guard: Any, function: Any, a: Any, b: Any) -> Node:
    """``function(a, b)``, or zero where ``guard`` is, with no NaN in any derivative."""
    guard, a, b = p.align(guard, a, b)
    zero = p.equal(guard, 0)
    return p.where(zero, 0, function(a, p.where(zero, 1, b)))


def _nan_to_num(x: Node, nan: Any = None, high: Any = None, low: Any = None) -> Node:
    if not x.is_float:
        return x
    most = float(ml_dtypes.finfo(x.dtype).max)
    x = p.where(p.equal(x, x), x, nan or 0.0)
    x = p.where(p.equal(x, math.inf), most if high is None else high, x)
    return p.where(p.equal(x, -math.inf), -most if low is None else low, x)


def _is_close(a: Node, b: Node, rtol: float, atol: float, equal_nan: bool) -> Node:
    near = (p.absolute(a - b) <= atol + rtol * p.absolute(b)) & (p.absolute(a - b) < math.inf)
    close = near | p.equal(a, b)
    return close | (~p.equal(a, a) & ~p.equal(b, b)) if equal_nan else close


directly(
    {
        "Add": p.add,
        "AddExt AddScalar": lambda a, b, alpha=1: p.add(a, b if alpha == 1 else b * alpha),
        "AddN": lambda terms: functools.reduce(p.add, terms),
        "Addcmul": lambda x, a, b, value: x + a * b * value,
        "Addcdiv": lambda x, a, b, value: x + a / b * value,
        "Lerp LerpScalar": lambda start, end, weight: start + (end - start) * weight,
        "Sub": p.sub,
        "SubExt SubScalar": lambda a, b, alpha=1: p.sub(a, b if alpha == 1 else b * alpha),
        "SquaredDifference": lambda a, b: p.power(a - b, 2),
        "Mul Muls": p.mul,
        "DivMod DivMods": _divide,
        "DivNoNan": lambda a, b: _unless_zero(b, p.quotient, a, b),
        "Xlogy": lambda a, b: a * p.log(p.where(p.equal(a, 0) & (b <= 0), 1, b)),
        "FloorDiv": lambda a, b: _divide(a, b, 2),
        "FloorMod": lambda a, b: _remainder(a, b, p.floor),
        "Mod": lambda a, b: _remainder(a, b, _trunc),
        "Pow PowTensorScalar PowScalarTensor": p.power,
        "Neg": p.neg,
        "Abs": p.absolute,
        "Square": lambda x: x * x,
        "Sqrt": p.sqrt,
        "Rsqrt": lambda x: 1 / p.sqrt(x),
        "Hypot": lambda a, b: p.sqrt(a * a + b * b),
        "Reciprocal Inv": lambda x: 1 / x,
        "Exp": p.exp,
        "Expm1": p.expm1,
        "Log": _log,
        "Log1p": lambda x: p.softplus(x.args[0]) if x.op.name == "Exp" else p.log1p(x),
        "Sin": p.sin,
        "Cos": p.cos,
        "Tan": lambda x: p.sin(x) / p.cos(x),
        "Asin": p.asin,
        "ACos": p.acos,
        "Atan": p.atan,
        "Sinh": lambda x: 0.5 * (p.expm1(x) - p.expm1(-x)),
        "Cosh": lambda x: 0.5 * (p.exp(x) + p.exp(-x)),
        "Asinh": _asinh,
        "Acosh": lambda x: p.log(x + p.sqrt((x - 1) * (x + 1))),
        "Atanh": lambda x: 0.5 * (p.log1p(x) - p.log1p(-x)),
        "Erf": p.erf,
        "Sign": p.sign,
        "Floor": p.floor,
        "Ceil": lambda x: -p.floor(-x),
        "Trunc": _trunc,
        "Round": _round,
        "Maximum": p.maximum,
        "Minimum": p.minimum,
        "ClampScalar ClampTensor": _clamp,
        "Select": p.where,
        "MaskedFill MaskedFillScalar": lambda x, mask, value: p.where(mask, value, x),
        "NanToNum": _nan_to_num,
        "IsNan": lambda x: ~p.equal(x, x),
        "IsInf": lambda x: p.equal(p.absolute(x), math.inf),
        "IsFinite": lambda x: p.absolute(x) < math.inf,
        "IsClose": _is_close,
        "Greater": p.greater,
        "GreaterEqual GreaterEqualScalar": p.greater_equal,
        "Less LessScalar": _less,
        "LessEqual": lambda a, b: p.greater_equal(b, a),
        "Equal EqScalar": p.equal,
        "NotEqual NeScalar": lambda a, b: ~p.equal(a, b),
        "LogicalAnd": _logical(p.logical_and),
        "LogicalOr": _logical(p.logical_or),
        "LogicalNot": _logical(p.logical_not),
        "LogicalXor": _logical(_xor),
        "BitwiseAnd": _bitwise(p.logical_and),
        "BitwiseOr": _bitwise(p.logical_or),
        "BitwiseXor": _bitwise(_xor),
        "StopGradient": p.stop_gradient,
    }
)


@lowers("Div", "Divs", "RealDiv")
def _div(call: Call, a: Any, b: Any) -> Node:
    return _divide(a, b, None if is_float(call.dtype) else 1)
