"""The outer step as a pure function. It runs once on nodes under ``jit``, or on lazy arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from boat_ms._engine.ir import vmap
from boat_ms._engine.transforms import lazy, loops, xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import Space, cut, join
from boat_ms._rules.update import Proposal
from boat_ms._support import tree
from boat_ms.errors import BoatValueError
from boat_ms.methods import Bilevel, Estimate, Method, Objective, State, _options
from boat_ms.methods._iterates import Point
from boat_ms.methods._loop import Dynamics, InnerLoop


@dataclass(frozen=True)
class MethodKey:
    """A method as a static argument: equal to any with the same graph."""

    signature: Hashable
    method: Method = field(compare=False)


@tree.container
@dataclass(frozen=True)
class Level:
    """One inner level's part of a step's inputs."""

    dynamics: Dynamics
    steps: int
    #: The arrays that together are the start of the solve, and the optimizer's state there.
    start: Sequence[Array]
    slots: dict[str, Array] | None
    #: The method, the options that `_options.split` took from it if any, and its state.
    method: MethodKey
    options: Sequence[Array] | None
    state: State
    #: Makes the loop that takes the steps. One that fires callbacks cannot be traced.
    loop: Callable[[Array, Dynamics], InnerLoop] = InnerLoop

    def problem(self, x: Array, F: Objective, iteration: Any) -> tuple[Method, Bilevel, InnerLoop]:
        loop, y = self.loop(x, self.dynamics), lazy.apply(join, *self.start)
        start = loop.restart(loop.to_inner(x, y) if loop.shares else y)
        if self.slots is not None:
            start = replace(start, slots=start.slots | self.slots, restarted=False)
        method = self.method.method
        if self.options is not None:
            method = _options.with_numbers(method, iter(self.options))
        return method, Bilevel(loop, start, F, self.steps, iteration), loop


@tree.container
@dataclass(frozen=True)
class Inputs:
    """All that a step reads."""

    x: Sequence[Array]
    levels: Sequence[Level]
    F: Objective
    iteration: Any
    #: Whether this is one of several tasks, which keep nothing; and how many are mapped over.
    tasks: bool
    mapped: int
    #: Whether to compute the diagnostic norms.
    details: bool = False
    #: The outer optimizer's update, if it has a rule.
    proposal: Proposal | None = None


@tree.container
@dataclass(frozen=True)
class Solved:
    """What committing an inner solve would change."""

    #: The end of the solve, with no move. Under ``Tasks`` only its counts are there.
    end: Point
    parameters: Sequence[Array]
    #: The real steps taken, and whether the method started them from x.
    taken: int
    paired: bool
    state: State

    @staticmethod
    def of(end: Any, loop: InnerLoop, state: State, *, keep: bool = True) -> Solved:
        point = Point.of(end)
        counts = Point(None, restarted=point.restarted, count=point.count)  # type: ignore[arg-type]
        if not keep:
            return Solved(counts, (), loop.taken, loop.paired, {})
        kept = replace(counts, slots=point.slots, statistics=point.statistics)
        return Solved(kept, loop.dynamics.space.split(point.y), loop.taken, loop.paired, state)


@tree.container
@dataclass(frozen=True)
class Outputs:
    """All that a step gives."""

    levels: Sequence[Solved]
    #: Numbers for the host, as one vector, and the (level, name) of each.
    figures: Array
    names: _Names
    #: The hypergradient of each outer parameter, and the result of the proposed update.
    grads: Sequence[Array] = ()
    updated: Any = None


@xp.staged
def poison(*vectors: Any) -> Any:
    """Zero if all the entries are finite, and otherwise NaN."""
    return sum(xp.sum(vector * 0.0) for vector in vectors)


def _kept(solved: Solved) -> list[Array]:
    statistics = [value for _, value in solved.end.statistics.values()]
    return [*solved.parameters, *solved.end.slots.values(), *statistics, *solved.state.values()]


def _outputs(levels: Sequence[Solved], figures: dict[Any, Array], *rest: Any) -> Outputs:
    return Outputs(levels, xp.stack(list(figures.values())), _Names(tuple(figures)), *rest)


@dataclass(frozen=True)
class _Names:
    """A leaf, so that no walk of the outputs goes through it."""

    keys: tuple[tuple[int, str], ...]

    def __iter__(self) -> Any:
        return iter(self.keys)


class _Hypergradient:
    """Differentiates the levels in turn, each through the response of those after it."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.solved: dict[int, Solved] = {}
        self.figures: dict[tuple[int, str], Array] = {}

    def of_level(self, i: int, x: Array) -> tuple[Array, Array]:
        """The outer loss and its gradient in ``x``, with level ``i`` and all later ones solved."""
        inputs, level = self._inputs, self._inputs.levels[i]
        last = i == len(inputs.levels) - 1
        F = inputs.F if last else _Response(lambda joined: self.of_level(i + 1, joined))
        method, problem, loop = level.problem(x, F, inputs.iteration)
        problem = method.dynamics(problem, level.state)
        estimate = method.hypergradient(problem, level.state)
        y = estimate.end.y if estimate.at is None else estimate.at
        figures = {"inner_loss": loop.f.value(x, y), **_solve_figures(problem, estimate, y)}
        if inputs.details:
            direct = F.grad_x(x, y)
            figures["inner_residual"] = xp.norm(problem.stationarity(estimate.end))
            figures["direct_norm"] = xp.norm(direct)
            figures["indirect_norm"] = xp.norm(estimate.grad - direct)
        self.figures |= {(i, name): value for name, value in figures.items()}
        self.solved[i] = Solved.of(estimate.end, loop, estimate.state, keep=not inputs.tasks)
        return F.value(x, y), estimate.grad


