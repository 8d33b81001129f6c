"""The C expression of each elementwise primitive, on the vectors of ``vector.h``."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

#: {T} is the type of the last argument.
_ANY_TYPE = {
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "RealDiv": "{0} / {1}",
    "Select": "SELECT({0}, {1}, {2})",
    "ReluGrad": "BLEND({1} > 0, {0}, (v_{T}){{0}})",
    "Maximum": "BLEND(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "Minimum": "BLEND(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "Sign": "BLEND({0} > 0, SPLAT({T}, 1), BLEND({0} < 0, SPLAT({T}, -1), {0}))",
    "Greater": "TRUTH({0} > {1})",
    "GreaterEqual": "TRUTH({0} >= {1})",
    "Equal": "TRUTH({0} == {1})",
    "LogicalAnd": "TRUTH({0} != 0) & TRUTH({1} != 0)",
    "LogicalOr": "TRUTH({0} != 0) | TRUTH({1} != 0)",
    "LogicalNot": "TRUTH({0} == 0)",
    "BitwiseAnd": "{0} & {1}",
    "BitwiseXor": "{0} ^ {1}",
}
_BOOLEAN = {"LogicalAnd": "{0} & {1}", "LogicalOr": "{0} | {1}", "LogicalNot": "~{0}"}
_INTEGER = {
    "Floor": "{0}",
    "FloorDiv": "EACH({T}, LANES, integer_quotient({0}[l], {1}[l]))",
    "Pow": "EACH({T}, LANES, integer_power({0}[l], {1}[l]))",
    "RightShift": "BLEND(({1} & ~{top}) == 0, {0} >> ({1} & {top}), {0} >> {top} >> 1)",
}
_VECTORISED = ["Exp", "Expm1", "Log", "Log1p", "Sqrt", "Sin", "Cos", "Tanh", "Erf", "Floor"]
_REAL = {
    **{
        name: f"EACH({{T}}, {{n}}, __builtin_{name.lower()}({{0}}[l]))"
        for name in (*_VECTORISED, "Asin", "ACos", "Atan")
    },
    "Sigmoid": "EACH({T}, {n}, 1 / (1 + __builtin_exp(-{0}[l])))",
    "Softplus": "EACH({T}, {n}, real_softplus({0}[l]))",
    "Pow": "EACH({T}, {n}, __builtin_pow({0}[l], {1}[l]))",
    "FloorDiv": "EACH({T}, {n}, real_quotient({0}[l], {1}[l]))",
}
_FLOAT32 = {name: f"f->{name.lower()}({{0}})" for name in (*_VECTORISED, "Sigmoid", "Softplus")}

#: The operations that take about one instruction.
CHEAP = {*_ANY_TYPE, "Cast"} - {"RealDiv"}
NAMES = {*_ANY_TYPE, *_INTEGER, *_REAL, "Cast"}

_NAMES: dict[np.dtype, str] = {}  # NumPy is slow to name them


def name_of(dtype: np.dtype) -> str:
    return _NAMES.get(dtype) or _NAMES.setdefault(dtype, dtype.name)


def is_half(dtype: np.dtype) -> bool:
    return name_of(dtype) in ("float16", "bfloat16")


def in_register(dtype: np.dtype) -> str:
    """The type in which values are computed."""
    return "float32" if is_half(dtype) else "uint32" if dtype.kind == "b" else name_of(dtype)


def in_memory(dtype: np.dtype) -> str:
    return "uint16" if is_half(dtype) else "uint8" if dtype.kind == "b" else name_of(dtype)


def loaded(code: str, dtype: np.dtype) -> str:
    if is_half(dtype):
        return f"from_{name_of(dtype)}({code})"
    return f"CONVERT(int32, {code}) != 0" if dtype.kind == "b" else code


def stored(code: str, dtype: np.dtype) -> str:
    if is_half(dtype):
        return f"to_{name_of(dtype)}({code})"
    return f"CONVERT(uint8, {code} & 1)" if dtype.kind == "b" else code


def expression(name: str, args: Sequence[str], given: np.dtype, dtype: np.dtype, lanes: str) -> str:
    """``given`` is the type of the last argument. Only the first ``lanes`` need be computed."""
    kind = in_register(given)
    if name == "Cast" and dtype.kind == "b":
        return f"TRUTH({args[0]} != 0)"
    if name == "Cast":
        number = f"-(v_int32){args[0]}" if given.kind == "b" else args[0]
        code = f"CONVERT({in_register(dtype)}, {number})"
    elif name == "ReluGrad" and args[0] == args[1]:  # a ReLU, which keeps a NaN
        code = f"BLEND({args[0]} <= 0, (v_{kind}){{0}}, {args[0]})"
    else:
        own = {"b": _BOOLEAN, "i": _INTEGER, "u": _INTEGER}.get(given.kind, _REAL)
        template = (kind == "float32" and _FLOAT32.get(name)) or own.get(name) or _ANY_TYPE[name]
        code = template.format(*args, T=kind, n=lanes, top=8 * given.itemsize - 1)
    # Rounded at once, so that a value is the same whether or not it passes through memory.
    return loaded(stored(code, dtype), dtype) if is_half(dtype) else code
