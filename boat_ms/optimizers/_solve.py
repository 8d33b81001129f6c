"""The inner level during one solve: real steps, with their batches, settings and callbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from mindspore import Parameter

from boat_ms._engine.frontend.batch import FlatBatch, Stack, take_apart
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, Shape
from boat_ms._engine.transforms import lazy, xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.space import cut, join
from boat_ms.callbacks import CancelStep, Event
from boat_ms.distributed._communicator import ALONE, Communicator
from boat_ms.errors import BoatRuntimeError, BoatValueError
from boat_ms.methods import _dynamics
from boat_ms.methods._bilevel import Reshape
from boat_ms.methods._dynamics import Iterate, Move, Update
from boat_ms.methods._objective import Objective
from boat_ms.optimizers import _nonfinite as nonfinite
from boat_ms.optimizers._rates import OfOuter

if TYPE_CHECKING:
    from boat_ms.optimizers.inner import InnerOptimizer

_NO_BATCH = take_apart(None)


@dataclass(frozen=True)
class Kept:
    """What a solve leaves behind: arrays at first, Tensors once it is ``ready``."""

    parameters: Sequence[Any]
    statistics: Sequence[tuple[Parameter, Any]]
    slots: dict[str, Array]
    count: int
    origin: Array | None

    def ready(self) -> Kept:
        statistics = [(parameter, value.tensor()) for parameter, value in self.statistics]
        return replace(
            self, parameters=[a.tensor() for a in self.parameters], statistics=statistics
        )


@xp.staged
def _transfer(
    source: Node,
    target: Node,
    *,
    shapes: tuple[Sequence[Shape], ...],
    sources: Sequence[int | None],
) -> Node:
    """``target`` with each parameter that has a place in ``source`` taken from there."""
    given, own = cut(source, shapes=shapes[0]), cut(target, shapes=shapes[1])
    return join(*(mine if at is None else given[at] for mine, at in zip(own, sources, strict=True)))


@xp.staged
def _placed(source: Node, *, shapes: tuple[Sequence[Shape], ...], sources: Any) -> Node:
    zeros = join(*(p.full(shape, 0) for shape in shapes[1]))
    result: Node = _transfer(source, zeros, shapes=shapes, sources=sources)
    return result


class Solve:
    """Takes the steps of one inner solve. It changes nothing until its result is committed.

    Args:
        inner: The level.
        x: The outer parameters.
        batch: The batch, or a stack of them; None if only given gradients are applied.
        real: Whether steps count and fire callbacks.
        any_gradient: Whether a callback may change a gradient.
        statistics: Whether steps move BatchNorm's running statistics.
        more: Draws the batch of each step after the first.
        task: Tells apart the dropout masks of solves within one outer step.
        careful: Read every step's result, to find where a NaN arose.
        team: The workers among which the samples are shared out.
    """

    def __init__(
        self,
        inner: InnerOptimizer,
        x: Array,
        batch: FlatBatch | Stack | None,
        *,
        real: bool,
        any_gradient: bool = False,
        statistics: bool = False,
        more: Callable[[], Any] | None = None,
        task: int = 0,
        careful: bool = False,
        team: Communicator = ALONE,
    ) -> None:
        self._inner, self.x, self._batch = inner, x, batch
        self._real, self._any_gradient, self._statistics = real, any_gradient, statistics
        self._more, self._careful, self.team = more, careful, team
        self._key = inner._key(task, 0)
        self._taken = 0
        self.paired = False
        self._origin: Array | None = None
        self.constraints = inner._constraints
        if batch is not None:
            self._bind(batch)
        self.rate: Objective | None = None
        if inner._rate is not None:
            self.rate = OfOuter(inner._rate.bind(_NO_BATCH, self._key))
        self._learned = None if self.rate is None else self.rate.value(x, x)
        self._refresh()

    def _bind(self, batch: FlatBatch | Stack) -> None:
        self._batch = batch
        self.f = self.team.bind(self._inner._loss, batch, self._key)

    def _refresh(self) -> None:
        inner = self._inner
        inner._mirror.refresh()
        space, mirror = inner._space, inner._mirror
        frozen = tuple(
            (s, not q.requires_grad) for s, q in zip(space.shapes, space.parameters, strict=True)
        )
        self._frozen = frozen if any(flag for _, flag in frozen) else None
        self._varying = mirror.varying()
        self._fixed: dict[str, Array] = {}
        self._last: Move | None = None
        for name in mirror.slots:
            if name not in inner._first_slots:
                parts = [np.ravel(part) for part in mirror.initial(name)]
                inner._first_slots[name] = xp.array(np.concatenate(parts))

    def start(self) -> Iterate:
        inner = self._inner
        y = inner._space.read() if inner._origin is None else inner._origin
        self._origin = None if inner.warm_start else y
        if any(at is not None for at in inner._shared):
            shapes = (inner._outer_space.shapes, inner._space.shapes)
            y = _transfer(self.x, y, shapes=shapes, sources=inner._shared)
        if inner._restarts:
            return Iterate(y, dict(inner._first_slots), inner._mirror.start)
        return Iterate(y, inner._first_slots | inner._slots, inner._count)

    def run(self, steps: int) -> Iterate:
        """Take plain steps from the start."""
        point = self.start()
        for _ in xp.loop(steps):
            point = self.step(point, None, None)
        return point

    def fresh(self, y: Array) -> Iterate:
        return Iterate(y, dict(self._inner._first_slots), self._inner._mirror.start)

    @property
    def shares(self) -> bool:
        return any(at is not None for at in self._inner._shared)

    def pair(self) -> None:
        """Note that each outer parameter is the start of the inner one in its place."""
        inner, self.paired = self._inner, True
        for outer, own in zip(inner._outer_space.parameters, inner._space.parameters, strict=False):
            if outer.requires_grad and not own.requires_grad:
                raise BoatValueError(
                    f"The inner parameter {own.name!r} is frozen, so the outer one that it starts "
                    f"from, {outer.name!r}, would get no gradient through it. Freeze both, or give "
                    "both levels one model and the inner optimizer only the part that adapts."
                )

    def latest(self) -> Objective:
        """The loss of the latest step, or before any, of the first."""
        return self.f.redrawn(max(self._taken, 1))

    def trainable(self, v: Array) -> Array:
        """``v`` with zeros for the frozen parameters."""
        if self._frozen is None:
            return v
        return v * self._inner._space.spread([float(not frozen) for _, frozen in self._frozen])

    def keep(self, end: Iterate) -> Kept:
        parameters, statistics = self._inner._space.split(end.y), list(end._statistics.values())
        slots = {} if self._inner._restarts and self._batch is not None else end._slots
        return Kept(parameters, statistics, slots, end._count, self._origin)

    def to_outer(self, v: Array) -> Array:
        inner = self._inner
        sources = tuple(inner._space.position(q) for q in inner._outer_space.parameters)
        result: Array = _placed(
            v, shapes=(inner._space.shapes, inner._outer_space.shapes), sources=sources
        )
        return result

    def to_inner(self, u: Array) -> Array:
        shapes = (self._inner._outer_space.shapes, self._inner._space.shapes)
        result: Array = _placed(u, shapes=shapes, sources=self._inner._shared)
        return result

    def _settings(self, count: int) -> dict[str, Array]:
        """Settings that stay the same are the same arrays, so a graph takes each once."""
        if self._fixed and not self._varying:
            return self._fixed
        values = self._inner._mirror.settings(count)
        first = {"lr": self._learned} if self._learned is not None else {}
        known = {k: v for k, v in self._fixed.items() if k not in self._varying} | first
        names = ["lr", *(name for name in values if name != "lr")]
        self._fixed = {n: known[n] if n in known else self._array(values[n]) for n in names}
        return self._fixed

    def _array(self, value: float | tuple[float, ...]) -> Array:
        if not isinstance(value, tuple):
            return xp.array(value)
        pairs = zip(self._inner._mirror.groups, map(xp.array, value), strict=True)
        by_parameter = {i: array for group, array in pairs for i in group}
        return self._inner._space.spread([by_parameter[i] for i in range(len(by_parameter))])

    def learning_rate(self, point: Iterate) -> Array:
        return self._settings(self._last_count(point))["lr"]

    def _last_count(self, point: Iterate) -> int:
        # A list of rates may end with the solve's last step.
        return point._count - (point._move is not None and self._taken >= self._inner.steps)

    def decay(self, point: Iterate) -> Array | None:
        """The weight of the L2 penalty that the optimizer's weight decay amounts to."""
        settings = self._settings(self._last_count(point))
        if "weight_decay" not in settings or getattr(self._inner._mirror.rule, "decoupled", False):
            return None
        weight = settings["weight_decay"]
        if "decay_mask" in self._inner._mirror.slots:
            weight = weight * self._inner._first_slots["decay_mask"]
        if self._frozen is not None:
            weight = weight * self._inner._space.spread([float(not f) for _, f in self._frozen])
        return weight / settings["scale"] if "scale" in settings else weight

    def _move(self, point: Iterate, objective: Any) -> Move:
        mirror, settings = self._inner._mirror, self._settings(point._count)
        if self._last is None or self._varying:
            update = Update(
                mirror.rule, mirror.slots, tuple(settings), self.constraints, self._frozen
            )
            self._last = Move(objective, update, tuple(settings.values()), self._inner._first_slots)
        return self._last._replace(objective=objective)

    def plain_step(self, point: Iterate, gradient: Array) -> Iterate:
        """The optimizer's update alone."""
        return _dynamics.advance(self.x, point, self._move(point, None), gradient)

    def step(self, point: Iterate, reshape: Reshape | None, gradient: Array | None) -> Iterate:
        inner = self._inner
        if self._more is not None and self._taken:
            self._bind(take_apart(self._more()))
        self._taken += 1
        if self._real:
            inner.step_count += self._batch.count if isinstance(self._batch, Stack) else 1
            if inner._hooks.may_fire(inner.step_count):
                return self._step_with_callbacks(point, reshape, gradient)
        objective = self._objective(reshape)
        if self._careful:
            self._inspect(point, objective)
        return self._advance(point, objective, gradient)

    def _objective(self, reshape: Reshape | None) -> Objective:
        f = self.f.redrawn(self._taken)
        return f if reshape is None else reshape(f)

    def _advance(self, point: Iterate, objective: Objective, gradient: Array | None) -> Iterate:
        after = _dynamics.advance(self.x, point, self._move(point, objective), gradient)
        if self._statistics:
            moved = objective.statistics(self.x, point.y, point._statistics)
            after = after if moved is point._statistics else replace(after, _statistics=moved)
        return after

    def _inspect(self, point: Iterate, objective: Objective) -> None:
        inner, x, y = self._inner, self.x, point.y
        parts = zip(inner.parameter_names, inner._space.split(objective.grad_y(x, y)), strict=True)
        found = {"the inner parameters": y, "the inner loss": objective.value(x, y)}
        found |= {f"the inner gradient of {name!r}": part for name, part in parts}
        for what, value in found.items():
            if not np.isfinite(value.numpy()).all():
                remedy = nonfinite.LOWER_RATE if self._taken > 1 else nonfinite.SINGULARITY
                raise nonfinite.error(f"{what} at inner step {self._taken} of this solve", remedy)

    def _step_with_callbacks(
        self, point: Iterate, reshape: Reshape | None, gradient: Array | None
    ) -> Iterate:
        inner, space = self._inner, self._inner._space
        assert isinstance(self._batch, FlatBatch)
        after, batch, first_cost_fn = replace(point, _move=None), self._batch, inner._cost_fn
        outdated, followed = inner._loss.outdated(batch), False
        spoiled = None if self._any_gradient else inner._loss.overwritten(batch, self.x, point.y)
        frozen = self._frozen
        inner._show(point)
        inner.metrics, inner.grads, inner.batch = {}, [], batch.batch
        with contextlib.suppress(CancelStep), self.team.together("an inner step's end"):
            inner._emit(Event.STEP_BEGIN)
            if inner.batch is not batch.batch:
                self._bind(take_apart(inner.batch))
            inner._emit(Event.LOSS_BEGIN)
            if followed := self._for_any_worker(outdated()):
                self._bind(self._batch)
            objective = self._objective(reshape)
            slope = objective.grad_y(self.x, point.y) if gradient is None else gradient
            loss, grads = objective.value(self.x, point.y), space.tensors(slope)
            inner.metrics["inner_loss"] = float(loss)
            inner._emit(Event.BACKWARD_BEGIN)
            inner.grads = grads
            inner._emit(Event.BACKWARD_END)
            if not np.isfinite(inner.metrics["inner_loss"]):
                self._inspect(point, objective)
            cost_fn, grads, changed = inner._steer(grads)
            if changed and not self._any_gradient:
                raise BoatRuntimeError(
                    "An inner callback changed a gradient. The outer method differentiates the "
                    "inner solve and cannot follow that change, so the hypergradient would be "
                    "wrong. Express it through `update_cost_fn`, the learning rate or "
                    "`constraints`, all of which are followed."
                )
            self.team.barrier("an inner update")
            self._refresh()
            after = self._advance(point, objective, space.join(grads) if changed else slope)
            self._require_untouched(point.y)
            inner._show(after)
            inner._use(cost_fn)
            inner._emit(Event.STEP_END)
        self._require_untouched(after.y)
        if spoiled is not None and spoiled():
            raise BoatRuntimeError(
                "An inner callback overwrote a value that the inner loss reads, so the earlier "
                "steps can no longer be differentiated. Set `optimizer.batch` to a new batch, give "
                "a new loss through `update_cost_fn`, or write from an outer callback."
            )
        self._refresh()
        if self._frozen != frozen and not self._any_gradient:
            raise BoatRuntimeError(
                "An inner callback froze or unfroze an inner parameter, which the hypergradient "
                "cannot follow. Do that from an outer callback, or set its group's rate to zero."
            )
        inner._hide()
        # A new loss stays, and a new batch was for this step alone.
        followed = followed or self._for_any_worker(outdated())
        if followed or self._batch is not batch or inner._cost_fn is not first_cost_fn:
            self._bind(batch)
        return after

    def _for_any_worker(self, outdated: bool) -> bool:
        """Workers bind a loss together."""
        return any(self.team.gather("what the inner loss reads", outdated))

    def _require_untouched(self, y: Array) -> None:
        now = np.concatenate([q.asnumpy().ravel() for q in self._inner._space.parameters])
        lazy.flush()
        if not np.array_equal(now, y.numpy(), equal_nan=True):
            raise BoatRuntimeError(
                "An inner callback wrote to the inner parameters, which the solve cannot follow. "
                "Use `constraints` to keep them in a set, or write from an outer callback."
            )
