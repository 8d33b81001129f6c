"""Computes a hypergradient, or the outer loss after a solve, over all tasks and workers."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from boat_ms._bilevel import step
from boat_ms._bilevel.loss import Loss
from boat_ms._engine.frontend.batch import FlatBatch, take_apart
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms.distributed._communicator import ALONE, Portion
from boat_ms.errors import BoatValueError, ConvergenceWarning, NonFiniteError
from boat_ms.linalg import SolveInfo, Status
from boat_ms.optimizers import _nonfinite as nonfinite
from boat_ms.optimizers import _shapes, _suitability
from boat_ms.optimizers import _wording as wording
from boat_ms.optimizers._grouping import Group, groups
from boat_ms.optimizers._level import require_trainable
from boat_ms.optimizers._outer_level import Outcome, OuterLevel, Updated
from boat_ms.optimizers._runner import Request, Result
from boat_ms.tasks import Tasks

#: By (level, name), where the outer level is -1.
Figures = dict[tuple[int, str], float]

_STATUSES = list(Status)
# Over tasks these take the worst value; all other figures take the mean.
_WORST = ("status", "solve_residual", "iterations", "curvature")
_DETAILS = ("inner_residual", "direct_norm", "indirect_norm")
_REPORTED = ("outer_loss", "inner_loss", "solve_residual", *_DETAILS)
# The others are for the user to read, or are judged once callbacks may have clipped the gradient.
_ESSENTIAL = ("outer_loss", "inner_loss", "finite", *_WORST)


def _groups(outer: OuterLevel, batches: Sequence[Any], judge: Loss, commit: bool) -> list[Group]:
    def stackable(parts: Sequence[FlatBatch]) -> bool:
        for stage, batch in zip(outer.stages, parts, strict=False):
            level = stage.level
            # A callback sees one task's iterate in the Parameters, and a solver takes one task.
            if level.spec.solver or (commit and level.may_fire(level.steps * len(batches[0]))):
                return False
            if not level.loss(stage.link).stackable(batch):
                return False
        return judge.stackable(parts[-1])

    return groups(batches, stackable)


def compute(
    outer: OuterLevel,
    batches: Sequence[Any],
    *,
    commit: bool,
    next_batch: Callable[[], Any] | None = None,
) -> Outcome:
    """The outcome of a step. It changes nothing but, if ``commit``, the inner step counts."""
    lifecycle, tasks = outer.lifecycle, isinstance(batches[0], Tasks)
    if next_batch is not None and (tasks or len(outer.stages) > 1):
        who = "Tasks need" if tasks else "Several inner levels need"
        raise BoatValueError(f'{who} inner_batches="same": each has one training batch.')
    outer.attach()
    for each in outer.lifecycles:
        require_trainable(each.view)
    _suitability.require(outer.stages, tasks=tasks)
    communicator, views = lifecycle.communicator, [s.level.lifecycle.view for s in outer.stages]
    details = commit and bool(lifecycle.hooks) and any(map(lifecycle.hooks.may_read, _DETAILS))
    portion, counts = None, [view.step_count for view in views]
    if communicator.several:
        every = [q for view in (lifecycle.view, *views) for q in view.trainable_variables()]
        portion = communicator.begin(batches, every, details)
        batches, details, portion = portion.batches, portion.detailed, portion if tasks else None
    before = 0 if portion is None else portion.before
    for view in views if commit else ():
        view.step_count += before * view.steps
    found = _groups(outer, batches, outer.loss, commit)
    drawn: list[FlatBatch] = []

    def draw() -> FlatBatch:
        assert next_batch is not None
        drawn.append(take_apart(communicator.own(next_batch())))
        return drawn[-1]

    pure, proposal = (
        outer.proposal() if len(found) == 1 and not communicator.several else (None, None)
    )
    request = Request(
        step.hypergradient,
        outer.loss,
        outer.state,
        commit=commit,
        tasks=tasks,
        next_batch=next_batch and draw,
        communicator=ALONE if tasks else communicator,
        details=details,
        proposal=proposal,
    )
    result, grads, table, shapes = _run(outer, found, request, before)
    figures = _summary(list(result.outputs.names), table)
    _judge_solves(outer, figures, warn=portion is None)
    if not all(math.isfinite(v) for (_, name), v in figures.items() if name in _ESSENTIAL):
        raise _locate(outer, found, request, drawn, figures, grads)
    if portion is not None:
        grads, figures = _pool(outer, portion, grads, figures)
        _judge_solves(outer, figures, warn=True)
        for view, count in zip(views, counts, strict=True) if commit else ():
            each = (view.step_count - count - before * view.steps) // len(batches[0])
            view.step_count = count + each * portion.total
    outer.premises.check(lifecycle.view, outer.stages, result, figures, commit=commit, tasks=tasks)
    updated = None
    if proposal is not None:
        updated = Updated(pure, result.outputs.updated, math.isfinite(figures[-1, "update"]))
    return Outcome(
        [grad.tensor() for grad in grads],
        _metrics(figures, len(views)),
        _solve_info(figures),
        table[:, 0].tolist(),
        result.outputs.levels,
        shapes,
        not math.isfinite(figures[-1, "square"]),
        updated,
    )


def _run(
    outer: OuterLevel, found: list[Group], request: Request, before: int = 0
) -> tuple[Result, Sequence[Array], np.ndarray, dict[str, int]]:
    """The last group's result, the mean gradient, each task's figures, and the shapes' counts."""
    count, shapes = sum(len(group.members) for group in found), request.state.shapes
    grads: Sequence[Array] = ()
    table = np.empty(0)
    for group in found:
        numbered = group._replace(members=[before + i for i in group.members]) if before else group
        request = (
            replace(request, state=replace(request.state, shapes=shapes)) if grads else request
        )
        result = outer.runner.run(outer.stages, numbered, request)
        figures, shapes = (
            result.outputs.figures.numpy(),
            _shapes.counted(shapes, result.shape),
        )
        table = table if table.size else np.empty((count, figures.shape[-1]))
        table[group.members] = figures
        if len(found) == 1:
            return result, result.outputs.grads, table, shapes
        with lazy.session(compiled=False):
            parts = [grad * (len(group.members) / count) for grad in result.outputs.grads]
            grads = [a + b for a, b in zip(grads, parts, strict=True)] if grads else parts
    return result, grads, table, shapes


