"""Reverse-mode differentiation of graphs. Its result is a graph, so it nests to any order."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import ITEM, Node, Program, fresh, ordered, rebuild, rewrite
from boat_ms._engine.ir.primitives.structure import NARROW


def carries(node: Node, i: int) -> bool:
    """Whether a derivative flows between a node and its argument ``i``."""
    smooth = node.op.vjp is not None or node.op is ITEM
    return smooth and node.is_float and i not in node.op.switches


def varying(order: Sequence[Node], sources: Sequence[Node]) -> set[Node]:
    """The nodes that depend smoothly on the sources."""
    found = set(sources)
    reached: dict[Node, Sequence[bool]] = {}
    for node in order:
        moving = [arg in found for arg in node.args]
        if not any(moving):
            continue
        if node.op.reach is not None:
            reached[node] = node.op.reach(node, moving)
        elif node.op is ITEM and not reached[node.args[0]][node.params[0]]:
            continue
        if node in reached or any(flag and carries(node, i) for i, flag in enumerate(moving)):
            found.add(node)
    return found


def reached(outputs: Sequence[Node]) -> set[Node]:
    """The nodes from which a derivative may flow to the outputs."""
    found = set(outputs)
    for node in reversed(ordered(outputs)):
        if node in found:
            several = node.op.pullback is not None
            found.update(arg for i, arg in enumerate(node.args) if several or carries(node, i))
    return found


def backward(
    outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]
) -> list[Node]:
    """The cotangent of each of the placeholders ``inputs``; zero for one that is unused."""
    order = ordered(outputs)
    active = varying(order, inputs)
    terms: dict[Node, list[Node]] = defaultdict(list)
    slices: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        terms[output].append(cotangent)
    found: dict[Node, Node] = {}
    items: dict[Node, dict[int, Node]] = defaultdict(dict)
    for node in reversed(order):
        if node in items:
            assert node.op.pullback is not None
            shares = node.op.pullback(node, items.pop(node), [x in active for x in node.args])
            for arg, share in zip(node.args, shares, strict=True):
                terms[arg] += [] if share is None else [share]
        parts = terms.pop(node, []) + _joined(node, slices.pop(node, []))
        parts = [part for part in parts if p.scalar_of(part) != 0]
        if node not in active or not parts:
            continue
        g = found[node] = functools.reduce(p.add, parts)
        for i, arg in enumerate(node.args):
            if node.op is NARROW:
                slices[arg].append((node, g))
            elif node.op is ITEM:
                items[arg][node.params[0]] = g
            elif arg in active and carries(node, i):
                assert node.op.vjp is not None
                terms[arg].append(node.op.vjp(node, g, i))
    return [found[x] if x in found else p.zeros_like(x) for x in inputs]


def _joined(whole: Node, slices: list[tuple[Node, Node]]) -> list[Node]:
    """Cotangents of slices, with disjoint ones set side by side instead of padded and added."""
    rows: list[tuple[int, int, list[Node]]] = []
    for piece, g in sorted(slices, key=lambda item: item[0].params):
        axis, start, stop = piece.params
        fits = [n for n, row in enumerate(rows) if row[0] == axis and row[1] <= start]
        _, end, parts = rows.pop(fits[0]) if fits else (axis, 0, [])
        rows.append((axis, stop, [*parts, p.pad(g, axis, start - end, 0)]))
    return [p.pad(p.concat(parts, a), a, 0, whole.shape[a] - end) for a, end, parts in rows]


def gradient(output: Node, inputs: Sequence[Node]) -> list[Node]:
    return backward([output], [p.full(output.shape, 1, output.dtype)], inputs)


def _abstracted(function: Callable[..., Sequence[Node]], args: Sequence[Node]) -> Program:
    # Fresh inputs, so that derivatives are partial even where the arguments are related.
    inputs = tuple(map(fresh, args))
    return Program(inputs, tuple(function(*inputs)))


def vjp(
    function: Callable[..., Sequence[Node]], args: Sequence[Node], cotangents: Sequence[Node]
) -> tuple[Node, ...]:
    """The cotangents of ``args``, given those of the results of ``function(*args)``."""
    inputs, outputs = _abstracted(function, args)
    return Program(inputs, tuple(backward(outputs, cotangents, inputs)))(*args)


def jvp(
    function: Callable[..., Sequence[Node]], args: Sequence[Node], tangents: Sequence[Node]
) -> tuple[Node, ...]:
    """The tangents of the results of ``function(*args)``: the transpose of its ``vjp``."""
    seeds = [p.zeros_like(output) for output in function(*args)]
    return vjp(lambda *cotangents: vjp(function, args, cotangents), seeds, tangents)


def pinned(outputs: Sequence[Node], moved: Mapping[Node, Node]) -> tuple[Node, ...]:
    """The outputs at the ``moved`` inputs, on the branches that they take at the present ones.

    The result is smooth in the move, so finite differences of it are valid next to a kink.
    """

    def rule(node: Node, args: Sequence[Node]) -> Node:
        if all(new is old for new, old in zip(args, node.args, strict=True)):
            return node
        if node.op.pin is not None and (node.is_float or node.op.results is not None):
            return node.op.pin(node, args, node.args)
        return rebuild(node, [a if carries(node, i) else node.args[i] for i, a in enumerate(args)])

    return rewrite(outputs, moved, rule)
