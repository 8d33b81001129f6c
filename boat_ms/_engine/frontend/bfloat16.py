"""The CPU has almost no kernels for bfloat16, so there they compute in float32 and round."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import Tensor

from boat_ms._mindspore import dispatch
from boat_ms._support import tree

_PRIMITIVES = """
    MatMul MatMulExt BatchMatMul BatchMatMulExt Dense BiasAdd Conv2D Conv3D Conv2DTranspose
    Add AddExt Sub SubExt Mul Muls Div RealDiv Neg Pow Square Sqrt Rsqrt Reciprocal Abs Exp Log
    Sin Cos Erf Tanh Sigmoid ReLU ReLU6 GeLU FastGeLU SiLU HSwish Elu Softplus Softmax LogSoftmax
    Maximum Minimum Select MaskedFill ClampScalar Greater GreaterEqual Less LessEqual Equal NotEqual
    ReduceSum ReduceMean ReduceMax ReduceMin SumExt MeanExt ArgMaxWithValue Argmax CumSum
    LayerNorm GroupNorm MaxPool MaxPoolWithArgmaxV2 AvgPool AdaptiveAvgPool2D
    Gather GatherD Concat Stack Split StridedSlice Slice Tile PadV3 Tril Triu OnesLike ZerosLike
"""
#: These choose their primitive in C++.
_OVERLOADS = """
    add sub mul div pow matmul mm neg abs square sqrt rsqrt exp log sin cos tanh sigmoid sum mean
    max min argmax clamp where masked_fill gather tile eq
    __add__ __sub__ __mul__ __truediv__ __pow__
"""


def _on_cpu() -> bool:
    return bool(ms.get_context("device_target") == "CPU")


def _in_float32(original: Callable[..., Any], *args: Any) -> Any:
    """Automatic casts happen within each operation, out of reach, so these go to float32."""
    return original(*(map(dispatch.float32_for_bfloat16, args) if _on_cpu() else args))


def _widened(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    types = {x.dtype for x in tree.leaves((args, kwargs), Tensor)}
    if ms.bfloat16 not in types or not _on_cpu():
        return original(*args, **kwargs)

    def converted(value: Any, source: Any, target: Any) -> Any:
        return tree.map(lambda x: x.astype(target) if x.dtype == source else x, value, Tensor)

    args, kwargs = converted((args, kwargs), ms.bfloat16, ms.float32)
    result = original(*args, **kwargs)
    asked = any(x is ms.float32 for x in (*args, *kwargs.values()))
    promoted = asked or types & {ms.float16, ms.float32}
    return result if promoted else converted(result, ms.float32, ms.bfloat16)


def _filled(original: Callable[..., Any], op: Any, size: Any, type: Any = None) -> Any:
    if type != ms.bfloat16 or not _on_cpu():
        return original(op, size, type)
    return original(op, size, ms.float32).astype(type)


_PLACES = [(kind, "__call__") for kind in dispatch.callables(_PRIMITIVES)]
_PLACES += filter(None, map(dispatch.overload, _OVERLOADS.split()))
_PLACES += [(Tensor, name) for name in _OVERLOADS.split() if hasattr(Tensor, name)]
#: To be applied around the substitutes, which then see float32 too.
PATCHES: dict[dispatch.Place, Callable[..., Any]] = dict.fromkeys(_PLACES, _widened)
PATCHES |= dict.fromkeys(dispatch.AUTOCASTS, _in_float32)
PATCHES |= {(kind, "__call__"): _filled for kind in (ms.ops.Zeros, ms.ops.Ones)}
