"""Rewrites that prepare a whole graph for a backend. They reach into the bodies of loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from boat_ms._engine.ir.graph import ITEM, Node, Program, item, ordered, rebuild, rewrite
from boat_ms._engine.ir.scan import SCAN, Loop, make_scan


def every_node(outputs: Sequence[Node]) -> list[Node]:
    """The nodes of the graph and of its loops' bodies."""
    nodes = ordered(outputs)
    inside = (every_node(x.params[0].body.outputs) for x in nodes if x.op is SCAN)
    return [*nodes, *(node for body in inside for node in body)]


def transformed(outputs: Sequence[Node], rule: Callable[[Node], Node]) -> tuple[Node, ...]:
    """The graph with ``rule`` applied to each node, after its arguments, in loops too."""

    def visit(node: Node, args: Sequence[Node]) -> Node:
        if node.op is not SCAN:
            return rule(rebuild(node, args))
        loop: Loop = node.params[0]
        body = Program(loop.body.inputs, transformed(loop.body.outputs, rule))
        return make_scan(loop._replace(body=body), args)

    return rewrite(outputs, {}, visit)


def expanded(outputs: Sequence[Node], rule: Callable[[Node], Node]) -> tuple[Node, ...]:
    """The graph with ``rule`` applied until it changes no node, in loops too."""
    done: dict[Node, Node] = {}

    def settled(roots: Sequence[Node]) -> tuple[Node, ...]:
        for node in ordered(roots, done.__contains__):
            if node in done:
                continue
            args = [done[arg] for arg in node.args]
            if node.op is SCAN:
                loop: Loop = node.params[0]
                body = Program(loop.body.inputs, settled(loop.body.outputs))
                new = make_scan(loop._replace(body=body), args)
                done[node] = done[new] = new
            else:
                new = rule(node) if (rebuilt := rebuild(node, args)) is node else rebuilt
                done[node] = node if new is node else settled([new])[0]
        return tuple(done[node] for node in roots)

    return settled(outputs)


def decomposed(
    outputs: Sequence[Node], keep: Callable[[Node], bool] = lambda node: False
) -> tuple[Node, ...]:
    """The graph with each node that has a decomposition replaced by it, but for those to keep."""

    def rule(node: Node) -> Node:
        if node.op.decompose is None or keep(node):
            return node
        return node.op.decompose(*node.args, *node.params)

    return expanded(outputs, rule)


def pruned(outputs: Sequence[Node]) -> tuple[Node, ...]:
    """Dead code elimination for loops: each keeps only the results and arguments that count."""
    live, wanted = set(outputs), dict[Node, set[int]]()
    plans: dict[Node, tuple[Loop, list[int], list[int]]] = {}
    for node in reversed(ordered(outputs)):
        if node not in live:
            continue
        args = node.args
        if node.op is ITEM:
            wanted.setdefault(args[0], set()).add(node.params[0])
        elif node.op is SCAN:
            plans[node] = _pruned_loop(node.params[0], wanted[node])
            args = tuple(args[i] for i in plans[node][1])
        live.update(args)

    def rule(node: Node, args: Sequence[Node]) -> Node:
        if node not in live:
            return node
        if node.op is SCAN:
            return make_scan(plans[node][0], [args[i] for i in plans[node][1]])
        if node.op is ITEM and node.args[0] in plans:
            return item(args[0], plans[node.args[0]][2].index(node.params[0]))
        return rebuild(node, args)

    return rewrite(outputs, {}, rule)


def _pruned_loop(loop: Loop, wanted: set[int]) -> tuple[Loop, list[int], list[int]]:
    """The smaller loop, and the places of the arguments and of the results that it keeps."""
    inputs, first = loop.body.inputs, loop.constants
    until = loop.until if max(wanted) < loop.carries else None
    results: list[int] = []
    more = wanted | ({until} if until is not None else set())
    while more:
        results = sorted({*results, *more})
        outputs = pruned([loop.body.outputs[i] for i in results])
        read = set(ordered(outputs))
        more = {i for i in range(loop.carries) if inputs[first + i] in read} - {*results}
    carried = [first + i for i in results if i < loop.carries]
    args = [i for i, x in enumerate(inputs) if x in read or i in carried]
    smaller = loop._replace(
        body=Program(tuple(inputs[i] for i in args), outputs),
        constants=sum(i < first for i in args),
        carries=len(carried),
        until=None if until is None else results.index(until),
    )
    return smaller, args, results
