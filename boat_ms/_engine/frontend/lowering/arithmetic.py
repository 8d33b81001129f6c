"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from boat_ms._engine.frontend.lowering.registry import Call, aliases, directly, lowers
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import BOOL, INDEX, Node, is_float
from boat_ms._mindspore.releases import LESS_WRAPS


def _logical(function: Any) -> Any:
    return lambda *args: function(*(p.cast(x, BOOL) for x in p.align(*args)))


def _bit_xor(a: Any, b: Any) -> Node:
    a, b = p.align(a, b)
    return _xor(a, b) if a.dtype == BOOL else a ^ b


def _bit_or(a: Any, b: Any) -> Node:
    a, b = p.align(a, b)
    return a | b if a.dtype == BOOL else a ^ b ^ (a & b)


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
    if isinstance(a, Node) and a.dtype.kind in "iu" and isinstance(b, int) and not LESS_WRAPS:
        a = a if np.iinfo(a.dtype).min <= b <= np.iinfo(a.dtype).max else p.cast(a, np.int64)
    return p.greater(b, a)


def _round(x: Node, decimals: int = 0) -> Node:
    """Halves go to the even neighbour."""
    if decimals:
        return p.quotient(_round(x * 10.0**decimals), 10.0**decimals)
    return p.round_to_even(x) if x.is_float else x


def _asinh(x: Node) -> Node:
    side = p.cast(x >= 0, x.dtype) * 2 - 1  # not `sign`, whose zero would lose the slope at 0
    size = x * side
    return side * p.log1p(size + size * (size / (1 + p.sqrt(1 + size * size))))


def _atan2(y: Any, x: Any) -> Node:
    """From the smaller of the two ratios, so that no derivative meets a division by zero."""
    y, x = p.align(y, x, floating=True)
    steep = p.absolute(y) > p.absolute(x)
    top, bottom = p.where(steep, -x, y), p.where(steep, y, x)
    turns = p.where(steep, p.full((), 0.5, y.dtype), p.cast(x < 0, y.dtype))
    ratio = p.quotient(top, p.where(p.equal(bottom, 0), 1, bottom))
    return p.atan(ratio) + p.where(y < 0, -turns, turns) * math.pi


def _log_add_exp(a: Any, b: Any) -> Node:
    a, b = p.align(a, b, floating=True)
    larger, smaller = p.where(a > b, a, b), p.where(a > b, b, a)
    return larger + p.softplus(p.where(p.absolute(larger) < math.inf, smaller - larger, 0))


def _sinc(x: Node) -> Node:
    angle = x * math.pi
    small, square = p.absolute(angle) < 0.25, angle * angle
    safe = p.where(small, 1, angle)
    return p.where(
        small, 1 - square / 6 * (1 - square / 20 * (1 - square / 42)), p.sin(safe) / safe
    )


def _unless_zero(guard: Any, function: Any, a: Any, b: Any) -> Node:
    """``function(a, b)``, or zero where ``guard`` is, with no NaN in any derivative."""
    guard, a, b = p.align(guard, a, b)
    zero = p.equal(guard, 0)
    return p.where(zero, 0, function(a, p.where(zero, 1, b)))


