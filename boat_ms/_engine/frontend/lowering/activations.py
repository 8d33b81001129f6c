"""Activation functions. At a kink each takes the slope that MindSpore gives it."""

from __future__ import annotations

import math
from typing import Any

from boat_ms._engine.frontend.lowering.registry import Call, aliases, directly, lowers
from boat_ms._engine.frontend.lowering.shapes import per_channel, typed
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _elu(x: Node, alpha: float = 1.0, width: float = 1.0) -> Node:
    # x - relu(x) is never positive, so nothing overflows, and it keeps its slope at zero.
    return p.relu(x) + alpha * p.expm1((x - p.relu(x)) / width)


def _elu_from_below(x: Node, alpha: float) -> Node:
    """With the slope of the curved side at zero, as in PyTorch."""
    return p.where(x > 0, x, alpha * p.expm1(p.where(x > 0, 0, x)))


def _relu6(x: Node) -> Node:
    return p.relu(x) - p.gate(x, x - 6) + p.gate(6, x - 6)


def _hard_sigmoid(x: Node) -> Node:
    return p.where(x * x >= 9, p.cast(x > 0, x.dtype), x / 6 + 0.5)


def _hard_swish(x: Node) -> Node:
    ramp = x / 6 + 0.5  # unlike in the hard sigmoid, its ends belong to it
    return p.where(x * x > 9, p.relu(x), x * ramp)


def _gelu(x: Node) -> Node:
    # (1 + tanh(z)) / 2 is sigmoid(2 z).
    slope = 2 * math.sqrt(2 / math.pi)
    return x * p.sigmoid(x * (slope + 0.044715 * slope * (x * x)))


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return p.where(x * beta > threshold, x, p.softplus(x * beta) / beta)


def _prelu(x: Node, slope: Node) -> Node:
    slope = p.reshape(slope, ()) if slope.size == 1 else per_channel(slope, x)
    return p.relu(x) + slope * (x - p.relu(x))


def _glu(x: Node, axis: int) -> Node:
    value, switch = p.split(x, [x.shape[axis] // 2] * 2, axis)
    return value * p.sigmoid(switch)


directly(
    {
        "ReLU": p.relu,
        "ReLU6": _relu6,
        "PReLU": _prelu,
        "Elu": _elu,
        "CeLU": lambda x, alpha: _elu(x, alpha, alpha),
        "GeLU": _gelu,
        "FastGeLU": lambda x: x * p.sigmoid(1.702 * x),
        "SiLU": lambda x: x * p.sigmoid(x),
        "Mish": lambda x: x * p.tanh(p.softplus(x)),
        "Tanh": p.tanh,
        "Sigmoid": p.sigmoid,
        "HSigmoid": _hard_sigmoid,
        "HSwish": _hard_swish,
        "HShrink": lambda x, width: p.gate(x, p.absolute(x) - width),
        "SoftShrink": lambda x, width: p.relu(x - width) - p.relu(-width - x),
        "Softplus": p.softplus,
        "Softsign": lambda x: x / (1 + p.absolute(x)),
        "GLU": _glu,
    }
)
directly(
    {
        "SeLUExt": lambda x: _SELU_SCALE * _elu_from_below(x, _SELU_ALPHA),
        "SoftplusExt": _softplus,  # the CPU lacks only its gradient
        "EluExt": _elu_from_below,
        "LeakyReLUExt": lambda x, slope: p.where(x > 0, x, x * slope),
        "Hardtanh": lambda x, low, high: p.where(x <= low, low, p.where(x >= high, high, x)),
        "Threshold": lambda x, threshold, value: p.where(x <= threshold, value, x),
        "LogSigmoid": lambda x: [-p.softplus(-x), p.zeros_like(x)],  # the second is a workspace
        "GeluExt": lambda x, tanh: _gelu(x) if tanh else x * (0.5 + 0.5 * p.erf(x * 0.5**0.5)),
    },
    kernel=False,
)
aliases(Mish="MishExt")


@lowers("LogSoftmaxExt", kernel=False)
def _log_softmax(x: Node, axis: int | None, dtype: int | None) -> Node:
    axis = int(x.ndim not in (0, 1, 3)) if axis is None else axis
    return p.log_softmax(typed(x, dtype), axis) if x.ndim else x * 0


@lowers("Softmax", "LogSoftmax")
def _softmax(call: Call, x: Node, axis: Any) -> Node:
    (axis,) = axis if isinstance(axis, tuple | list) else (axis,)
    return (p.softmax if call.name == "Softmax" else p.log_softmax)(x, axis)
