"""Finds the operation at which a trace and eager MindSpore part."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from boat_ms._engine.frontend import eager
from boat_ms._engine.frontend.batch import FlatBatch
from boat_ms._engine.frontend.trace import Trace, UserFunction
from boat_ms._engine.frontend.tracer import Step
from boat_ms._engine.ir import autodiff, foreign
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Program, inputs_of, ordered
from boat_ms._engine.transforms.selfcheck import points, rounding
from boat_ms._engine.transforms.selfcheck.comparison import Arrays, distances, run, tolerance_of
from boat_ms._engine.transforms.selfcheck.points import KEY
from boat_ms._mindspore import compiler
from boat_ms._support import tree
from boat_ms.errors import BoatError


def _steps(f: UserFunction, parts: FlatBatch, data: list[Tensor]) -> tuple[Trace, list[Step]]:
    """A trace, and the operations that led to its result."""
    history: list[Step] = []
    trace = f.trace_copy(parts, data, KEY, history=history)[0]
    # Simplification can take an operation's node out of the graph, but not out of the history.
    live, inputs = set(ordered(trace.graph.outputs)), set(trace.graph.program([]).inputs)
    needed: set[int] = set()
    found = []
    for step in reversed(history):
        if step.node in live or id(step.result) in needed:
            needed.update(map(id, tree.leaves(step.args, Tensor)))
            computable = all(x.op is not foreign.REFUSED for x in ordered([step.node]))
            found += [step] * (computable and inputs_of([step.node]) <= inputs)
    return trace, found[::-1]


def _wrong(program: Program, args: Sequence[Any], theirs: Arrays) -> np.ndarray:
    ours, tolerance = run(program, args), tolerance_of(program.outputs)
    allowed = [tolerance * x.is_float for x in program.outputs] * (distances(theirs) + 5e-3)
    with np.errstate(invalid="ignore"):
        gaps = distances(ours, theirs) - allowed
    return rounding.unexplained(gaps, rounding.allowances(program, args, ours))


def of_value(f: UserFunction, parts: FlatBatch, data: list[Tensor]) -> str:
    trace, steps = _steps(f, parts, data)
    program = trace.graph.program([step.node for step in steps])
    wrong = _wrong(program, points.arguments(f, trace, data), [step.value for step in steps])
    return f", first at {steps[wrong[0]].label}" if len(wrong) else ""


def of_gradient(f: UserFunction, parts: FlatBatch, data: list[Tensor]) -> str:
    tried, labels = set(), []
    for step in _steps(f, parts, data)[1]:
        if step.node.is_float and step.label not in tried:
            tried.add(step.label)
            with contextlib.suppress(BoatError, RuntimeError, TypeError, ValueError):
                labels += [step.label] * _has_other_gradient(step)
    if labels:
        return f". They disagree about {', and '.join(labels)}"
    return ". No single operation does, so look for a write in place or a custom backward pass"


def _has_other_gradient(step: Step) -> bool:
    """Compare the two gradients of one operation, run by itself."""
    kernel = step.op or compiler.primitive_for(step.name, step.args)
    if kernel is None:
        return False

    def free(x: Tensor) -> Tensor:
        values = np.array(x.asnumpy())
        return Parameter(Tensor(values)) if values.dtype.kind == "f" else x

    args = compiler.own_arguments(kernel, tree.map(free, step.args, Tensor))
    parameters = tuple(tree.leaves(args, Parameter))
    f = UserFunction(lambda _: tree.leaves(kernel(*args), Tensor)[step.index], parameters, "")
    trace = f.trace(None, [], KEY)[0]
    graph, weights = trace.graph, points.uniform(step.node.shape, np.random.default_rng(0))
    slopes = autodiff.backward([graph.output], [p.constant(weights)], graph.parameters)
    theirs = [g.asnumpy() for g in eager.value_and_gradients(f, None, KEY, Tensor(weights))[1]]
    return bool(len(_wrong(graph.program(slopes), points.arguments(f, trace, []), theirs)))
