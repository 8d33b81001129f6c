"""Tells the user, once, when a hypergradient rests on a premise that does not hold."""

from __future__ import annotations

import collections
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from boat_ms._bilevel.objectives import Compiled
from boat_ms.errors import BoatValueError, BoatWarning, ConvergenceWarning
from boat_ms.methods import BoatGAFFO, Implicit, Reptile
from boat_ms.methods._options import is_traceable, parts
from boat_ms.optimizers import _wording as wording
from boat_ms.optimizers._runner import Result, Stage

# A warm-started solve converges over many outer steps, so it is judged over this many.
_WINDOW = 20


class Premises:
    """What the steps of one outer optimizer have shown so far."""

    def __init__(self) -> None:
        self._warned: set[Any] = set()
        self._reached = False
        self._structures: set[Any] = set()
        self._gaps: dict[int, collections.deque[float]] = {}

    def check(
        self,
        view: Any,
        stages: Sequence[Stage],
        result: Result,
        figures: Any,
        *,
        commit: bool,
        tasks: bool,
    ) -> None:
        if not self._reached:
            _require_reach(view, stages, result)
            self._reached = True
        bound = [result.F, *(objectives[0] for objectives in result.objectives)]
        if all(isinstance(f, Compiled) for f in bound):
            oracles = tuple(f.oracles for f in bound)  # type: ignore[attr-defined]
            if oracles not in self._structures and len(self._structures) < 64:
                self._structures.add(oracles)
                self._check_structure(view, stages, result, oracles)
        for i, stage in enumerate(stages):
            if (i, "remaining") in figures and ("stationary", i) not in self._warned:
                cold = tasks or not stage.level.spec.warm_start or any(stage.link.shared)
                self._check_stationary(i, stage, figures, cold=cold, commit=commit)

    def _warn(self, topic: Any, message: str, category: type[Warning] = BoatWarning) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, category, stacklevel=2)

    def _check_structure(
        self, view: Any, stages: Sequence[Stage], result: Result, oracles: Sequence[Any]
    ) -> None:
        for stage, f in zip(stages, oracles[1:], strict=True):
            names = stage.level.lifecycle.view.parameter_names
            if kinked := [names[i] for i in f.kinked]:
                self._warn(
                    "kink",
                    f"The inner loss takes an absolute value or a norm of {kinked}. Gradient steps "
                    "never settle at its kink, so the hypergradient is unreliable. Take that term "
                    f"out, and {wording.current().prox}.",
                )
        if unreached := _unreached(view, stages, result, oracles):
            self._warn(
                "zero",
                f"The hypergradient of {unreached} is zero whatever the data: no derivative leads "
                "from the outer loss to it. Look for a `stop_gradient`, a comparison or a no-grad "
                "block on the way, or leave the parameter out of the outer optimizer.",
            )

    def _check_stationary(
        self, i: int, stage: Stage, figures: Any, *, cold: bool, commit: bool
    ) -> None:
        remaining, loss = figures[i, "remaining"], abs(figures[-1, "outer_loss"])
        gap = remaining / (loss or math.inf)
        if abs(remaining) <= 1e-3 * figures[i, "reach"]:  # y has next to no way left to go
            gap = remaining = 0.0
        window = self._gaps.setdefault(i, collections.deque(maxlen=_WINDOW))
        if cold:
            spoiled = abs(gap) > 0.25 or abs(remaining) > abs(figures[i, "done"])
        elif not commit:
            spoiled = not window and abs(gap) > 0.25
        else:
            window.append(gap)
            # A minibatch's gradient never vanishes, but its noise averages out.
            doubt = 4 * np.std(window) / _WINDOW**0.5 if len(window) == _WINDOW else math.inf
            spoiled = doubt < math.inf and abs(np.mean(window)) > 0.25 + doubt
        if spoiled:
            words = wording.current()
            self._warn(
                ("stationary", i),
                f"The inner solve ends far from its minimum: reaching that would change the outer "
                f"loss of {loss:.3g} by about {remaining:.3g}. {words.solver(stage.method)} "
                f"assumes the minimum, so its hypergradient is unreliable. {words.converge}",
                ConvergenceWarning,
            )


def _by_start_or_update(stages: Sequence[Stage], result: Result) -> bool:
    pairs = zip(stages, result.outputs.levels, strict=True)
    return any(solved.paired or s.link.read_by_update() for s, solved in pairs)


def _require_reach(view: Any, stages: Sequence[Stage], result: Result) -> None:
    """Refuse a problem in which no loss reads an outer parameter."""
    bound = [result.F, *(f for objectives in result.objectives for f in objectives)]
    if not (_by_start_or_update(stages, result) or any(f.may_read_x() for f in bound)):
        raise BoatValueError(
            f"No outer parameter reaches either loss: {view.parameter_names} are not used, or only "
            f"where no gradient flows. {wording.current().reach}"
        )


def _unreached(
    view: Any, stages: Sequence[Stage], result: Result, oracles: Sequence[Any]
) -> list[str]:
    """The trainable outer parameters to which no derivative leads, going back level by level."""
    F, last = oracles[0], stages[-1].link
    every = (*last.upstream.parameters, *last.spec.space.parameters)
    reached = {id(q) for q, node in zip(every, (*F.x, *F.y), strict=True) if node in F.smooth}
    levels = zip(stages, result.outputs.levels, result.objectives, oracles[1:], strict=True)
    for stage, solved, objectives, f in reversed(list(levels)):
        link = stage.link
        # Such a method, or a further function of the user's, has ways of its own to x.
        further = any(getattr(other, "oracles", None) is not f for other in objectives)
        if solved.paired or further or _ignores_F(stage.method):
            return []
        if any(id(q) in reached for q in link.spec.space.parameters):
            converged = isinstance(parts(stage.method)[-1], Implicit)
            pairs = zip(link.upstream.parameters, f.x, strict=True)
            reached |= {id(q) for q, node in pairs if node in f.coupled} | link.read_by_update(
                converged=converged
            )
    named = zip(view.parameter_names, view.trainable_variables(), strict=True)
    return [name for name, q in named if q.requires_grad and id(q) not in reached]


def _ignores_F(method: Any) -> bool:
    return not is_traceable(method) or isinstance(parts(method)[-1], Reptile | BoatGAFFO)
