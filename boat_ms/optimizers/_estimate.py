"""Computes one hypergradient, and changes nothing."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from mindspore import Tensor

from boat_ms._bilevel.loss import Loss
from boat_ms._engine.frontend.batch import FlatBatch, take_apart
from boat_ms._engine.ir import vmap
from boat_ms._engine.transforms import lazy, xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.distributed._communicator import ALONE, Portion
from boat_ms.errors import BoatValueError, ConvergenceWarning, NonFiniteError
from boat_ms.linalg import SolveInfo, Status
from boat_ms.methods import Bilevel, State
from boat_ms.methods._objective import Objective
from boat_ms.optimizers import _nonfinite as nonfinite
from boat_ms.optimizers._extras import Extras
from boat_ms.optimizers._grouping import Group, groups
from boat_ms.optimizers._solve import Kept, Solve
from boat_ms.tasks import Tasks

if TYPE_CHECKING:
    from boat_ms.optimizers.outer import OuterOptimizer

# Over tasks these take the worst value; all other figures take the mean.
_SOLVE = ("status", "solve_residual", "iterations", "curvature")
# These are for callbacks to read, and so never fail a step.
_DETAILS = ("inner_residual", "direct_norm", "indirect_norm")
# Nor does the hypergradient's square, as a callback may yet clip it.
_MAY_OVERFLOW = (*_DETAILS, "square")


@dataclass(frozen=True)
class Outcome:
    """A hypergradient, and what committing its step would change."""

    grads: list[Tensor]
    metrics: dict[str, float]
    solve: SolveInfo | None
    #: None under ``Tasks``, where nothing is written back.
    inner: Kept | None
    state: State | None
    #: Whether the square of the hypergradient may overflow.
    huge: bool


@dataclass(frozen=True)
class _Share:
    """One group's part of the work, still pending."""

    grad: Array
    names: list[str]
    figures: Array
    inner: Kept | None
    state: State | None


def task_groups(
    outer: OuterOptimizer, train: Any, val: Any, judge: Loss, *, callbacks: bool
) -> list[Group]:
    inner = outer.inner

    def stackable(a: FlatBatch, b: FlatBatch) -> bool:
        # A callback sees one task's iterate in the Parameters.
        steps = range(inner.step_count + 1, inner.step_count + inner.steps * len(train) + 1)
        if callbacks and inner._hooks and any(map(inner._hooks.may_fire, steps)):
            return False
        return inner._loss.stackable(a) and judge.stackable(b)

    return groups(train, val, stackable)


def compute(
    outer: OuterOptimizer,
    train: Any,
    val: Any,
    *,
    real: bool,
    more: Callable[[], Any] | None = None,
) -> Outcome:
    """The outcome of a step. If ``real``, inner steps count and fire their callbacks."""
    inner, tasks = outer.inner, isinstance(train, Tasks)
    if tasks and more is not None:
        raise BoatValueError('Tasks need inner_batches="same": each task has one training batch.')
    outer._require_trainable()
    outer.method.check(outer._setup(tasks=tasks))
    detailed = real and any(c._may_read(name) for c in outer.callbacks for name in _DETAILS)
    team, portion, first_step = outer._team, None, inner.step_count
    if team.several:
        every = [*outer._space.parameters, *inner._space.parameters]
        portion = team.begin([train, val], every, detailed)
        (train, val), detailed = portion.batches, portion.detailed
        if tasks and real:
            inner.step_count += portion.before * inner.steps
    drawn: list[Any] = []

    def draw() -> Any:
        assert more is not None
        drawn.append(team.own(more()))
        return drawn[-1]

    with inner._showing(), inner._session():
        found = task_groups(outer, train, val, outer._loss, callbacks=real)
        if tasks and portion is not None:  # so that each task has dropout masks of its own
            found = [g._replace(members=[portion.before + i for i in g.members]) for g in found]
        x = outer._space.read()
        options = {"real": real, "more": more and draw}
        shares, total = [], None
        for group in found:
            share = _share(outer, x, group, tasks, detailed, options)
            part = share.grad if len(found) == 1 else share.grad * (len(group.members) / len(train))
            total = part if total is None else total + part
            shares.append((share.names, share.figures))
            kept, state = share.inner, share.state
            del share, part
            if len(found) > 1:
                lazy.flush()  # so that groups of one shape share a graph
        assert total is not None
        grads = outer._space.split(total)
        del total
        lazy.flush()
        figures = _gather(shares, [len(group.members) for group in found])
        solve = _judge(outer, figures)
        if not all(math.isfinite(v) or name in _MAY_OVERFLOW for name, v in figures.items()):
            raise _locate(outer, x, found, tasks, drawn, figures, grads)
        if tasks and portion is not None:
            grads, figures = _pool(outer, portion, grads, figures)
            solve = _judge(outer, figures)
            if real:
                each = (inner.step_count - first_step - portion.before * inner.steps) // len(train)
                inner.step_count = first_step + each * portion.total
    huge = not math.isfinite(figures.pop("square"))
    metrics = {
        k: v for k, v in figures.items() if k not in (*_SOLVE, "size") or k == "solve_residual"
    }
    return Outcome([g.tensor() for g in grads], metrics, solve, kept and kept.ready(), state, huge)


