"""Matrix products and the dense layer."""

from __future__ import annotations

from boat_ms._engine.frontend.lowering.registry import Call, directly, lowers
from boat_ms._engine.frontend.lowering.shapes import per_channel
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node

directly({"MatMul BatchMatMul MatMulExt BatchMatMulExt": p.matmul})


@lowers("BiasAdd")
def _bias_add(call: Call, x: Node, bias: Node, layout: int = 0) -> Node:
    return x + (bias if layout == 1 else per_channel(bias, x))


@lowers("Dense")
def _dense(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    product = p.matmul(x, weight, transpose_b=True)
    return product if bias is None else product + bias


def _blend(x: Node, product: Node, beta: float, alpha: float) -> Node:
    return product * alpha + x * beta if beta else product * alpha


@lowers("Addmm", "Addmv", "Baddbmm", "Addbmm", kernel=False)
def _add_product(call: Call, x: Node, a: Node, b: Node, beta: float, alpha: float) -> Node:
    summed = call.name == "Addbmm"
    return _blend(
        x, p.contract(a, b, "bmk", "bkn", "mn") if summed else p.matmul(a, b), beta, alpha
    )


@lowers("Cross")
def _cross(a: Node, b: Node, axis: int) -> Node:
    a, b = p.align(a, b)
    axis = axis if -a.ndim <= axis < a.ndim else a.shape.index(3)  # the default is far out of range
    x, y = p.split(a, [1] * 3, axis), p.split(b, [1] * 3, axis)
    return p.concat([x[i - 2] * y[i - 1] - x[i - 1] * y[i - 2] for i in range(3)], axis)


directly(
    {"Dot Vdot Mm Mv": p.matmul, "Outer": lambda a, b: p.mul(p.reshape(a, (-1, 1)), b)},
    kernel=False,
)
