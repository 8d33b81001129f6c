"""Matrix products and the dense layer."""

from __future__ import annotations

from boat_ms._engine.frontend.lowering.registry import Call, directly, lowers
from boat_ms._engine.frontend.lowering.shapes import per_channel
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node

directly({"MatMul BatchMatMul MatMulExt BatchMatMulExt Mm": p.matmul})


@lowers("BiasAdd")
def _bias_add(call: Call, x: Node, bias: Node, layout: int = 0) -> Node:
    return x + (bias if layout == 1 else per_channel(bias, x))


@lowers("Dense")
def _dense(call: Call, x: Node, weight: Node, bias: Node | None = None) -> Node:
    product = p.matmul(x, weight, transpose_b=True)
    return product if bias is None else product + bias
