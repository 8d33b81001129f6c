"""Traces a loop over Tensors as one Scan, however long it is."""

from __future__ import annotations

from collections.abc import Sequence

from mindspore import Tensor, ops

from boat_ms._engine.frontend.sandbox import Step, eager_scan
from boat_ms._engine.frontend.tracer import Tracer
from boat_ms._engine.ir import scan
from boat_ms._engine.ir.graph import Node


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
