"""The owner of the outer level's state."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mindspore import Tensor

from boat_ms._bilevel.loss import Loss
from boat_ms._bilevel.state import OuterState
from boat_ms._bilevel.step import Solved, poison
from boat_ms._engine.frontend.batch import copied, take_apart
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.space import Space
from boat_ms._mindspore import storage
from boat_ms._rules import NativeOptimizer
from boat_ms._rules.update import Form, Proposal, group_numbers
from boat_ms.linalg import SolveInfo
from boat_ms.methods._options import parts
from boat_ms.optimizers import _nonfinite as nonfinite
from boat_ms.optimizers._lifecycle import Lifecycle
from boat_ms.optimizers._premises import Premises
from boat_ms.optimizers._progress import Progress
from boat_ms.optimizers._runner import Runner, Stage, session


@dataclass(frozen=True)
class Outcome:
    """A hypergradient, and what committing its step would change."""

    grads: list[Tensor]
    metrics: dict[str, float]
    solve: SolveInfo | None
    #: The outer loss of each task.
    losses: list[float]
    levels: Sequence[Solved]
    shapes: dict[str, int]
    #: Whether the square of the hypergradient may overflow.
    huge: bool
    #: The outer update along ``grads``, if the step's graph has made it.
    updated: Updated | None


@dataclass(frozen=True)
class Updated:
    """The result of a `Proposal`, and the optimizer's side of it."""

    pure: Any
    arrays: Sequence[Any]
    finite: bool


class OuterLevel:
    """The outer parameters with their optimizer, and the inner levels beneath them."""

    def __init__(
        self,
        space: Space,
        optimizer: NativeOptimizer,
        projections: tuple[Any, ...],
        stages: Sequence[Stage],
        lifecycle: Lifecycle,
    ) -> None:
        self.space, self.optimizer, self.projections = space, optimizer, projections
        self.stages, self.lifecycle = stages, lifecycle
        self.state = OuterState((None,) * len(stages))
        self.runner, self.premises, self.progress = Runner(), Premises(), Progress()
        #: This level's, and then each inner level's.
        self.lifecycles = [lifecycle, *(stage.level.lifecycle for stage in stages)]
        self._groups = group_numbers(optimizer.groups)
        self._loss: Loss | None = None

    @property
    def loss(self) -> Loss:
        """The outer loss, which a callback may have replaced."""
        if self._loss is None or self._loss.call is not self.lifecycle.cost_fn:
            self._loss = self.stages[-1].link.compile(
                self.lifecycle.cost_fn, "the outer loss", split=True
            )
        return self._loss

    def value(self, loss: Loss, batch: Any) -> float:
        """A loss at the present parameters."""
        return self.runner.value(self.stages[-1], loss, take_apart(batch))

    def attach(self) -> None:
        """Make these the outer parameters that the inner optimizers' own calls read."""
        for stage in self.stages:
            stage.level.link = stage.link

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for stage in self.stages:
                stack.enter_context(stage.level.transaction())
            yield

    def proposal(self) -> tuple[Any, Proposal | None]:
        """The next update as a rule, unless only the stock optimizer can make it."""
        if (pure := self.optimizer.pure_update()) is None:
            return None, None
        space = self.space
        form = Form(pure.rule, space.shapes, self._groups, space.frozen(), self.projections)
        settings = {name: lazy.array(value) for name, value in pure.settings.items()}
        slots = [[lazy.array(part) for part in parts] for parts in pure.slots.values()]
        return pure, Proposal(form, settings, slots)

    def is_current(self, outcome: Outcome) -> bool:
        """Whether the step's graph made the update, and no callback can have had a say since."""
        hooks, step = self.lifecycle.hooks, self.lifecycle.view.step_count
        inner_callbacks = any(lifecycle.hooks for lifecycle in self.lifecycles[1:])
        return outcome.updated is not None and not (inner_callbacks or hooks.may_intervene(step))

    def prepare(self, grads: Sequence[Tensor]) -> Updated | None:
        """The update along these gradients, where it has a rule."""
        pure, proposal = self.proposal()
        if proposal is None:
            return None
        with session(self.stages[0].level.spec, "the outer update"):
            slopes = [
                lazy.array(g if g.dtype == q.dtype else g.astype(q.dtype))
                for q, g in zip(self.space.parameters, grads, strict=True)
            ]
            arrays = proposal.apply(self.space.arrays(), slopes)
            return Updated(pure, arrays, math.isfinite(float(poison(*arrays))))

    def update(self, grads: Sequence[Tensor], updated: Updated | None) -> None:
        """Move the parameters, or raise and change nothing."""
        if updated is None:
            self._update_natively(grads)
        elif not updated.finite:
            raise _overflow()
        else:
            values, n = [array.value() for array in updated.arrays], len(self.space.parameters)
            slots = enumerate(updated.pure.slots, 1)
            updated.pure.commit({name: values[n * i : n * i + n] for i, name in slots})
            storage.write_all(zip(self.space.parameters, values, strict=False))
        self.progress.step_taken(self.lifecycle.view.metrics)

    def _update_natively(self, grads: Sequence[Tensor]) -> None:
        parameters = self.space.parameters
        every = [*parameters, *self.optimizer.state()]
        before = copied(every)
        try:
            self.optimizer.apply(grads)
            for parameter, project, old in zip(parameters, self.projections, before, strict=False):
                if not parameter.requires_grad:  # momentum and decay have moved it
                    storage.write(parameter, old)
                elif project is not None:
                    with lazy.session(compiled=False):
                        storage.write(parameter, lazy.apply(project, parameter).value())
            if not all(map(nonfinite.finite, parameters)):
                raise _overflow()
        except BaseException:
            for parameter, old in zip(every, before, strict=True):
                storage.write(parameter, old)
            raise

    def commit(self, outcome: Outcome) -> None:
        """Keep the inner solves and the methods' states."""
        states = []
        for stage, solved, old in zip(self.stages, outcome.levels, self.state.methods, strict=True):
            stage.level.commit(stage.link, solved)
            states.append(solved.state if solved.parameters else old)
        self.state = OuterState(tuple(states), self.state.iteration + 1, outcome.shapes)

    def set_method(self, place: int, method: Any) -> None:
        """Go on with another method. One of another kind starts from its own first state."""
        stage = self.stages[place]
        if [*map(type, parts(method))] != [*map(type, parts(stage.method))]:
            states = (None if i == place else state for i, state in enumerate(self.state.methods))
            self.state = replace(self.state, methods=tuple(states))
        stage.method = method


def _overflow() -> Exception:
    return nonfinite.error("the outer update", "Lower the outer learning rate.")
