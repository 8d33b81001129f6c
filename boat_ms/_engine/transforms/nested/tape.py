"""Gradients in the style of a tape, by Tensors that the code reads wherever it finds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mindspore import Parameter, Tensor

from boat_ms._engine.ir.graph import INPUT
from boat_ms._engine.transforms.nested.scope import Scope

#: From the outputs to their cotangents.
Seeds = Callable[[Any], Sequence[Tensor]]


def of_function(
    fn: Callable[..., Any], args: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Seeds
) -> list[Tensor]:
    scope = Scope()
    variables = [scope.variable(scope.vary(x, itself=True)) for x in inputs]
    scope.run(fn, args)
    given = [scope.tracer.node(x) for x in seeds(scope.result)]
    return scope.finish(scope.backward(scope.outputs, given, variables))


def watch(tensors: Sequence[Tensor]) -> None:
    """Let `of_outputs` differentiate by these Tensors what is computed from now on."""
    tracer = Scope().tracer
    for tensor in tensors:
        if not (isinstance(tensor, Parameter) or is_watched(tensor)):
            tracer.bind(tensor, tracer.variables.new(tracer.node(tensor), tensor))


def is_watched(tensor: Tensor) -> bool:
    tracer = Scope().tracer
    node = tracer.node(tensor)
    if isinstance(tensor, Parameter):
        return node.op is INPUT and tensor.requires_grad
    return node in tracer.variables.origins


def of_outputs(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor]
) -> list[Tensor]:
    scope = Scope()
    tracer, grads = scope.tracer, []
    ends, given = ([tracer.node(x) for x in part] for part in (outputs, seeds))
    for x in map(tracer.node, inputs):  # one at a time, as one may be computed from another
        grads += scope.backward(tracer.variables.resolved(ends, keep=[x]), given, [x])
    tracer.transforms += 1
    return scope.finish(grads)
