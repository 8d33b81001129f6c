"""The graph of a loss as a step needs it: drawing its own noise, and perhaps in micro-batches."""

from __future__ import annotations

from collections.abc import Sequence

from boat_ms._engine.frontend.trace import Graph, Trace
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir import random, scan
from boat_ms._engine.ir.graph import INDEX, Node, placeholder, rewrite

_KEY = placeholder("key", (2,), INDEX)


def keyed(trace: Trace) -> Graph:
    """The graph with one key, as its last input, in place of any random draws."""
    graph, count = trace.graph, len(trace.draws)
    if not count:
        return graph
    noise = dict(zip(graph.others[-count:], random.draws(_KEY, kinds=trace.draws), strict=True))
    results = (rewrite(nodes, noise) for nodes in (graph.outputs, graph.statistics))
    return Graph(graph.parameters, (*graph.others[:-count], _KEY), *results)


def in_parts(traces: Sequence[Trace], shapes: Sequence[tuple[int, ...]], size: int) -> Graph:
    """The mean loss on data of these shapes, as a Scan over parts of ``size`` samples.

    The traces are those of one part, and of the remainder if there is one. The inputs are the
    data, what each trace captured, and a key if any draws. The Scan carries only the sum, so no
    derivative of it keeps anything for each part.
    """
    first = traces[0].graph
    given = zip(shapes, first.others, strict=False)
    data = [placeholder(("batch", i), shape, x.dtype) for i, (shape, x) in enumerate(given)]
    total = next(shape[0] for shape in shapes if shape)
    count, split = total // size, [shape[:1] == (total,) for shape in shapes]
    captured = [
        [
            placeholder(("captured", n, i), *x.kind)
            for i, x in enumerate(trace.graph.others[len(data) :][: len(trace.captured)])
        ]
        for n, trace in enumerate(traces)
    ]

    def loss(n: int, arrays: Sequence[Node], index: Node | int) -> Node:
        graph = keyed(traces[n])
        key = [random.fold(_KEY, index)] * bool(traces[n].draws)
        return graph.program([graph.output])(*first.parameters, *arrays, *captured[n], *key)[0]

    def step(k: Node, so_far: Node) -> tuple[list[Node], list[Node]]:
        def part(x: Node) -> Node:
            return scan.row(
                p.reshape(p.narrow(x, 0, 0, count * size), (count, size, *x.shape[1:])), k
            )

        arrays = [part(x) if flag else x for x, flag in zip(data, split, strict=True)]
        return [so_far + loss(0, arrays, k)], []

    mean = scan.scan(step, [p.full((), 0)], count)[0][0] * (size / total)
    if len(traces) > 1:
        pairs = zip(data, split, strict=True)
        rest = [p.narrow(x, 0, count * size, total) if flag else x for x, flag in pairs]
        mean = mean + loss(1, rest, count) * (total % size / total)
    key = [_KEY] * any(trace.draws for trace in traces)
    return Graph(
        first.parameters, (*data, *(x for each in captured for x in each), *key), (mean,), ()
    )
