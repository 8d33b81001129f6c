"""Traces a Cell's own ``bprop``, so that it can be differentiated again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mindspore import Tensor

from boat_ms._engine.frontend.foreign import REMEDIES
from boat_ms._engine.frontend.tracer import Tracer
from boat_ms._engine.ir import foreign
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Program, inputs_of, placeholder, rewrite
from boat_ms.errors import UnsupportedOperationError


def run_with_bprop(
    tracer: Tracer, cell: Any, args: Any, kwargs: Any, run: Callable[[], Any]
) -> Any:
    """Run the Cell, and give its result the traced ``bprop`` as its derivative."""
    label = f"the bprop of Cell {type(cell).__name__}"
    reads = tracer.read_count
    out = run()
    opaque = tracer.read_count > reads
    if kwargs or cell.trainable_params() or not all(isinstance(a, Tensor) for a in (*args, out)):
        raise UnsupportedOperationError(
            f"To be used twice, {label} must map Tensors to one Tensor, and the Cell must hold "
            f"no trainable Parameters.\n{REMEDIES}"
        )
    given = [*args, out, out]
    nodes = [tracer.node(tensor) for tensor in given]
    formal = tuple(placeholder(("bprop", i), n.shape, n.dtype) for i, n in enumerate(nodes))
    with tracer.paused():
        copies = [Tensor(tensor.asnumpy().copy()) for tensor in given]
    for tensor, node in zip(copies, formal, strict=True):
        tracer.bind(tensor, node)
    grads = cell.bprop(*copies)
    if any(node in tracer.reads for node in formal):
        raise UnsupportedOperationError(
            f"Values reach the host in {label}, so it has no derivative.\n{REMEDIES}"
        )
    grads = grads if isinstance(grads, tuple | list) else (grads,)
    results = tuple(
        p.zeros_like(x) if g is None else p.broadcast(p.cast(tracer.node(g), x.dtype), x.shape)
        for g, x in zip(grads, formal, strict=False)
    )
    # What else bprop reads becomes an input with no derivative.
    others = sorted(inputs_of(results) - set(formal), key=lambda node: repr(node.params))
    extra = tuple(placeholder(("bprop", -1 - i), n.shape, n.dtype) for i, n in enumerate(others))
    results = rewrite(results, dict(zip(others, extra, strict=True)))
    program = Program((*formal[:-2], *extra, *formal[-2:]), (*results, *map(p.zeros_like, extra)))
    with tracer.paused():
        fresh = out * 1  # `out` may be one of the arguments
    bprop = foreign.Bprop(label, program, opaque)
    tracer.bind(fresh, foreign.with_bprop(bprop, nodes[-1], [*nodes[:-2], *others]))
    return fresh
