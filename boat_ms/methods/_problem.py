"""One outer step's problem, as a method sees it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from boat_ms._engine.ir import primitives as p
from boat_ms._engine.transforms import loops, xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._engine.transforms.loops import Index
from boat_ms._rules.update import Form, Update
from boat_ms.errors import BoatValueError
from boat_ms.linalg import Matvec
from boat_ms.linalg._solution import is_set
from boat_ms.methods._iterates import Iterate, Point, Reshape, Sensitivity
from boat_ms.methods._loop import InnerLoop
from boat_ms.methods._objective import Objective
from boat_ms.methods._terms import Quadratic

#: ``body(point, carry, k)`` takes one real step, and gives the next point, carry and an output.
Body = Callable[[Iterate, Any, Index], tuple[Iterate, Any, Any]]


@xp.staged
def _projected(y: Any, *, form: Form) -> Any:
    return form.project(y)


@xp.staged
def _trainable(v: Any, *, form: Form) -> Any:
    return form.trainable(v, p.zeros_like(v))


class Bilevel:
    """Minimise ``F(x, y)`` over x, where y minimises ``f(x, y)``: all that a method may use.

    Vectors are flat :class:`Array` objects. A method is written for one task; under
    :class:`~boat_ms.Tasks` the same code runs for all of them at once.

    Attributes:
        x: The outer parameters.
        start: Where the inner solve starts.
        F: The outer loss on this step's validation batch.
        steps: The number of inner steps that the user asked for.
        iteration: The number of outer steps before this one.
    """

    def __init__(
        self, loop: InnerLoop, start: Iterate, F: Objective, steps: int, iteration: Any
    ) -> None:
        self.x, self.start, self.F, self.steps, self.iteration = loop.x, start, F, steps, iteration
        self._loop, self._functions = loop, loop.dynamics.functions
        self._reshapes: tuple[Callable[[Objective, int], Objective], ...] = ()
        self._paired = False

    def _with(self, **attributes: Any) -> Bilevel:
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed

    @property
    def f(self) -> Objective:
        """The inner loss on the latest training batch."""
        return self._loop.f

    def step(
        self, point: Iterate, *, loss: Reshape | None = None, gradient: Array | None = None
    ) -> Iterate:
        """One real step of the user's inner optimizer. It counts, and fires inner callbacks.

        Args:
            point: Where to step from.
            loss: Maps this step's ``f`` to the loss to descend, such as ``lambda f: f + g``.
            gradient: Step along this instead. Such a step cannot be differentiated.
        """

        def reshape(f: Objective) -> Objective:
            f = self._loss_from(point, f)
            return f if loss is None else loss(f)

        return self._loop.step(Point.of(point), reshape, gradient)

    def _loss_from(self, point: Iterate, f: Objective) -> Objective:
        for reshape in self._reshapes:
            f = reshape(f, Point.of(point).count)
        return f

    def scan(
        self,
        body: Body,
        point: Iterate,
        carry: Any = None,
        *,
        steps: int | None = None,
        each: int = 1,
    ) -> tuple[Iterate, Any, Any]:
        """Like :func:`~boat_ms.methods.xp.scan`, for a loop over the inner steps.

        Args:
            body: ``body(point, carry, k)`` calls :meth:`step` once, and returns the next point,
                the next carry and an output.
            point: Where to start.
            carry: The method's own arrays.
            steps: The number of iterations, by default the inner optimizer's steps.
            each: How many steps the body takes, if not one.

        Returns:
            The last point and carry, and a sequence with the output for each ``k``.
        """
        steps, first, taken = (
            self.steps if steps is None else steps,
            Point.of(point),
            self._loop.taken,
        )
        if not loops.is_rolled(steps):

            def iterate(state: Any, k: int) -> tuple[Any, Any]:
                point, carry, output = body(state[0], state[1], k)
                return (point, carry), output

            (point, carry), outputs = xp.scan(iterate, (point, carry), steps)
            return point, carry, outputs

        # The counts follow from the loop's index, and the last move from its outputs.
        def after(k: Index, values: Any, move: Any) -> Point:
            k = k * each
            self._seek(taken + k)
            y, slots, statistics = values
            return Point(
                y, slots, statistics, first.restarted, first.count + k, first.index + k, move
            )

        def rolled(state: Any, k: Index) -> tuple[Any, Any]:
            point, carry, output = body(after(k, state[0], None), state[1], k)
            point = Point.of(point)
            return ((point.y, point.slots, point.statistics), carry), (output, point.move)

        running = self.f.running_statistics() if self._loop.dynamics.statistics else {}
        start = first.y, first.slots, running | first.statistics
        (values, carry), tape = xp.scan(rolled, (start, carry), steps)
        return after(steps, values, tape[-1][1]), carry, replace(tape, entries=tape.entries[0])

    def _seek(self, taken: Index) -> None:
        self._loop.seek(taken)

    def solve(
        self, point: Iterate | None = None, *, steps: int | None = None, loss: Reshape | None = None
    ) -> Iterate:
        """Take the inner steps, from ``start`` by default, and keep no trajectory."""

        def body(point: Iterate, carry: None, k: int) -> tuple[Iterate, None, None]:
            return self.step(point, loss=loss), None, None

        return self.scan(body, self.start if point is None else point, steps=steps)[0]

    def trajectory(self) -> list[Iterate]:
        """Take the inner steps, and give ``start`` and every iterate after it."""
        path = [self.start]
        for _ in xp.loop(self.steps):
            path.append(self.step(path[-1]))
        return path

    def descend(self, loss: Objective, z: Array, *, steps: int = 1, lr: Any = None) -> Array:
        """Plain projected descent of a method's own copy of y. It neither counts nor fires.

        Args:
            loss: What to descend, at the present x.
            z: Where to start.
            steps: How many steps.
            lr: By default the inner optimizer's rate.
        """
        lr, form = self.learning_rate(self.start) if lr is None else lr, self._form()

        def body(z: Array, k: int) -> tuple[Array, None]:
            return self.project(z - _trainable(loss.grad_y(self.x, z), form=form) * lr), None

        end: Array = xp.scan(body, z, steps)[0]
        return end

    def _form(self) -> Form:
        return self._loop.update(Point.of(self.start)).form

    def _update_at(self, iterate: Iterate) -> Update:
        """The update that led to this point or, at a start, the one that leaves it."""
        point = Point.of(iterate)
        return self._loop.update(point) if point.move is None else point.move.update

    def _decay(self, point: Iterate) -> Array | None:
        update, mask = self._update_at(point), self._loop.dynamics.first_slots.get("decay_mask")
        return (
            update.penalty(mask) if "weight_decay" in update.settings and update.coupled else None
        )

    def regularised(self) -> Objective:
        """``f`` on the latest step's batch and dropout masks, with the optimizer's weight decay."""
        f, decay = self._loop.latest(), self._decay(self.start)
        return f if decay is None else f + Quadratic(decay)

    def mixture(self, *, inner: Any = None, outer: Any) -> Reshape:
        """The ``loss`` that makes a step descend ``inner * f + outer * F``.

        ``inner`` is one by default. It weighs the optimizer's weight decay too, as part of ``f``.
        """
        if inner is None:
            return lambda f: f + self.F * outer
        decay = self._decay(self.start)
        if decay is None:
            return lambda f: f * inner + self.F * outer
        return lambda f: f * inner + self.F * outer + Quadratic(decay * (inner - 1))

    def reshaped(self, loss: Callable[[Objective, int], Objective]) -> Bilevel:
        """This problem with ``loss(f, k)`` in place of ``f`` in inner step ``k``, from 0."""
        return self._with(_reshapes=(*self._reshapes, loss))

    def restarted(self, y: Array) -> Bilevel:
        """This problem with a solve that starts from ``y``, with a fresh optimizer state."""
        return self._with(start=self._loop.restart(y))

    def initialised_by_x(self) -> Bilevel:
        """This problem with x as the start of the solve, unless the levels share a parameter."""
        if self._loop.shares:
            return self
        self._loop.paired, dynamics = True, self._loop.dynamics
        for outer, own in zip(
            dynamics.upstream.parameters, dynamics.space.parameters, strict=False
        ):
            if outer.requires_grad and not own.requires_grad:
                raise BoatValueError(
                    f"The inner parameter {own.name!r} is frozen, so the outer one that it starts "
                    f"from, {outer.name!r}, would get no gradient through it. Freeze both, or give "
                    "both levels one model and the inner optimizer only the part that adapts."
                )
        return self._with(start=self._loop.restart(self.x), _paired=True)

    def objective(self, function: Callable[..., Any], *, scalar: bool = True) -> Objective:
        """A further ``function(batch, hyper, model)`` on the latest training batch.

        It is compiled once for each function object, so pass the same one at every step. With
        ``scalar=False`` it may give several values, and its gradients take ``weights``.
        """
        result: Objective = self._functions.objective(function, scalar, self.f, None)
        return result

    def joint_objective(self, function: Callable[..., Any], number: float) -> Objective:
        """Like :meth:`objective`, on the batch ``(train_batch, val_batch, number)``."""
        result: Objective = self._functions.objective(function, True, self.f, number)
        return result

    def scheduled(self, function: Callable[[int], Any]) -> Array:
        """``function(iteration)``, computed on the host. Pass an equal function at every step."""
        result: Array = self._functions.scheduled(function)
        return result

    def transform(self, function: Callable[..., Any], y: Array) -> Array:
        """Call ``function`` on the list of inner Parameters, lent the values ``y``, uncompiled.

        It returns their new values, or None after changing them in place. Not for ``Tasks``.
        """
        result: Array = self._functions.transform(function, y)
        return result

    def has_direct_gradient(self) -> bool:
        """Whether ``F`` may depend on x other than through y."""
        return self.F.may_read_x()

    def learns_updates(self) -> bool:
        """Whether the inner update itself may depend on x: by its rate, transform or prox."""
        return self._loop.dynamics.rate is not None or self._update_at(self.start).reads_x

    def replay(self, before: Iterate, move: Any) -> Iterate:
        """Repeat a step, with its batch and dropout masks, and fire nothing."""
        return before if move is None else move.advance(self.x, Point.of(before))  # type: ignore[no-any-return]

    def move(self, after: Iterate, *, before: Iterate | None = None) -> Any:
        """A record of the step that led to this iterate. It holds none of the iterate's vectors.

        ``before`` has no effect.
        """
        return Point.of(after).move

    def pull(
        self, before: Iterate, move: Any, adjoint: Sensitivity, *, loss: Reshape | None = None
    ) -> Sensitivity:
        """Reverse mode: carry an adjoint from after a step to before it, adding to its x part.

        ``loss`` maps the step's loss to the one whose derivatives are used.
        """
        if move is not None:
            move = move if loss is None else replace(move, objective=loss(move.objective))
            adjoint = move.pull(self.x, Point.of(before), adjoint, self._loop.dynamics.rate)
        return adjoint

    def push(self, before: Iterate, move: Any, tangent: Sensitivity) -> Sensitivity:
        """Forward mode: carry a tangent over a step. A learned rate must be one number."""
        if move is not None:
            tangent = move.push(self.x, Point.of(before), tangent, self._loop.dynamics.rate)
        return tangent

    def learning_rate(self, point: Iterate) -> Array:
        """The rate of the inner step from this point: a number, or one for each entry."""
        taken = self._loop.taken
        ended = isinstance(taken, int) and taken >= self.steps  # a list of rates may end there
        update = self._update_at(point) if ended else self._loop.update(Point.of(point))
        rate: Array = update.rate()
        return rate

    def stationary(self, point: Iterate) -> Objective:
        """The loss that the solve was minimising here, with the optimizer's weight decay."""
        move, decay = Point.of(point).move, self._decay(point)
        f = self._loss_from(point, self.f) if move is None else move.objective
        update, slots = self._update_at(point), Point.of(point).slots
        if "weight_decay" in update.settings and not update.coupled:
            square, mask = slots.get("largest", slots["square"]), slots.get("decay_mask")
            return f + Quadratic(*update.decoupled_penalty(point.y, square, mask))
        return f if decay is None else f + Quadratic(decay)

    def project(self, y: Array) -> Array:
        """The nearest point that meets the inner constraints."""
        form = self._form()
        return _projected(y, form=form) if form.constrained else y  # type: ignore[no-any-return]

    def _beyond(self, point: Iterate) -> tuple[Update, Array | None]:
        """The update here and, if it has a projection or a proximal map, a plain step before it."""
        update = self._update_at(point)
        if update.prox is None and not update.form.constrained:
            return update, None
        slope = self.stationary(point).grad_y(self.x, point.y)
        return update, point.y - update.plain_rate() * slope

    def free_directions(self, point: Iterate) -> Matvec:
        """The projection onto the directions that no active inner constraint blocks.

        Under ``prox=`` it is the derivative of the proximal map, which may also shrink them.
        """
        update, beyond = self._beyond(point)
        return lambda v: v if beyond is None else update.settle_vjp(self.x, beyond, v)[1]

    def hessian(self, point: Iterate, damping: float = 0.0) -> Matvec:
        """``v -> (H + damping I) v`` for the ``stationary`` loss, within the free directions."""
        f, free, update = (
            self.stationary(point),
            self.free_directions(point),
            self._update_at(point),
        )

        def matvec(v: Array) -> Array:
            inside = free(v)
            product = f.hvp(self.x, point.y, inside)
            if update.prox is not None:  # the curvature of the penalty itself
                product = product + (v - inside) / update.plain_rate()
            return free(product) + v * damping if is_set(damping) else free(product)

        return matvec

    def stationarity(self, point: Iterate) -> Array:
        """The ``stationary`` loss's gradient, less what a constraint or ``prox=`` holds back."""
        update, beyond = self._beyond(point)
        if update.prox is None:
            slope = self.stationary(point).grad_y(self.x, point.y)
            return self.free_directions(point)(slope)
        result: Array = (point.y - update.settle(self.x, beyond)) / update.plain_rate()
        return result

    def indirect(self, point: Iterate, v: Array) -> Array:
        """The part of the hypergradient that flows through y, given ``hessian(v) = dF/dy``."""
        x, y, f, (update, beyond) = self.x, point.y, self.stationary(point), self._beyond(point)
        v = self.free_directions(point)(v)
        if update.prox is None:
            return -f.cross(x, y, v)
        adjoint = self.F.grad_y(x, y) + v / update.plain_rate() - f.hvp(x, y, v)
        result: Array = update.settle_vjp(x, beyond, adjoint)[0] - f.cross(x, y, v)
        return result

    def to_outer(self, v: Array) -> Array:
        """An inner vector's entries for the parameters that both levels hold, as an outer vector.

        This turns a derivative in the start of the solve into part of the hypergradient.
        """
        return v if self._paired else self._loop.to_outer(v)

    def to_inner(self, u: Array) -> Array:
        """The transpose of :meth:`to_outer`."""
        return u if self._paired else self._loop.to_inner(u)
