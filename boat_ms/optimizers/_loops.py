"""Inner loops that run on the host: to fire callbacks, to find a NaN, or to call a solver."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from boat_ms._bilevel.functions import UserFunctions
from boat_ms._bilevel.loss import Batch
from boat_ms._bilevel.spec import Link
from boat_ms._engine.frontend.batch import FlatBatch, Stack, take_apart
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms.callbacks import CancelStep, Event
from boat_ms.distributed._communicator import Communicator
from boat_ms.errors import BoatRuntimeError
from boat_ms.methods import Objective
from boat_ms.methods._iterates import Point, Reshape
from boat_ms.methods._loop import Dynamics, InnerLoop
from boat_ms.optimizers import _nonfinite as nonfinite
from boat_ms.optimizers import _solvers as solvers
from boat_ms.optimizers._inner_level import InnerLevel


@dataclass(frozen=True, eq=False)
class Context:
    """What these loops need beyond the dynamics."""

    level: InnerLevel
    link: Link
    functions: UserFunctions
    communicator: Communicator
    #: Binds the present inner loss to a batch, which becomes the latest one.
    bind: Callable[[Batch], Objective]
    #: Whether the method stays valid when a callback changes a gradient.
    any_gradient: bool


class HostLoop(InnerLoop):
    def __init__(self, context: Context, x: Array, dynamics: Dynamics) -> None:
        super().__init__(x, dynamics)
        self.context = context

    def inspect(self, point: Point, objective: Objective) -> None:
        """Raise at a value of this step that is not finite."""
        names, x, y = self.context.level.lifecycle.view.parameter_names, self.x, point.y
        parts = zip(names, self.dynamics.space.split(objective.grad_y(x, y)), strict=True)
        found = {"the inner parameters": y, "the inner loss": objective.value(x, y)}
        found |= {f"the inner gradient of {name!r}": part for name, part in parts}
        for what, value in found.items():
            if not np.isfinite(value.numpy()).all():
                remedy = nonfinite.LOWER_RATE if self.taken > 1 else nonfinite.SINGULARITY
                raise nonfinite.error(f"{what} at inner step {self.taken} of this solve", remedy)


class DebugNans(HostLoop):
    """Reads every step's values, to find where a NaN arose."""

    def advance(self, point: Point, objective: Objective, gradient: Array | None) -> Point:
        self.inspect(point, objective)
        return super().advance(point, objective, gradient)


class WithSolver(HostLoop):
    """Its one step is a whole solve by an outside solver."""

    def advance(self, point: Point, objective: Objective, gradient: Array | None) -> Point:
        context, batch = self.context, self.context.functions.train
        assert isinstance(batch, FlatBatch)
        y = solvers.minimise(context.link, objective, batch.batch, self.x, point.y)
        if not np.isfinite(y).all():
            raise nonfinite.error("the inner solver's result", "Check the solver and its data.")
        return replace(point, y=lazy.array(y), count=point.count + 1, index=point.index + 1)


