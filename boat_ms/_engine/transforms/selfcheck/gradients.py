"""Holds a trace's value and gradient to eager MindSpore's."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from mindspore import Tensor

from boat_ms._engine.backends import Value, as_numpy
from boat_ms._engine.backends.native import accuracy
from boat_ms._engine.backends.native.backend import Native
from boat_ms._engine.frontend import eager
from boat_ms._engine.frontend.batch import FlatBatch, copied, take_apart
from boat_ms._engine.frontend.foreign import REMEDIES
from boat_ms._engine.frontend.sandbox import Sandbox
from boat_ms._engine.frontend.trace import Trace, UserFunction
from boat_ms._engine.frontend.tracer import Site, Tracer
from boat_ms._engine.ir import autodiff, foreign
from boat_ms._engine.ir.graph import Node, Program, ordered, placeholder, rebuild, rewrite
from boat_ms._engine.transforms.selfcheck import culprit, curvature, points, rounding, transformed
from boat_ms._engine.transforms.selfcheck.comparison import (
    OFF,
    POINTS,
    Arrays,
    Record,
    excess,
    run,
    tolerance_of,
)
from boat_ms._engine.transforms.selfcheck.points import KEY
from boat_ms._mindspore import autograd
from boat_ms._support import tree
from boat_ms.errors import BoatError, SelfCheckError

#: The relative error of stock kernels, whose long sums are coarser than rounding.
_STOCK_ERROR = 1e-5


class FrozenError(SelfCheckError):
    """Two runs of a function computed different things."""


def same(first: Trace, second: Trace) -> bool:
    """Whether two runs computed the same function."""
    return first.graph == second.graph and all(
        a is b or np.array_equal(as_numpy(a), as_numpy(b), equal_nan=True)
        for a, b in zip(first.captured, second.captured, strict=True)
    )


def frozen_error(f: UserFunction, when: str) -> SelfCheckError:
    return FrozenError(
        f"{f.name.capitalize()} computed something else {when}, so its compiled form has frozen a "
        "Python value: NumPy or Python randomness, a counter, or a value taken from a Tensor.\n"
        "Put that value in the batch as a float or a Tensor, and draw random numbers with `ops`. "
        "After a deliberate change, call `outer.recompile()`."
    )


def first_order(f: UserFunction, trace: Trace, parts: FlatBatch, data: list[Tensor]) -> Trace:
    """Check the value and the gradient, and that the graph holds beyond the traced point.

    Returns:
        A second trace, with the same graph.
    """
    check = _Check(f, parts)
    if trace.moving:
        check.retrace(data, trace)
    again, expected, problem = check.trace, None if trace.moving else trace, None
    for seed in range(POINTS):
        random = np.random.default_rng(seed)
        try:
            with points.elsewhere(f, random):
                problem = check.at(points.other_data(trace, data, random), expected)
        except BoatError:
            raise
        except Exception:
            # The function accepts the real point only, as a Cholesky factor or an assertion may.
            problem = check.at(data, expected)
        if problem is None:
            return again or check.trace
    raise SelfCheckError(f"In {f.name}, {problem}\n{OFF}")


def _check_alone(f: UserFunction, twice: bool) -> None:
    """Check a function that was transformed inside another."""
    try:
        trace = f.trace(None, [], KEY)[0]
    except Exception:  # it works only in its place, as when its closure has changed since
        return
    first_order(f, trace, take_apart(None), [])
    if twice and f.parameters and not trace.moving:
        curvature.second_order(f, trace, [], range(len(f.parameters)), set())


class _Check:
    def __init__(self, f: UserFunction, parts: FlatBatch) -> None:
        self._f, self._parts = f, parts
        #: The last trace that was made.
        self.trace: Trace = None  # type: ignore[assignment]

    def retrace(self, data: list[Tensor], expected: Trace | None) -> tuple[np.ndarray, Tracer]:
        """The value of a traced run, and its tracer."""
        self._sites: list[Site] = []
        self.trace, tracer, result = self._f.trace_copy(self._parts, data, KEY, sites=self._sites)
        if expected is not None and not same(expected, self.trace):
            raise frozen_error(self._f, "on a second run")
        leaves = [as_numpy(x).ravel() for x in tree.leaves(result, Tensor)]
        return np.concatenate([np.zeros(0, "f"), *leaves]), tracer

    def at(self, data: list[Tensor], expected: Trace | None) -> str | None:
        """What is wrong at this point, if anything."""
        value, tracer = self.retrace(data, expected)
        replaced, interpreted = tracer.box.replaced, tracer.interpreted
        del tracer
        f, trace, graph = replace(self._f, interpret=None), self.trace, self.trace.graph
        # Equal weights would hide the gradient of results with a fixed sum, such as a softmax.
        seed = placeholder("weights", graph.output.shape)
        weights = points.uniform(seed.shape, np.random.default_rng(0)) + np.ones(seed.shape, "f")
        args = [*points.arguments(f, trace, data), weights := np.asarray(weights)]
        slopes = autodiff.backward([graph.output], [seed], graph.parameters)
        program = graph.program([graph.output, *slopes], seed)
        code = sorted((c.co_name, c.co_code, c.co_names) for c in trace.activity.codes)
        if (record := Record(program, "eager", code)).exists() and not replaced:
            return None
        if trace.transformed and (problem := self._wrong_transform(args)):
            return problem
        theirs = [] if trace.transformed else self._eager_results(data, weights)
        if interpreted:
            value = theirs[0] if theirs else _Check(f, self._parts).retrace(data, None)[0]
        ours = run(program, args)
        if wrong := _disagreement(program, args, ours, [value, *(theirs or ours)[1:]]):
            if wrong[0] == 0:
                place = culprit.of_value(f, self._parts, data)
                return f"the compiled value differs from the eager one{place}.\n{REMEDIES}"
            if problem := self._wrong_bprop(program, args, ours):
                return problem
            return (
                "the compiled gradient differs from MindSpore's eager one, for "
                f"{f.parameters[wrong[0] - 1].name!r}{culprit.of_gradient(f, self._parts, data)}."
                f"\n{REMEDIES}"
            )
        if replaced and not trace.transformed:
            box = Sandbox(KEY, f.batch_norm, replace=False)
            with contextlib.suppress(RuntimeError), box.active():
                value = f.run(self._parts.rebuilt(copied(data))).asnumpy()
            if _disagreement(program, args, ours, [value, *ours[1:]]):
                return "a registered replacement gives another value than its layer. Correct it."
        if (problem := self._wrong_bprop(program, args, ours)) is None:
            record.make()
        return problem

    def _wrong_transform(self, args: Sequence[Value]) -> str | None:
        f, graph, tried = self._f, self.trace.graph, set()
        if names := autograd.custom_functions(self.trace.activity.codes):
            return f"the backward pass of {names[0]} cannot be traced.\n{REMEDIES}"
        for site in self._sites:
            if (
                site.call
                and (code := getattr(site.call[0], "__code__", id(site.call[0]))) not in tried
            ):
                tried.add(code)
                _check_alone(transformed.alone(site, f), site.twice or bool(f.parameters))
            if transformed.has_wrong_rows(site):
                return (
                    "vmap gives another result for a row than its function does. Please report it."
                )
        whole = graph.program(graph.outputs), args[:-1], graph.parameters
        for each in *((x.program, x.args, x.variables) for x in self._sites if not x.call), whole:
            if transformed.has_wrong_slope(*each):
                return (
                    f"the derivative of a gradient disagrees with finite differences.\n{REMEDIES}"
                )
        return None

    def _eager_results(self, data: list[Tensor], weights: np.ndarray) -> Arrays:
        """The value and the gradients, if MindSpore can take those."""
        f, batch = self._f, self._parts.rebuilt(copied(data))
        box = Sandbox(KEY, f.batch_norm, quick=True)
        try:
            value, grads = eager.value_and_gradients(f, batch, KEY, Tensor(weights), box)
        except (RuntimeError, TypeError):  # MindSpore lacks a backward kernel, or one for this type
            return []
        return [x.asnumpy() for x in (value, *grads)]

    def _wrong_bprop(self, program: Program, args: Sequence[Value], ours: Arrays) -> str | None:
        output, seed = program.outputs[0], program.inputs[-1]
        bprops = (node.params[0] for node in ordered([output]) if node.op is foreign.BPROP)
        for bprop in dict.fromkeys(bprop for bprop in bprops if not bprop.opaque):
            honest = _without(bprop, output)
            slopes = autodiff.backward([honest], [seed], self.trace.graph.parameters)
            theirs = run(Program(program.inputs, (honest, *slopes)), args)
            if _disagreement(program, args, ours, theirs):
                return (
                    f"{bprop.label} is not the derivative of its construct. Correct it; "
                    "or, for a deliberate surrogate, write it with `ops.stop_gradient`."
                )
        return None


def _disagreement(
    program: Program, args: Sequence[Value], ours: Arrays, theirs: Arrays
) -> list[int]:
    """The places of the results, a value and then its gradients, that differ beyond rounding."""
    tolerance = tolerance_of(program.outputs[:1])

    def gaps(ours: Arrays) -> np.ndarray:
        value = excess(ours[:1], theirs[:1], tolerance) - 1e-5
        return np.concatenate([value, excess(ours[1:], theirs[1:], tolerance)])

    estimates = rounding.allowances(program, args, ours, error=_STOCK_ERROR)
    wrong = rounding.unexplained(gaps(ours), estimates)
    if len(wrong) and accuracy.sharpened(program.outputs) is not program.outputs:
        # Some stock kernels, such as tanh, are coarser still. Then use the same ones.
        with contextlib.suppress(RuntimeError):
            wrong = wrong[gaps(run(program, args, Native(False, as_eager=True)))[wrong] > 0]
    return list(map(int, wrong))


def _without(bprop: foreign.Bprop, output: Node) -> Node:
    def rule(node: Node, args: Sequence[Node]) -> Node:
        return (
            args[0] if node.op is foreign.BPROP and node.params[0] == bprop else rebuild(node, args)
        )

    return rewrite([output], {}, rule)[0]
