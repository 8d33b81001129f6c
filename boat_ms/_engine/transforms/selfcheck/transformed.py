"""Checks the transforms inside a trace, for which eager MindSpore's result is no reference.

An innermost function is checked by itself, as a loss is. Each derivative that is taken, at any
depth, is held to a finite difference in float64.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor

from boat_ms._engine.backends import Executable, Value
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms._engine.frontend.tracer import Site
from boat_ms._engine.ir import autodiff
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, Program, placeholder
from boat_ms._engine.transforms.selfcheck import curvature, points, rounding
from boat_ms._engine.transforms.selfcheck.comparison import excess, run, tolerance_of
from boat_ms._mindspore import dtypes
from boat_ms._support import tree


def alone(site: Site, within: UserFunction) -> UserFunction:
    """The site's function, with a Parameter for each of its variables."""
    assert site.call is not None
    fn, args, kwargs, varied = site.call
    free = {
        id(x): x
        if isinstance(x, Parameter)
        else Parameter(Tensor(dtypes.array(x).copy()), "its argument")
        for x in varied
        if x.size and dtypes.to_numpy(x.dtype).kind == "f"
    }

    def current(x: Tensor) -> Tensor:
        return x if free.get(id(x), x) is x else free[id(x)] * 1

    def call(_: Any) -> Any:
        given, named = tree.map(current, (tuple(args), kwargs), Tensor)
        return fn(*given, **named)

    return UserFunction(call, tuple(free.values()), within.name, within.batch_norm)


def has_wrong_slope(program: Program, args: Sequence[Value], along: Sequence[Node]) -> bool:
    """Whether the derivative of the results along some direction is not their rate of change."""
    along = [x for x in along if x in program.inputs]
    if not along or not curvature.is_checkable(program.outputs, along):
        return False
    random, step = np.random.default_rng(0), placeholder("step", ())
    floats = [x for x in program.outputs if x.is_float]
    total = sum(p.vdot(p.cast(x, step.dtype), _numbers(x, random)) for x in floats)
    if not isinstance(total, Node):
        return False
    values = dict(zip(program.inputs, args, strict=True))
    moves = {x: placeholder(("direction", i), *x.kind) for i, x in enumerate(along)}
    directions = [points.nearby(values[x], random, True) for x in along]
    for direction in directions:
        direction *= points.uniform(direction.shape, random) - 0.5
    terms = [
        p.vdot(g, moves[x]) for x, g in zip(along, autodiff.gradient(total, along), strict=True)
    ]
    ends = [
        autodiff.pinned([total], {x: x + sign * step * d for x, d in moves.items()})[0]
        for sign in (1, -1)
    ]
    inputs = (*program.inputs, *moves.values(), step)
    check = Executable(Program(inputs, (*ends, *terms)), Interpreter(float64=True))
    for size in 1e-5, 1e-7, 1e-3:
        high, low, *parts = check.run([*args, *directions, np.array(size)])
        allowed = 1e-3 * np.abs(parts).sum() + 1e-14 * abs(high) / size
        if not abs((high - low) / (2 * size) - sum(parts)) > allowed:
            return False
    return True


def _numbers(like: Node, random: np.random.Generator) -> Node:
    """Irregular weights, which take no room in the graph."""
    positions = p.cast(p.reshape(p.arange(like.size), like.shape), "float32")
    return p.cos(positions * float(random.uniform(1, 2)))


def has_wrong_rows(site: Site) -> bool:
    """Whether the last row of a mapped function's result is not what the function gives for it."""
    if site.rows is None:
        return False
    ours, theirs = run(*site.rows), run(site.program, site.args)
    gaps = excess(ours, theirs, tolerance_of(site.program.outputs))
    return bool(
        len(rounding.unexplained(gaps, rounding.allowances(site.program, site.args, theirs)))
    )
