"""One outer step's problem, as a method sees it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Protocol

from boat_ms import constraints
from boat_ms._engine.ir import autodiff
from boat_ms._engine.ir.graph import Node
from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms.linalg import Matvec
from boat_ms.methods import _dynamics
from boat_ms.methods._dynamics import Iterate, Sensitivity
from boat_ms.methods._objective import Objective
from boat_ms.methods._terms import Quadratic

#: Gives the loss that a step descends, from that step's ``f``.
Reshape = Callable[[Objective], Objective]


class Stepper(Protocol):
    """The inner level during one outer step."""

    #: The inner loss on the latest batch, and the learned rate if there is one.
    f: Objective
    rate: Objective | None
    constraints: Any

    @property
    def shares(self) -> bool: ...

    def fresh(self, y: Array) -> Iterate: ...

    def pair(self) -> None: ...

    def latest(self) -> Objective: ...

    def trainable(self, v: Array) -> Array: ...

    def step(self, point: Iterate, reshape: Reshape | None, gradient: Array | None) -> Iterate: ...

    def learning_rate(self, point: Iterate) -> Array: ...

    def decay(self, point: Iterate) -> Array | None: ...

    def to_outer(self, v: Array) -> Array: ...

    def to_inner(self, u: Array) -> Array: ...


class Functions(Protocol):
    """The user's functions, on the batches of one outer step."""

    def objective(
        self, function: Callable[..., Any], scalar: bool, number: float | None
    ) -> Objective: ...

    def has_direct_gradient(self) -> bool: ...

    def transform(self, function: Callable[..., Any], y: Array) -> Array: ...


_project = xp.staged(constraints._project)