class WithCallbacks(HostLoop):
    """Counts each step, and fires its callbacks with the iterate in the Parameters."""

    def step(self, point: Point, reshape: Reshape | None, gradient: Array | None) -> Point:
        self.begin_step()
        lifecycle, batch = self.context.level.lifecycle, self.context.functions.train
        lifecycle.view.step_count += batch.count if isinstance(batch, Stack) else 1
        if isinstance(batch, Stack) or not lifecycle.hooks.may_fire(lifecycle.view.step_count):
            return self.advance(point, self.objective(reshape), gradient)
        context, level, first_cost_fn = self.context, self.context.level, lifecycle.cost_fn
        loss, frozen = level.loss(context.link), self.dynamics.space.frozen()
        outdated = loss.outdated(batch)
        overwritten = None if context.any_gradient else loss.overwritten(batch, self.x, point.y)
        self._after, self._rebound = replace(point, move=None, index=point.index + 1), False
        self._show(point)
        lifecycle.view.metrics, lifecycle.view.grads, lifecycle.view.batch = {}, [], batch.batch
        with contextlib.suppress(CancelStep), context.communicator.together("an inner step's end"):
            self._fire(point, reshape, gradient, batch, outdated)
        self._require_untouched(self._after.y)
        if overwritten is not None and overwritten():
            raise BoatRuntimeError(
                "An inner callback overwrote a value that the inner loss reads, so the earlier "
                "steps can no longer be differentiated. Set `optimizer.batch` to a new batch, give "
                "a new loss through `update_cost_fn`, or write from an outer callback."
            )
        self._refresh()
        if self.dynamics.space.frozen() != frozen and not context.any_gradient:
            raise BoatRuntimeError(
                "An inner callback froze or unfroze an inner parameter, which the hypergradient "
                "cannot follow. Do that from an outer callback, or set its group's rate to zero."
            )
        level.hide()
        # A new loss stays, and a new batch was for this step alone.
        changed = self._for_any_worker(outdated()) or lifecycle.cost_fn is not first_cost_fn
        if changed or self._rebound:
            self.f = context.bind(batch)
        return self._after

    def _fire(
        self,
        point: Point,
        reshape: Reshape | None,
        gradient: Array | None,
        batch: FlatBatch,
        outdated: Callable[[], bool],
    ) -> None:
        context, lifecycle, space = self.context, self.context.level.lifecycle, self.dynamics.space
        lifecycle.emit(Event.STEP_BEGIN)
        if lifecycle.view.batch is not batch.batch:
            self._rebind(take_apart(lifecycle.view.batch).owned())
        lifecycle.emit(Event.LOSS_BEGIN)
        if self._for_any_worker(outdated()):
            self._rebind(context.functions.train)
        objective = self.objective(reshape)
        slope = objective.grad_y(self.x, point.y) if gradient is None else gradient
        loss, grads = objective.value(self.x, point.y), space.tensors(slope)
        lifecycle.view.metrics["inner_loss"] = float(loss)
        lifecycle.show(grads)
        if not np.isfinite(lifecycle.view.metrics["inner_loss"]):
            self.inspect(point, objective)
        cost_fn, grads, changed = lifecycle.steer(grads)
        if changed and not context.any_gradient:
            raise BoatRuntimeError(
                "An inner callback changed a gradient. The outer method differentiates the inner "
                "solve and cannot follow that change, so the hypergradient would be wrong. Give "
                "the InnerOptimizer that change as `transform=`, which is differentiated."
            )
        context.communicator.barrier("an inner update")
        self._refresh()
        after = self.advance(point, objective, space.join(grads) if changed else slope)
        if after.move is not None and not changed:  # so that the record does not hold the slope
            after = replace(after, move=replace(after.move, gradient=gradient))
        self._after = after
        self._require_untouched(point.y)
        self._show(after)
        lifecycle.cost_fn = cost_fn
        lifecycle.emit(Event.STEP_END)

    def _rebind(self, batch: Batch) -> None:
        self.f, self._rebound = self.context.bind(batch), True

    def _refresh(self) -> None:
        self.context.level.spec.optimizer.refresh()
        self.context.level.spec.first_slots()

    def _show(self, point: Point) -> None:
        level = self.context.level
        level.show(point.y, level.updates_by(self.context.link, point))

    def _for_any_worker(self, outdated: bool) -> bool:
        """Workers bind a loss together."""
        return any(self.context.communicator.gather("what the inner loss reads", outdated))

    def _require_untouched(self, y: Array) -> None:
        now = np.concatenate([q.asnumpy().ravel() for q in self.dynamics.space.parameters])
        if not np.array_equal(now, y.numpy(), equal_nan=True):
            raise BoatRuntimeError(
                "An inner callback wrote to the inner parameters, which the solve cannot follow. "
                "Use `constraints` to keep them in a set, or write from an outer callback."
            )