def _x_log_y(a: Any, b: Any) -> Node:
    a, b = p.align(a, b, floating=True)
    return a * p.log(p.where(p.equal(a, 0) & (b <= 0), 1, b))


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
        "AddExt": lambda a, b, alpha=1: p.add(a, b if alpha == 1 else b * alpha),
        "AddN": lambda terms: functools.reduce(p.add, terms),
        "Addcmul": lambda x, a, b, value: x + a * b * value,
        "Addcdiv": lambda x, a, b, value: x + a / b * value,
        "Lerp": lambda start, end, weight: start + (end - start) * weight,
        "Sub": p.sub,
        "SubExt": lambda a, b, alpha=1: p.sub(a, b if alpha == 1 else b * alpha),
        "SquaredDifference": lambda a, b: p.power(a - b, 2),
        "Mul Muls": p.mul,
        "DivMod Divs": _divide,
        "DivNoNan": lambda a, b: _unless_zero(b, p.quotient, a, b),
        "Xlogy": _x_log_y,
        "FloorDiv": lambda a, b: _divide(a, b, 2),
        "FloorMod": lambda a, b: _remainder(a, b, p.floor),
        "Mod": lambda a, b: _remainder(a, b, _trunc),
        "Pow": p.power,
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
        "Atan2": _atan2,
        "Sinc": _sinc,
        "Erf": p.erf,
        "Erfc": lambda x: 1 - p.erf(x),
        "Sign": p.sign,
        "Floor": p.floor,
        "Ceil": lambda x: -p.floor(-x),
        "Trunc": _trunc,
        "Round": _round,
        "Maximum": p.maximum,
        "Minimum": p.minimum,
        "ClampScalar ClampTensor": _clamp,
        "Select": p.where,
        "MaskedFill": lambda x, mask, value: p.where(mask, value, x),
        "NanToNum": _nan_to_num,
        "IsNan": lambda x: ~p.equal(x, x),
        "IsInf": lambda x: p.equal(p.absolute(x), math.inf),
        "IsFinite": lambda x: p.absolute(x) < math.inf,
        "IsClose": _is_close,
        "Greater": p.greater,
        "GreaterEqual": p.greater_equal,
        "Less": _less,
        "LessEqual": lambda a, b: p.greater_equal(b, a),
        "Equal EqScalar": p.equal,
        "NotEqual": lambda a, b: ~p.equal(a, b),
        "LogicalAnd": _logical(p.logical_and),
        "LogicalOr": _logical(p.logical_or),
        "LogicalNot": _logical(p.logical_not),
        "LogicalXor": _logical(_xor),
        "BitwiseAnd": lambda a, b: a & b,
        "BitwiseOr": _bit_or,
        "BitwiseXor": _bit_xor,
        "StopGradient": p.stop_gradient,
    }
)
directly(
    {
        "Exp2": lambda x: p.power(2.0, x),
        "Log2": lambda x: p.log(x) / math.log(2),
        "Log10": lambda x: p.log(x) / math.log(10),
        "LogAddExp": _log_add_exp,
        "LogAddExp2": lambda a, b: _log_add_exp(a * math.log(2), b * math.log(2)) / math.log(2),
        "Frac": lambda x: x - _trunc(x),
        "IsNegInf": lambda x: p.equal(x, -math.inf),
        "BitwiseNot": lambda x: ~x if x.dtype == BOOL else -1 - x,
        "EqualExt": lambda a, b: (
            p.equal(p.total(p.cast(~p.equal(a, b), INDEX), keep=False), 0)
            if a.shape == b.shape
            else p.full((), False, BOOL)
        ),
    },
    kernel=False,
)
aliases(
    ACos="AcosExt",
    Acosh="AcoshExt",
    AddExt="AddScalar",
    Addcdiv="AddcdivExt",
    Addcmul="AddcmulExt",
    Asin="AsinExt",
    Asinh="AsinhExt",
    Atan="AtanExt",
    Atan2="Atan2Ext",
    BitwiseAnd="BitwiseAndScalar BitwiseAndTensor",
    BitwiseOr="BitwiseOrScalar BitwiseOrTensor",
    BitwiseXor="BitwiseXorScalar BitwiseXorTensor",
    DivMod="DivMods",
    FloorDiv="FloorDivScalar",
    FloorMod="RemainderTensorTensor RemainderTensorScalar RemainderScalarTensor",
    GreaterEqual="GreaterEqualScalar",
    Lerp="LerpScalar",
    Less="LessScalar",
    MaskedFill="MaskedFillScalar",
    Mod="FmodScalar FmodTensor",
    NotEqual="NeScalar",
    Pow="PowTensorScalar PowScalarTensor",
    Select="SelectV2",
    SubExt="SubScalar",
    Xlogy="XLogYScalarOther XLogYScalarSelf",
)


@lowers("Div", "RealDiv")
def _div(call: Call, a: Any, b: Any) -> Node:
    return _divide(a, b, None if is_float(call.dtype) else 1)