def _solve_figures(problem: Bilevel, estimate: Estimate, y: Array) -> dict[str, Array]:
    """How a linear solve went, and how well its premise holds that y is stationary."""
    if (v := estimate.solve) is None:
        return {}
    figures = {"status": v.status, "solve_residual": v.residual}
    figures |= {"iterations": v.iterations, "curvature": v.curvature}
    if estimate.at is not None or v.value.shape != y.shape:
        return figures
    slope, push = problem.stationarity(estimate.end), problem.F.grad_y(problem.x, y)
    # To first order: the change in F that is still to come, and the change so far.
    figures |= {"remaining": -xp.dot(v.value, slope), "done": xp.dot(push, y - problem.start.y)}
    return figures | {"inner_residual": xp.norm(slope), "reach": xp.norm(push) * xp.norm(y)}


class _Response(Objective):
    """The outer loss once the later levels are solved, as an objective of the earlier ones."""

    def __init__(self, solve: Callable[[Array], tuple[Array, Array]]) -> None:
        self._solve = solve
        self._found: tuple[Array, Array, Array] | None = None

    def evaluate(self, oracle: str, x: Array, y: Array, v: Array | None = None) -> Array:
        self._found = self._found or (y, *self._solve(lazy.apply(join, x, y)))
        at, value, grad = self._found
        if at is not y or v is not None:
            raise BoatValueError(
                "The method of a level that others follow may take the outer loss's gradient only "
                "at the end of its solve. Use Unroll or CG for that level."
            )
        to_x, to_y = lazy.apply(cut, grad, shapes=(x.shape, y.shape))
        result: Array = {"value": value, "grad_x": to_x, "grad_y": to_y}[oracle]
        return result


def hypergradient(inputs: Inputs) -> Outputs:
    """Solve every level, differentiate, and propose the outer update."""
    with loops.over_tasks(inputs.mapped):
        found = _Hypergradient(inputs)
        value, grad = found.of_level(0, lazy.apply(join, *inputs.x))
    grad = lazy.apply(vmap.task_mean, grad)
    levels = [found.solved[i] for i in range(len(inputs.levels))]
    figures = {"outer_loss": value, "square": xp.dot(grad, grad)}
    figures["finite"] = poison(grad, *(array for solved in levels for array in _kept(solved)))
    grads = inputs.levels[0].dynamics.upstream.split(grad)
    updated = inputs.proposal and inputs.proposal.apply(inputs.x, grads)
    if updated:
        figures["update"] = poison(*updated)
    named = {(-1, name): value for name, value in figures.items()}
    return _outputs(levels, named | found.figures, grads, updated)


def adaptation(inputs: Inputs) -> Outputs:
    """Solve every level as its method does at test time, and take ``F`` there."""
    x, levels = lazy.apply(join, *inputs.x), []
    with loops.over_tasks(inputs.mapped):
        for level in inputs.levels:
            method, problem, loop = level.problem(x, inputs.F, inputs.iteration)
            end = method.adaptation(problem).solve()
            levels.append(Solved.of(end, loop, {}, keep=not inputs.tasks))
            upstream, x = x, lazy.apply(join, x, end.y)
    finite = poison(x, *(array for solved in levels for array in _kept(solved)))
    return _outputs(levels, {(-1, "loss"): inputs.F.value(upstream, end.y), (-1, "finite"): finite})


def initial_state(inputs: Inputs, i: int) -> State:
    """The state of level ``i``'s method before its first step."""
    upstream: Space = inputs.levels[i].dynamics.upstream
    method, problem, _ = inputs.levels[i].problem(upstream.read(), inputs.F, inputs.iteration)
    return method.initial_state(problem)
