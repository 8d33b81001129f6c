"""Traces a loop over Tensors, however long it is, or a recomputed block as one Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mindspore import Parameter, Tensor, ops

from boat_ms._engine.frontend.sandbox import Step, eager_scan
from boat_ms._engine.frontend.tracer import Tracer
from boat_ms._engine.ir import scan
from boat_ms._engine.ir.graph import Node
from boat_ms._engine.ir.primitives import value_of
from boat_ms._support import tree


def traced_scan(
    tracer: Tracer, step: Step, carry: Sequence[Tensor], arrays: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    """As `eager_scan`, which gives the real values. One more iteration gives the body."""
    init, stacked = ([tracer.node(x) for x in part] for part in (carry, arrays))
    with tracer.paused():
        last, outputs = eager_scan(step, carry, arrays)
        last = [ops.deepcopy(x) for x in last]
        examples = [ops.deepcopy(x) for x in (*carry, *(array[0] for array in arrays))]

    def body(index: Node, *nodes: Node) -> tuple[list[Node], list[Node]]:
        rows = (scan.row(x, index) for x in stacked)
        for tensor, node in zip(examples, (*nodes, *rows), strict=True):
            tracer.bind(tensor, node)
        new, output = step(examples[: len(carry)], *examples[len(carry) :])
        return [tracer.node(x) for x in new], [tracer.node(output)]

    ends, (column,) = scan.scan(body, init, len(outputs))
    for tensor, node in zip((*last, outputs), (*ends, column), strict=True):
        tracer.bind(tensor, node)
    return last, outputs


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
