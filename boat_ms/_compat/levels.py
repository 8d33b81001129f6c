"""The native optimizers, with the few things that BOAT's loop does differently."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from boat_ms._engine.frontend.batch import take_apart
from boat_ms.methods import Bilevel, Estimate, State
from boat_ms.optimizers import _estimate as estimate
from boat_ms.optimizers.inner import InnerOptimizer
from boat_ms.optimizers.outer import OuterOptimizer
from boat_ms.tasks import Tasks


class Inner(InnerOptimizer):
    #: Each solve starts with the optimizer's first state, as NGD's copy of it does.
    forgets = False

    @property
    def _restarts(self) -> bool:
        return self.forgets or super()._restarts


class Outer(OuterOptimizer):
    def losses(self, train: Any, val: Any) -> tuple[float, float]:
        """The inner and the outer loss at the present parameters. One call, and no side effect."""
        inner = self.inner
        with inner._session():
            x, y = self._space.read(), inner._space.read()
            f = inner._loss.bind(take_apart(train), inner._key(0, 2))
            F = self._loss.bind(take_apart(val), inner._key(0, 3))
            lower, upper = f.value(x, y), F.value(x, y)
        return float(lower), float(upper)

    @contextmanager
    def task_losses(self, train: Tasks, val: Tasks) -> Iterator[list[float]]:
        """A list that gets each task's outer loss in the enclosed step, which gives their mean."""
        method, pending = self._method, []
        found: list[float] = []

        def hypergradient(problem: Bilevel, state: State) -> Estimate:
            result = method.hypergradient(problem, state)
            y = result.end.y if result.at is None else result.at
            pending.append(problem.F.value(problem.x, y))
            return result

        self._method = copy.copy(method)
        vars(self._method)["hypergradient"] = hypergradient
        groups = None
        if self.inner._hooks:  # whether tasks are stacked then depends on the step count
            groups = estimate.task_groups(self, train, val, self._loss, callbacks=True)
        try:
            yield found
        finally:
            self._method = method
        losses = np.full(len(train), np.nan)
        if len(pending) == 1:
            losses[:] = pending[0].numpy()
        elif pending:
            groups = groups or estimate.task_groups(self, train, val, self._loss, callbacks=False)
            for group, value in zip(groups, pending, strict=True):
                losses[group.members] = value.numpy()
        found += losses.tolist()
