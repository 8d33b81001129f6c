"""In-place operations, as the plain operation and a write.

On the CPU their kernels are missing, or write nothing. On any device, a write must be seen before
it happens: to refuse one to a Parameter, and to record what a constant held.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, mint, ops

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._mindspore import dispatch
from boat_ms.errors import BoatValueError

Function = Callable[..., Tensor]


def write(x: Tensor, value: Tensor) -> Tensor:
    if value.shape != x.shape:
        raise BoatValueError(f"A result of shape {value.shape} cannot be written to {x.shape}.")
    # On the CPU, `copy_` and an ellipsis both cut a view from its base.
    x[slice(None) if x.ndim else ...] = value.astype(x.dtype)
    return x


def _updated(function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # The eager tape may keep the operation's arguments, so it gets copies of what is overwritten.
    old = x.clone()
    return write(x, function(old, *(old if arg is x else arg for arg in args), **kwargs))


def _fill(x: Tensor, value: Any) -> Tensor:
    return mint.full_like(x, value)


def _assigned(x: Tensor, key: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    key = tuple(key) if isinstance(key, tuple | list) else key
    if not accumulate:
        x[key] = values
        return x
    places = Tensor(np.arange(x.size, dtype=np.int32).reshape(x.shape))[key]
    added = ops.unsorted_segment_sum(values.broadcast_to(places.shape), places, x.size)
    return x + added.reshape(x.shape)


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = _assigned(x.reshape(-1), index.reshape(-1), source.reshape(-1), accumulate)
    return flat.reshape(x.shape)


def _index_copy(x: Tensor, dim: int, index: Tensor, tensor: Tensor) -> Tensor:
    return _assigned(x, (*[slice(None)] * range(x.ndim)[dim], index), tensor)


def _fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    np.fill_diagonal(diagonal := np.zeros(x.shape, bool), True, wrap)
    return ops.where(Tensor(diagonal), _fill(x, fill_value), x)


def _scatter(
    x: Tensor, dim: int, index: Tensor, src: Any = None, reduce: Any = None, *, value: Any = None
) -> Tensor:
    src = value if src is None else src
    src = src if isinstance(src, Tensor) else mint.full(index.shape, src, dtype=x.dtype)
    src = src[tuple(map(slice, index.shape))]
    if reduce in (None, "none"):
        return mint.scatter(x, dim, index, src)
    if reduce != "add":
        raise NotImplementedError(f"scatter_ with reduce={reduce!r} has no rule.")
    return mint.scatter_add(x, dim, index, src)


def _plain(name: str) -> Function:
    return lambda *args, **kwargs: dispatch.primitive(name)()(*args, **kwargs)


#: The function behind each Tensor method, and behind each primitive less its "Inplace".
IN_PLACE: dict[str, Function] = {
    "add_ AddExt AddsExt": lambda x, other, alpha=1: mint.add(x, other, alpha=alpha),
    "sub_ SubExt SubScalar": lambda x, other, alpha=1: mint.sub(x, other, alpha=alpha),
    "mul_ Mul Muls": lambda x, other: x * other,
    "div_ Div Divs DivMod DivMods": lambda x, other, rounding_mode=None: mint.div(
        x, other, rounding_mode=rounding_mode
    ),
    "floor_divide_ FloorDivide FloorDivides": lambda x, other: x // other,
    "remainder_ RemainderTensorScalar RemainderTensorTensor": lambda x, other: x % other,
    "exp_ Exp": mint.exp,
    "log_ Log": mint.log,
    "sigmoid_ Sigmoid": mint.sigmoid,
    "Tanh": mint.tanh,
    "Floor": mint.floor,
    "Sign": mint.sign,
    "ReLU": ops.relu,
    "SiLU": ops.silu,
    "Elu": mint.nn.functional.elu,
    "Erfinv": _plain("Erfinv"),
    "Hardtanh": _plain("Hardtanh"),
    "Threshold": _plain("Threshold"),
    "ClampScalar ClampTensor": mint.clamp,
    "Addmm": _plain("Addmm"),
    "Addr": lambda x, a, b, beta=1, alpha=1: x * beta + mint.outer(a, b) * alpha,
    "fill_ FillScalar FillTensor": _fill,
    "Zero": mint.zeros_like,
    "fill_diagonal_ FillDiagonal": _fill_diagonal,
    "masked_fill_ MaskedFillScalar MaskedFillTensor": lambda x, mask, value: x.masked_fill(
        mask, value
    ),
    "masked_scatter_ MaskedScatter": _plain("MaskedScatter"),
    "index_fill_ IndexFillScalar IndexFillTensor": _plain("IndexFillScalar"),
    "IndexAddExt": _plain("IndexAddExt"),
    "index_copy_ IndexCopy": _index_copy,
    "IndexPut": _assigned,
    "put_ Put": _put,
    "scatter_ ScatterSrc ScatterSrcReduce ScatterValue ScatterValueReduce": _scatter,
    "ScatterAdd": _plain("ScatterAddExt"),
}


def _method(function: Function, box: Sandbox, original: Original, *args: Any, **kwargs: Any) -> Any:
    return _updated(function, *args, **kwargs)


def _primitive(
    function: Function, box: Sandbox, original: Original, op: Any, *args: Any, **kwargs: Any
) -> Any:
    return _updated(function, *args, **kwargs)


def _augmented(name: str, box: Sandbox, original: Original, x: Tensor, other: Any) -> Any:
    """``x += y`` writes to ``x`` on Ascend. Elsewhere it makes a new Tensor."""
    if not dispatch.on_ascend():
        return original(x, other)
    # A Cell then stores a new value in its Parameter, which is allowed for a metric.
    new = getattr(operator, name)
    return new(x, other) if isinstance(x, ms.Parameter) else _updated(new, x, other)


for _names, _function in IN_PLACE.items():
    for _name in _names.split():
        if not _name.endswith("_"):
            _kinds = dispatch.primitives(f"Inplace{_name}")
            substitutes(*_kinds, missing=True)(functools.partial(_primitive, _function))
        elif hasattr(Tensor, _name):
            substitutes(Tensor, method=_name, missing=True)(functools.partial(_method, _function))
for _name in "add", "sub", "mul", "truediv", "floordiv", "mod":
    substitutes(Tensor, method=f"__i{_name}__")(functools.partial(_augmented, _name))
