"""Holds a graph's derivatives to finite differences of the derivatives one order below."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from mindspore import Tensor

from boat_ms._engine.backends import Backend, Value
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.frontend.foreign import REMEDIES
from boat_ms._engine.frontend.trace import Trace, UserFunction
from boat_ms._engine.ir import autodiff, foreign, passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, Program, ordered, placeholder
from boat_ms._engine.ir.root import ROOT
from boat_ms._engine.transforms.selfcheck import points
from boat_ms._engine.transforms.selfcheck.comparison import (
    OFF,
    Arrays,
    Record,
    distances,
    excess,
    run,
)
from boat_ms.errors import SelfCheckError

_TOLERANCE = 1e-2


def second_order(
    f: UserFunction,
    trace: Trace,
    data: Sequence[Tensor],
    places: Sequence[int],
    passed: set[Hashable],
) -> None:
    """Check second derivatives along the parameters in ``places``.

    ``passed`` has the forms of this function that need no check, as they differ only in sizes.
    """
    graph, form = trace.graph, (_form(trace.graph.outputs), *places)
    along = [graph.parameters[i] for i in places]
    if form in passed or not is_checkable(graph.outputs, along):
        return
    random = np.random.default_rng(0)
    args = points.arguments(f, trace, points.other_data(trace, data, random))
    # Zeros hide a wrong rule, and give the direction no scale.
    for i, q in enumerate(f.parameters):
        dense = np.count_nonzero(q.asnumpy()) >= 0.999 * q.size
        args[i] = q if dense else points.nearby(q, random, fill=True)
    wrong = wrong_product(graph.program([graph.output]), args, along, graph.parameters)
    if wrong is not None:
        raise SelfCheckError(
            f"The second derivatives of {f.name} disagree with finite differences of its gradient, "
            f"most for {f.parameters[wrong].name!r}.\n{REMEDIES}\n{OFF}"
        )
    passed.add(form)


def is_checkable(outputs: Sequence[Node], along: Sequence[Node]) -> bool:
    """A foreign kernel's kinks cannot be held still. Each checks its derivatives by itself."""
    return not any(
        x.op in (foreign.FOREIGN, ROOT) or (x.op is foreign.BPROP and x.params[0].opaque)
        for x in autodiff.varying(ordered(outputs), along)
    )


def wrong_product(
    function: Program, args: Sequence[Value], along: Sequence[Node], wrt: Sequence[Node]
) -> int | None:
    """The place in ``wrt`` of the most wrong part of a Hessian product, if any is wrong."""
    (output,), step = function.outputs, placeholder("step", ())
    tiles = [placeholder(("tile", i), (min(x.size, points.PERIOD),)) for i, x in enumerate(along)]
    direction = list(map(_direction, along, tiles))
    products = autodiff.backward(autodiff.gradient(output, along), direction, wrt)
    inputs = (*function.inputs, *tiles, step)
    claim = Program(inputs, (*products, *autodiff.gradient(output, wrt)))
    if (record := Record(claim, "differences")).exists():
        return None
    moved = {node: node + step * d for node, d in zip(along, direction, strict=True)}
    # Pinned before it is differentiated, so that a rule that drops a term is not pinned with it.
    slopes = Program(inputs, tuple(autodiff.gradient(autodiff.pinned([output], moved)[0], wrt)))
    random = np.random.default_rng(1)
    args = [*args, *(points.uniform(tile.shape, random) - 0.5 for tile in tiles)]
    best = np.full(len(wrt), np.inf)
    # Most graphs pass a cheap difference. For the rest, float64 leaves no doubt.
    for backend, sizes in (None, [1e-3, 1e-2]), (Interpreter(float64=True), [1e-5, 1e-7, 1e-3]):
        for gaps in _gaps(claim, slopes, args, backend, sizes):
            if not ((best := np.minimum(best, gaps)) > 0).any():
                record.make()
                return None
    return int(np.argmax(best))


def _direction(value: Node, tile: Node) -> Node:
    """In proportion to each entry. It is made in the graph, so is held only while it is needed."""
    repeated = p.broadcast(tile, (-(-value.size // max(tile.size, 1)), tile.size))
    factors = p.reshape(
        p.narrow(p.reshape(repeated, (repeated.size,)), 0, 0, value.size), value.shape
    )
    return p.stop_gradient(value) * p.cast(factors, value.dtype)


def _gaps(
    claim: Program, slopes: Program, args: list[Value], backend: Backend | None, sizes: list[float]
) -> Iterator[np.ndarray]:
    """For each step size, how far each product is from a forward difference."""
    found, count = run(claim, [*args, np.zeros((), "f")], backend), len(slopes.outputs)
    products, base = found[:count], found[count:]
    for size in sizes:
        change: Arrays = run(slopes, [*args, step := np.array(size, "f")], backend)
        with np.errstate(all="ignore"):
            for part, start in zip(change, base, strict=True):
                part -= start
                part /= step
        # In float32, a product this small beside the gradient means nothing to a hypergradient.
        yield excess(products, change, _TOLERANCE) - 2e-5 * distances(base)


def _form(outputs: Sequence[Node]) -> Hashable:
    """The graph without its sizes and constants."""
    numbers: dict[Node, int] = {}
    for node in passes.every_node(outputs):
        numbers.setdefault(node, len(numbers))
    return tuple(
        (x.op, x.ndim, x.dtype, *map(numbers.get, x.args), x.op is foreign.BPROP and x.params)
        for x in numbers
    )
