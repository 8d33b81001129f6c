"""Accurate forms of the functions whose CPU kernels lose digits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import mindspore as ms

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Node, ordered, rebuild, rewrite


def _tanh(x: Node) -> Node:
    # The kernel is 1e-4 off near 5, as much as the slope there. Doubling the angle squares that.
    half = p.tanh(0.5 * x)
    return (half + half) / (1 + half * half)


def _expm1(x: Node) -> Node:
    half = p.tanh(0.5 * x)
    return p.where(x * x < 1, (half + half) / (1 - half), p.exp(x) - 1)


def _log1p(x: Node) -> Node:
    s = x / (2 + x)  # log(1 + x) is 2 atanh(s)
    square = s * s
    series = s * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))
    return p.where(square < 0.02, series, p.log(1 + x))


def _softplus(x: Node) -> Node:
    return p.maximum(x, 0) + _log1p(p.exp(p.minimum(x, -x)))


_FORMS: dict[str, Callable[[Node], Node]] = {
    "Tanh": _tanh,
    "Expm1": _expm1,
    "Log1p": _log1p,
    "Softplus": _softplus,
}


def sharpened(outputs: Sequence[Node]) -> Sequence[Node]:
    """The same values, to float32's precision, when MindSpore's own kernels compute them."""

    def coarse(node: Node) -> bool:
        return node.op.name in _FORMS and node.dtype == FLOAT

    def rule(node: Node, args: Sequence[Node]) -> Node:
        return _FORMS[node.op.name](*args) if coarse(node) else rebuild(node, args)

    needed = ms.get_context("device_target") == "CPU" and any(map(coarse, ordered(outputs)))
    return rewrite(outputs, {}, rule) if needed else outputs
