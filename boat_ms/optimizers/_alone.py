"""What an inner level computes with no outer step around it. None of it changes the state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._bilevel import step
from boat_ms._bilevel.state import InnerState, OuterState
from boat_ms._engine.frontend.batch import FlatBatch, take_apart
from boat_ms._support import checks
from boat_ms.distributed._communicator import ALONE
from boat_ms.errors import BoatValueError
from boat_ms.methods import Unroll
from boat_ms.methods._iterates import Point
from boat_ms.methods._loop import Dynamics, InnerLoop
from boat_ms.optimizers import _nonfinite as nonfinite
from boat_ms.optimizers._grouping import Group
from boat_ms.optimizers._inner_level import TRAINING, InnerLevel
from boat_ms.optimizers._runner import Request, Runner, Stage, session

#: Parameters, each with the array that is to be written to it.
Writes = Sequence[tuple[Any, Any]]


def solve(
    level: InnerLevel,
    runner: Runner,
    batch: FlatBatch,
    steps: int | None,
    *,
    commit: bool,
    later: Callable[[], Any] | None = None,
) -> tuple[float, step.Solved]:
    """The loss after a solve, and the solve. With ``commit`` its steps count and fire callbacks."""
    stages, group = [Stage(level, level.link, Unroll())], Group([batch], batch, [0])
    drawn: list[FlatBatch] = []

    def draw() -> FlatBatch:
        assert later is not None
        drawn.append(take_apart(later()))
        return drawn[-1]

    request = Request(
        step.adaptation,
        None,
        OuterState((None,)),
        commit=commit,
        steps=None if steps is None else checks.count("steps", steps),
        next_batch=later and draw,
        communicator=level.lifecycle.communicator if commit else ALONE,
    )
    outputs = runner.run(stages, group, request).outputs
    if not np.isfinite(figures := outputs.figures.numpy()).all():
        nonfinite.inspect_parameters(level.lifecycle.view)
        nonfinite.inspect_batches("training", [batch, *drawn])
        again = iter(drawn).__next__ if drawn else None
        runner.run(stages, group, replace(request, commit=False, next_batch=again, debug_nans=True))
        raise nonfinite.error("the end of the inner solve", nonfinite.LOWER_RATE)
    return float(figures[0]), outputs.levels[0]


def gradient(level: InnerLevel, batch: FlatBatch) -> tuple[float, list[Tensor], Writes]:
    """The loss and its gradients at the present parameters, and the statistics after a step."""
    link, space, lifecycle = level.link, level.spec.space, level.lifecycle
    with session(level.spec, "the inner gradient"):
        f = lifecycle.communicator.bind(level.loss(link), batch, level.key(TRAINING))
        x, y = link.upstream.read(), space.read()
        loss, parts, statistics = f.value(x, y), space.split(f.grad_y(x, y)), f.statistics(x, y, {})
    if not math.isfinite(float(loss)):
        nonfinite.inspect_batches("training", [batch])
        raise nonfinite.error("the inner loss", nonfinite.SINGULARITY)
    grads = [part.tensor() for part in parts]
    nonfinite.joint_norm(grads, lifecycle.view.parameter_names, "inner gradient")
    return float(loss), grads, list(statistics.values())


def update(level: InnerLevel, grads: Sequence[Tensor]) -> tuple[Writes, InnerState]:
    """One step along these gradients. It goes on from the optimizer's state in any case."""
    link, spec, state, key = level.link, level.spec, level.state, level.key(TRAINING)
    if spec.solver is not None:
        raise BoatValueError(f"{type(spec.solver).__name__} takes no single steps. Use `adapt`.")
    spec.optimizer.require_rates(state.count + 1)
    origin = None if spec.warm_start else level.start()[0]
    with session(spec, "the inner update"):
        updates, rate, space = (
            link.updates(state.count, key, None),
            link.learned_rate(key),
            spec.space,
        )
        none: Any = None
        dynamics = Dynamics(
            link.upstream, space, none, None, updates, spec.first_slots(), rate, None, False
        )
        loop = InnerLoop(link.upstream.read(), dynamics)
        end = loop.advance(Point(space.read(), state.slots), none, space.join(grads))
        parts, poison = space.split(end.y), step.poison(end.y, *end.slots.values())
    if not math.isfinite(float(poison)):
        raise nonfinite.error("the inner update", nonfinite.LOWER_RATE)
    after = replace(state, slots=end.slots, count=state.count + 1, origin=origin)
    return list(zip(space.parameters, parts, strict=True)), after