def _share(
    outer: OuterOptimizer,
    x: Array,
    group: Group,
    tasks: bool,
    detailed: bool,
    options: dict[str, Any],
) -> _Share:
    inner, method = outer.inner, outer.method
    solve = Solve(
        inner,
        x,
        group.train,
        any_gradient=method.allows_changed_gradients,
        statistics=not tasks,
        task=group.members[0],
        team=ALONE if tasks else outer._team,
        **options,
    )
    F = solve.team.bind(outer._loss, group.val, inner._key(group.members[0], 1))
    extras = Extras(outer, solve, group.val)
    problem = Bilevel(x, solve.start(), F, solve, inner.steps, outer._iteration, extras)
    state = outer._state
    if state is None and (state := method.initial_state(problem)):
        lazy.flush()  # so that the first step's graph is like all later ones
    if state and tasks:
        raise method.refuse("it carries state between steps, and Tasks are new at each one.")
    problem = method.dynamics(problem, state or {})
    estimate = method.hypergradient(problem, state or {})
    if not solve.paired:  # only now is it known how the method uses x
        outer._require_reach(extras.used)
    y, end = estimate.end.y if estimate.at is None else estimate.at, estimate.end
    figures = {"outer_loss": F.value(x, y), "inner_loss": solve.f.value(x, y)}
    grad = lazy.apply(vmap.task_mean, estimate.grad)
    kept = [end.y, *end._slots.values(), *(value for _, value in end._statistics.values())]
    figures["size"] = nonfinite.total(grad, *([] if tasks else [*kept, *estimate.state.values()]))
    figures["square"] = xp.dot(grad, grad)
    if (v := estimate.solve) is not None:
        figures |= dict(zip(_SOLVE, (v.status, v.residual, v.iterations, v.curvature), strict=True))
    if detailed:
        direct = F.grad_x(x, y)
        slope = problem.free_directions(end)(problem.stationary(end).grad_y(x, end.y))
        figures["inner_residual"], figures["direct_norm"] = xp.norm(slope), xp.norm(direct)
        figures["indirect_norm"] = xp.norm(estimate.grad - direct)
    stacked = xp.stack(list(figures.values()))
    if tasks:
        return _Share(grad, list(figures), stacked, None, None)
    return _Share(grad, list(figures), stacked, solve.keep(end), estimate.state)


def adapted(outer: OuterOptimizer, solve: Solve, F: Objective, group: Group, steps: int) -> Array:
    """The inner parameters after the solve that the method adapts with at test time."""
    extras = Extras(outer, solve, group.val)
    problem = Bilevel(solve.x, solve.start(), F, solve, steps, outer._iteration, extras)
    return outer.method.adaptation(problem).solve().y