def _summary(names: list[tuple[int, str]], table: np.ndarray) -> Figures:
    if len(table) == 1:
        return dict(zip(names, table[0].tolist(), strict=True))
    columns = zip(names, table.T.tolist(), strict=True)
    return {
        key: float(np.max(column)) if key[1] in _WORST else sum(column) / len(column)
        for key, column in columns
    }


def _metrics(figures: Figures, levels: int) -> dict[str, float]:
    """The figures of the last inner level have plain names, and the others its number."""
    return {
        name if level in (-1, levels - 1) else f"{name}_{level}": value
        for (level, name), value in figures.items()
        if name in _REPORTED
    }


def _pool(
    outer: OuterLevel, portion: Portion, grads: Sequence[Array], figures: Figures
) -> tuple[Sequence[Array], Figures]:
    """The hypergradient and the figures over the tasks of all workers."""
    communicator, space = outer.lifecycle.communicator, outer.space
    own = [portion.weight, list(figures.values())]
    with lazy.session(compiled=False):
        share = (space.join(grads) * portion.weight).tensor()
        total, rows = communicator.sum("the tasks' hypergradient", share, own)
        grads = space.split(lazy.array(total))
    return grads, {
        key: max(row[i] for _, row in rows)
        if key[1] in _WORST
        else sum(w * row[i] for w, row in rows)
        for i, key in enumerate(figures)
    }


