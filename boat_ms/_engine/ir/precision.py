"""Keeps weights that are stored in half precision from being copied into float32."""

from __future__ import annotations

from collections.abc import Sequence

from boat_ms._engine.ir import passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, rebuild
from boat_ms._engine.ir.primitives.elementwise import widens
from boat_ms._engine.ir.primitives.indexing import TAKE
from boat_ms._engine.ir.primitives.structure import NARROW, RESHAPE, TRANSPOSE


def widened_late(outputs: Sequence[Node]) -> tuple[Node, ...]:
    """Moves each cast from half precision to its users, which can widen a part at a time."""

    def rule(node: Node) -> Node:
        if node.op in (RESHAPE, TRANSPOSE, NARROW, TAKE) and widens(node.args[0]):
            return p.cast(rebuild(node, [node.args[0].args[0], *node.args[1:]]), node.dtype)
        return node

    needed = any(map(widens, passes.every_node(outputs)))
    return passes.transformed(outputs, rule) if needed else tuple(outputs)
