"""Traces a loop over Tensors, however long it is, or a recomputed block as one Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mindspore import Parameter, Tensor, ops

from boat_ms._engine.frontend.sandbox import Step, eager_scan
from boat_ms._engine.frontend.tracer import Tracer
from boat_ms._engine.ir import scan
from boat_ms._engine.ir.graph import Node, Program
from boat_ms._engine.ir.primitives import value_of
from boat_ms._support import tree

#: Runs a program on Tensors, or gives None if it would not be quicker than stock operations.
Interpret = Callable[[Program, Sequence[Tensor]], Sequence[Tensor] | None]


def traced_scan(
    tracer: Tracer,
    interpret: Interpret | None,
    step: Step,
    carry: Sequence[Tensor],
    arrays: Sequence[Tensor],
) -> tuple[Sequence[Tensor], Tensor]:
    """As `eager_scan`. One iteration gives the body, and the real values come from either."""
    init, stacked = ([tracer.node(x) for x in part] for part in (carry, arrays))
    with tracer.paused():
        examples = [ops.deepcopy(x) for x in (*carry, *(array[0] for array in arrays))]

    def body(index: Node, *nodes: Node) -> tuple[list[Node], list[Node]]:
        rows = (scan.row(x, index) for x in stacked)
        for tensor, node in zip(examples, (*nodes, *rows), strict=True):
            tracer.bind(tensor, node)
        new, output = step(examples[: len(carry)], *examples[len(carry) :])
        return [tracer.node(x) for x in new], [tracer.node(output)]

    ends, columns = scan.scan(body, init, len(arrays[0]))
    nodes = *ends, *columns
    with tracer.paused():
        if results := interpret and interpret(*tracer.closed(nodes)):
            tracer.interpreted = True
        else:
            last, outputs = eager_scan(step, carry, arrays)
            results = [*map(ops.deepcopy, last), outputs]
    for tensor, node in zip(results, nodes, strict=True):
        tracer.bind(tensor, node)
    return results[:-1], results[-1]


def traced_recompute(
    tracer: Tracer, block: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a block whose activations the user has asked not to keep."""
    given = [tracer.node(x) for x in tree.leaves((args, kwargs), Tensor)]
    result = block(*args, **kwargs)
    made = [x for x in tree.leaves(result, Tensor) if tracer.node(x).is_float]
    made = [x for x in made if tracer.node(x) not in given and not isinstance(x, Parameter)]
    moving = [x for x in given if x.size and value_of(x) is None]
    for tensor, node in zip(made, scan.remat([*map(tracer.node, made)], moving), strict=True):
        tracer.bind(tensor, node)
    return result
