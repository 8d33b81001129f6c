"""Functions and methods that choose their primitive in C++, where no substitute can be reached.

Each is restated as a call of the same primitive from Python, or gives ``NotImplemented`` for
arguments that the stock function can take.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mindspore import Tensor

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._mindspore import dispatch

Function = Callable[..., Any]


def _primitive(name: str) -> Function:
    return lambda *args, **kwargs: dispatch.primitive(name)()(*args, **kwargs)


def _convolution(rank: int) -> Function:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        name = f"Conv{rank}D{'Padding' if isinstance(padding, str) else 'Ext'}"
        return _primitive(name)(input, weight, bias, stride, padding, dilation, groups)

    return convolve


def _sequence(args: Any) -> Any:
    """Arguments that may be given one by one, or as one list."""
    return _sequence(args[0]) if len(args) == 1 and isinstance(args[0], tuple | list) else args


def _by_kind(scalar: str, tensor: str) -> Function:
    return lambda input, other: _primitive(tensor if isinstance(other, Tensor) else scalar)(
        input, other
    )


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    name = "DivMod" if isinstance(other, Tensor) and isinstance(input, Tensor) else "DivMods"
    return _primitive(name)(input, other, rounding_mode)


def _where(*args: Any, **kwargs: Any) -> Any:
    return _primitive("NonZeroExt")(*args) if len(args) == 1 and not kwargs else NotImplemented


def _dot(x: Tensor, other: Tensor) -> Any:
    return _primitive("Dot")(x, other) if x.ndim == 1 else NotImplemented


def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Any:
    """Before MindSpore 2.9, the CPU's kernel takes no number of another kind than the Tensor's."""
    if isinstance(value, Tensor) or not x.is_floating_point() or isinstance(value, float):
        return NotImplemented
    return x.masked_fill(mask, float(value))


def _unless_older(name: str) -> Function:
    """These methods also have an older form, which starts with the indices and runs anywhere."""

    def call(*args: Any, **kwargs: Any) -> Any:
        older = isinstance(args[1], Tensor) if len(args) > 1 else "indices" in kwargs
        return NotImplemented if older else _primitive(name)(*args, **kwargs)

    return call


def _x_log_y(input: Any, other: Any) -> Any:
    if not isinstance(input, Tensor):
        return _primitive("XLogYScalarSelf")(input, other)
    return _by_kind("XLogYScalarOther", "Xlogy")(input, other)


#: Those that are a function and a method alike.
_BOTH: dict[str, Function] = {
    "addcdiv": _primitive("AddcdivExt"),
    "bitwise_not": _primitive("BitwiseNot"),
    "div": _divide,
    "floor_divide": _by_kind("FloorDivScalar", "FloorDiv"),
    "index_add": _unless_older("IndexAddExt"),
    "kthvalue": _primitive("Kthvalue"),
}
_FUNCTIONS: dict[str, Function] = {
    **_BOTH,
    "bernoulli_": _primitive("InplaceBernoulliTensor"),
    "where": _where,
    "xlogy": _x_log_y,
    **{f"conv{rank}d": _convolution(rank) for rank in (1, 2, 3)},
    "einsum": lambda equation, *operands: _primitive("EinsumExt")(equation, _sequence(operands)),
    "gelu": _primitive("GeluExt"),
    "pixel_shuffle": _primitive("PixelShuffle"),
}
_METHODS: dict[str, Function] = {
    **_BOTH,
    "clone": _primitive("Clone"),
    "dot": _dot,
    "masked_fill": _masked_fill,
    "scatter_add": _unless_older("ScatterAddExt"),
    "new_full": _primitive("NewFull"),
    "repeat": lambda x, *counts, repeats=None: _primitive("Repeat")(
        x, repeats or _sequence(counts)
    ),
}


def _call(function: Function, box: Sandbox, original: Original, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result


for _name, _function in _FUNCTIONS.items():
    if _place := dispatch.overload(_name):
        substitutes(_place[0], method=_place[1], missing=True)(functools.partial(_call, _function))
for _name, _function in _METHODS.items():
    if hasattr(Tensor, _name):
        substitutes(Tensor, method=_name, missing=True)(functools.partial(_call, _function))
