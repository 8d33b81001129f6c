"""Arithmetic on a flat vector, done for each parameter, so that the vector is never formed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from boat_ms._engine.ir import passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node
from boat_ms._engine.ir.primitives.elementwise import KERNELS
from boat_ms._engine.ir.primitives.structure import BROADCAST, CONCAT, RESHAPE, SUM, TRANSPOSE

#: Entries in all, and in the mean piece. For fewer, the copies cost less than the further kernels.
_SMALLEST, _PIECE = 1 << 20, 1 << 12
_DEEPEST = 8  # operations that each piece repeats, rather than read their flat result


def unflattened(outputs: Sequence[Node]) -> tuple[Node, ...]:
    """The graph with the arithmetic on large concatenations moved into their pieces."""

    def rule(node: Node) -> Node:
        flat = next(filter(_is_large, node.args), None)
        if flat is not None and node.op is SUM:
            return p.total(p.concat([p.total(piece) for piece in flat.args]))
        return node if flat is None or node.op not in KERNELS else by_pieces(node, flat)

    needed = any(map(_is_large, passes.every_node(outputs)))
    return passes.transformed(outputs, rule) if needed else tuple(outputs)


def _is_large(node: Node) -> bool:
    flat = node.op is CONCAT and node.ndim == 1
    return flat and node.size >= max(_SMALLEST, _PIECE * len(node.args))


def by_pieces(node: Node, flat: Node, then: Callable[[Node], Node] = lambda piece: piece) -> Node:
    """An elementwise node as a concatenation like ``flat``, with ``then`` applied to each piece."""
    sizes = [piece.size for piece in flat.args]
    done: dict[Node, list[Node]] = {}

    def cut(x: Node, depth: int) -> list[Node]:
        if x in done:
            return done[x]
        if (number := scalar(x)) is not None:
            done[x] = [p.broadcast(number, (size,)) for size in sizes]
        elif x.op.build and (x is node or (x.op in KERNELS and depth < _DEEPEST)):
            args = zip(*(cut(arg, depth + 1) for arg in x.args), strict=True)
            done[x] = [x.op.build(*each, *x.params) for each in args]
        else:
            done[x] = p.split(x, sizes)
        return done[x]

    return p.concat(list(map(then, cut(node, 0))))


def source(view: Node) -> Node:
    while view.op in (RESHAPE, TRANSPOSE):
        view = view.args[0]
    return view


def scalar(node: Node) -> Node | None:
    """The one number that fills the node, if that is how it is made."""
    node = source(node)
    return p.reshape(node.args[0], ()) if node.op is BROADCAST and node.args[0].size == 1 else None