def _solve_info(figures: Figures) -> SolveInfo | None:
    """The worst of the levels' linear solves."""
    columns = [[v for (_, name), v in figures.items() if name == each] for each in _WORST[:3]]
    if not columns[0]:
        return None
    status, residual, iterations = map(max, columns)
    return SolveInfo(_STATUSES[int(status)], residual, int(iterations))


def _judge_solves(outer: OuterLevel, figures: Figures, *, warn: bool) -> None:
    for i, stage in enumerate(outer.stages):
        if not math.isfinite(figures[i, "inner_loss"] + figures.get((i, "iterations"), math.nan)):
            continue
        status, words = _STATUSES[int(figures[i, "status"])], wording.current()
        if status is Status.DIVERGED:
            top = figures[i, "curvature"]
            raise BoatValueError(
                f"The linear solve of the outer method {words.solver(stage.method)} grows instead "
                f"of converging: the inner Hessian has an eigenvalue near {top:.3g}. Nothing was "
                f"changed. {words.smaller_step.format(step=1 / top)}"
            )
        if warn and status in (Status.SINGULAR, Status.INDEFINITE):
            warnings.warn(
                f"The inner Hessian is {status.value}, so the hypergradient of the outer method "
                f"{words.solver(stage.method)} is inexact. {words.regularise}",
                ConvergenceWarning,
                stacklevel=4,
            )


def evaluate(
    outer: OuterLevel, batches: Sequence[Any], judge: Loss, steps: int | None
) -> np.ndarray:
    """For each task, ``judge`` after the solves that the methods adapt with."""
    outer.attach()
    found = _groups(outer, batches, judge, commit=False)
    request = Request(step.adaptation, judge, outer.state, steps=steps, tasks=True)
    table = _run(outer, found, request)[2]
    if not np.isfinite(table).all():
        _inspect(outer, found, request, [])
        remedy = f"{nonfinite.LOWER_RATE} {nonfinite.SINGULARITY}"
        raise nonfinite.error(f"{judge.name} after the inner solve", remedy)
    return table[:, 0].copy()


def _inspect(
    outer: OuterLevel, found: list[Group], request: Request, drawn: list[FlatBatch]
) -> None:
    """Raise at a bad input or, running the solves again, at the first bad inner step."""
    views = (stage.level.lifecycle.view for stage in outer.stages)
    nonfinite.inspect_parameters(outer.lifecycle.view, *views)
    nonfinite.inspect_batches("training", [*(b for group in found for b in group.train), *drawn])
    nonfinite.inspect_batches("validation", [group.val for group in found])
    again = itertools.cycle(drawn).__next__ if drawn else None
    _run(outer, found, replace(request, commit=False, next_batch=again, debug_nans=True))


def _locate(
    outer: OuterLevel,
    found: list[Group],
    request: Request,
    drawn: list[FlatBatch],
    figures: Figures,
    grads: Sequence[Array],
) -> NonFiniteError:
    """Name the first place where a value is not finite."""
    _inspect(outer, found, request, drawn)
    error, lower = nonfinite.error, nonfinite.LOWER_RATE
    bad = {name for (_, name), value in figures.items() if not math.isfinite(value)}
    if "inner_loss" in bad:
        return error("the inner loss at the end of the inner solve", lower)
    if "outer_loss" in bad:
        return error("the outer loss", nonfinite.SINGULARITY)
    if "solve_residual" in bad:
        return error("the linear solve", "Look for a root or a norm of zero in either loss.")
    for name, grad in zip(outer.lifecycle.view.parameter_names, grads, strict=True):
        if not nonfinite.finite(grad.tensor()):
            return error(
                f"the hypergradient of {name!r}, though both losses are finite",
                "Look for a root or a norm of zero in either loss, or unroll fewer steps.",
            )
    return error("the inner parameters or the state of the inner optimizer or the method", lower)
