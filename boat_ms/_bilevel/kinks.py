"""Finds a penalty with a kink at which its parameters are meant to rest, as Lasso's has."""

from __future__ import annotations

from collections.abc import Sequence

from boat_ms._engine.ir import autodiff
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, inputs_of, ordered

_MOVES = {"reshape", "transpose", "narrow", "concat", "take", "Cast", "Neg"}
_SUMS = {"sum", "broadcast", "Add", "Sub"}
# With one argument that varies, these keep a kink.
_MONOTONE = {"Mul", "contract", "Log", "Log1p", "Sqrt", "Maximum", "Minimum", "max"}


def kinked(output: Node, parameters: Sequence[Node]) -> list[int]:
    """The places of the parameters whose absolute value or norm is a term of the output."""
    order = ordered([output])
    varying = autodiff.varying(order, parameters)
    #: The parameters' entries, moved, scaled or shifted; and sums of powers of those.
    direct, powers, kinks = set(parameters), set[Node](), set[Node]()
    for node in filter(varying.__contains__, order):
        name, args = node.op.name, [arg for arg in node.args if arg in varying]
        whole = len(args) == len(node.args)
        if args and direct.issuperset(args):
            if _is_absolute(node):
                kinks.add(node)
                powers.add(node)
            elif name in ("Pow", "Mul", "contract") and (whole or name == "Pow"):
                powers.add(node)
            elif name in _MOVES or name in ("Add", "Sub", "Mul") or _is_scaling(node, varying):
                direct.add(node)
        elif args and powers.issuperset(args):
            if name == "Sqrt" or _is_root(node):
                kinks.add(node)
            elif name in {*_MOVES, "sum", "Mul", "Pow"} or (name == "Add" and whole):
                powers.add(node)
    terms = {output}
    for node in reversed(order):
        name, args = node.op.name, [arg for arg in node.args if arg in varying]
        keeps = name in _MOVES or name in _SUMS or _is_root(node) or _is_scaling(node, varying)
        if node in terms and (keeps or (name in _MONOTONE and len(args) == 1)):
            terms.update(args)
    found = inputs_of(tuple(kinks & terms))
    return [i for i, node in enumerate(parameters) if node in found]


def _is_absolute(node: Node) -> bool:
    names = [arg.op.name for arg in node.args]
    if node.op.name == "Maximum":
        return node.args[0] is -node.args[1] or node.args[1] is -node.args[0]
    return node.op.name == "Abs" or (node.op.name == "Mul" and "Sign" in names)


def _is_root(node: Node) -> bool:
    return node.op.name == "Pow" and 0 < (p.scalar_of(node.args[1]) or 0) <= 1


def _is_scaling(node: Node, varying: set[Node]) -> bool:
    return node.op.name == "RealDiv" and node.args[1] not in varying