def _gather(shares: list[tuple[list[str], Array]], counts: list[int]) -> dict[str, float]:
    names = shares[0][0]
    pairs = zip(shares, counts, strict=True)
    table = np.concatenate([np.broadcast_to(a.numpy(), (n, len(names))) for (_, a), n in pairs])
    with np.errstate(all="ignore"):
        worst, means = table.max(axis=0).tolist(), table.mean(axis=0, dtype=float).tolist()
    return {name: (worst if name in _SOLVE else means)[i] for i, name in enumerate(names)}


def _pool(
    outer: OuterOptimizer, portion: Portion, grads: list[Array], figures: dict[str, float]
) -> tuple[list[Array], dict[str, float]]:
    """The hypergradient and the figures over the tasks of all workers."""
    team, space = outer._team, outer._space
    rows = team.gather("the tasks' figures", [portion.weight, figures])
    total = team.sum("the tasks' hypergradient", (space.join(grads) * portion.weight).tensor())
    worst = {name: max(row[name] for _, row in rows) for name in figures}
    means = {name: sum(weight * row[name] for weight, row in rows) for name in figures}
    return space.split(lazy.array(total)), {
        n: (worst if n in _SOLVE else means)[n] for n in figures
    }


def _judge(outer: OuterOptimizer, figures: dict[str, float]) -> SolveInfo | None:
    if "status" not in figures or not math.isfinite(figures["inner_loss"] + figures["iterations"]):
        return None
    status, name = list(Status)[int(figures["status"])], type(outer.method).__name__
    if status is Status.DIVERGED:
        raise BoatValueError(
            f"The linear solve of the outer method {name} grows instead of converging: the inner "
            f"Hessian has an eigenvalue near {figures['curvature']:.3g}. Nothing was changed. Use "
            f"step_size={1 / figures['curvature']:.2g} or less, or None to have it chosen."
        )
    if status in (Status.SINGULAR, Status.INDEFINITE):
        warnings.warn(
            f"The inner Hessian is {status.value}, so the hypergradient of the outer method {name} "
            "is inexact; `result.solve` has the residual. Give the method `damping`, add an L2 "
            "penalty to the inner loss, or take more inner steps.",
            ConvergenceWarning,
            stacklevel=4,
        )
    return SolveInfo(status, figures["solve_residual"], int(figures["iterations"]))


def _locate(
    outer: OuterOptimizer,
    x: Array,
    found: list[Group],
    tasks: bool,
    drawn: list[Any],
    figures: dict[str, float],
    grads: list[Array],
) -> NonFiniteError:
    """Name the first place where a value is not finite, running the step again if need be."""
    nonfinite.inspect_parameters(outer, outer.inner)
    nonfinite.inspect_batches("training", [*(g.train for g in found), *map(take_apart, drawn)])
    nonfinite.inspect_batches("validation", [group.val for group in found])
    lazy.interpret()
    again = {"real": False, "more": itertools.cycle(drawn).__next__ if drawn else None}
    for group in found:
        _share(outer, x, group, tasks, False, again | {"careful": True})  # raises at a bad step
    error, lower = nonfinite.error, nonfinite.LOWER_RATE
    if not math.isfinite(figures["inner_loss"]):
        return error("the inner loss at the end of the inner solve", lower)
    if not math.isfinite(figures["outer_loss"]):
        return error("the outer loss", nonfinite.SINGULARITY)
    if not math.isfinite(figures.get("solve_residual", 0)):
        return error("the linear solve", "Look for a root or a norm of zero in either loss.")
    for name, grad in zip(outer.parameter_names, grads, strict=True):
        if not nonfinite.finite(grad.tensor()):
            return error(
                f"the hypergradient of {name!r}, though both losses are finite",
                "Look for a root or a norm of zero in either loss, or unroll fewer steps.",
            )
    return error("the inner parameters or the state of the inner optimizer or the method", lower)