@xp.staged
def _along_face(point: Node, v: Node, *, layout: Any) -> Node:
    return autodiff.vjp(lambda z: [constraints._project(z, layout=layout)], [point], [v])[0]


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
        self,
        x: Array,
        start: Iterate,
        F: Objective,
        inner: Stepper,
        steps: int,
        iteration: int,
        functions: Functions,
    ) -> None:
        self.x, self.start, self.F, self.steps, self.iteration = x, start, F, steps, iteration
        self._inner, self._functions = inner, functions
        self._reshapes: tuple[Callable[[Objective, int], Objective], ...] = ()
        self._paired = False

    @property
    def f(self) -> Objective:
        """The inner loss on the latest training batch."""
        return self._inner.f

    def step(
        self, point: Iterate, *, loss: Reshape | None = None, gradient: Array | None = None
    ) -> Iterate:
        """One real step of the user's inner optimizer. It counts, and fires inner callbacks.

        Args:
            point: Where to step from.
            loss: Maps this step's ``f`` to the loss to descend, such as ``lambda f: f + g``.
            gradient: Step along this instead. Such a step cannot be differentiated.
        """
        if not self._reshapes:
            return self._inner.step(point, loss, gradient)

        def both(f: Objective) -> Objective:
            f = self._loss_from(point, f)
            return f if loss is None else loss(f)

        return self._inner.step(point, both, gradient)

    def _loss_from(self, point: Iterate, f: Objective) -> Objective:
        for reshape in self._reshapes:
            f = reshape(f, point._count - self.start._count)
        return f

    def solve(
        self, point: Iterate | None = None, *, steps: int | None = None, loss: Reshape | None = None
    ) -> Iterate:
        """Take the inner steps, from ``start`` by default, and keep no trajectory."""
        point = self.start if point is None else point
        for _ in xp.loop(self.steps if steps is None else steps):
            point = self.step(point, loss=loss)
        return point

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
        lr = self.learning_rate(self.start) if lr is None else lr
        for _ in xp.loop(steps):
            z = self.project(z - self._inner.trainable(loss.grad_y(self.x, z)) * lr)
        return z

    def regularised(self) -> Objective:
        """``f`` on the latest step's batch and dropout masks, with the optimizer's weight decay."""
        f, decay = self._inner.latest(), self._inner.decay(self.start)
        return f if decay is None else f + Quadratic(decay)

    def mixture(self, *, inner: Any = None, outer: Any) -> Reshape:
        """The ``loss`` that makes a step descend ``inner * f + outer * F``.

        ``inner`` is one by default. It weighs the optimizer's weight decay too, as part of ``f``.
        """
        if inner is None:
            return lambda f: f + self.F * outer
        decay = self._inner.decay(self.start)
        if decay is None:
            return lambda f: f * inner + self.F * outer
        return lambda f: f * inner + self.F * outer + Quadratic(decay * (inner - 1))

    def reshaped(self, loss: Callable[[Objective, int], Objective]) -> Bilevel:
        """This problem with ``loss(f, k)`` in place of ``f`` in inner step ``k``, from 0."""
        changed = copy.copy(self)
        changed._reshapes = (*self._reshapes, loss)
        return changed

    def restarted(self, y: Array) -> Bilevel:
        """This problem with a solve that starts from ``y``, with a fresh optimizer state."""
        changed = copy.copy(self)
        changed.start = self._inner.fresh(y)
        return changed

    def initialised_by_x(self) -> Bilevel:
        """This problem with x as the start of the solve, unless the levels share a parameter."""
        if self._inner.shares:
            return self
        self._inner.pair()
        changed = self.restarted(self.x)
        changed._paired = True
        return changed

    def objective(self, function: Callable[..., Any], *, scalar: bool = True) -> Objective:
        """A further ``function(batch, hyper, model)`` on the latest training batch.

        It is compiled once for each function object, so pass the same one at every step. With
        ``scalar=False`` it may give several values, and its gradients take ``weights``.
        """
        return self._functions.objective(function, scalar, None)

    def joint_objective(self, function: Callable[..., Any], number: float) -> Objective:
        """Like :meth:`objective`, on the batch ``(train_batch, val_batch, number)``."""
        return self._functions.objective(function, True, number)

    def transform(self, function: Callable[..., Any], y: Array) -> Array:
        """Call ``function`` on the list of inner Parameters, lent the values ``y``, uncompiled.

        It returns their new values, or None after changing them in place. Not for ``Tasks``.
        """
        return self._functions.transform(function, y)

    def has_direct_gradient(self) -> bool:
        """Whether ``F`` may depend on x other than through y."""
        return self._functions.has_direct_gradient()

    def replay(self, before: Iterate, move: Any) -> Iterate:
        """Repeat a step, with its batch and dropout masks, and fire nothing."""
        return before if move is None else _dynamics.advance(self.x, before, move)

    def move(self, after: Iterate, *, before: Iterate | None = None) -> Any:
        """A record of the step that led to this iterate. It holds none of the iterate's vectors.

        Given the iterate ``before`` it, the record also keeps the step's costliest products for
        :meth:`pull`, within 128 MB for a whole solve.
        """
        return after._move

    def pull(
        self, before: Iterate, move: Any, adjoint: Sensitivity, *, loss: Reshape | None = None
    ) -> Sensitivity:
        """Reverse mode: carry an adjoint from after a step to before it, adding to its x part.

        ``loss`` maps the step's loss to the one whose derivatives are used.
        """
        if move is None:
            return adjoint
        if loss is not None:
            move = move._replace(objective=loss(move.objective))
        return _dynamics.pull(self.x, before, move, adjoint, self._inner.rate)

    def push(self, before: Iterate, move: Any, tangent: Sensitivity) -> Sensitivity:
        """Forward mode: carry a tangent over a step. A learned rate must be one number."""
        if move is None:
            return tangent
        return _dynamics.push(self.x, before, move, tangent, self._inner.rate)

    def learning_rate(self, point: Iterate) -> Array:
        """The rate of the inner step from this point: a number, or one for each entry."""
        return self._inner.learning_rate(point)

    def stationary(self, point: Iterate) -> Objective:
        """The loss that the solve was minimising here, with the optimizer's weight decay."""
        f = self._loss_from(point, self.f) if point._move is None else point._move.objective
        decay = self._inner.decay(point)
        return f if decay is None else f + Quadratic(decay)

    def project(self, y: Array) -> Array:
        """The nearest point that meets the inner constraints."""
        layout = self._inner.constraints
        return y if layout is None else _project(y, layout=layout)

    def free_directions(self, point: Iterate) -> Matvec:
        """The projection onto the directions that no active inner constraint blocks."""
        layout = self._inner.constraints
        if layout is None:
            return lambda v: v
        slope = self.stationary(point).grad_y(self.x, point.y)
        beyond = point.y - self.learning_rate(point) * slope
        return lambda v: _along_face(beyond, v, layout=layout)

    def hessian(self, point: Iterate, damping: float = 0.0) -> Matvec:
        """``v -> (H + damping I) v`` for the ``stationary`` loss, within the free directions."""
        f, free = self.stationary(point), self.free_directions(point)

        def matvec(v: Array) -> Array:
            product = free(f.hvp(self.x, point.y, free(v)))
            return product + v * damping if damping else product

        return matvec

    def to_outer(self, v: Array) -> Array:
        """An inner vector's entries for the parameters that both levels hold, as an outer vector.

        This turns a derivative in the start of the solve into part of the hypergradient.
        """
        return v if self._paired else self._inner.to_outer(v)

    def to_inner(self, u: Array) -> Array:
        """The transpose of :meth:`to_outer`."""
        return u if self._paired else self._inner.to_inner(u)
