"""Outside solvers for the inner problem, which the implicit methods differentiate."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy.optimize
from mindspore import Parameter, Tensor
from mindspore.experimental import optim

from boat_ms._bilevel.spec import LevelSpec, Link
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.lazy import Array
from boat_ms._support import checks
from boat_ms.constraints import Box, Positive
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods import Objective
from boat_ms.optimizers._lifecycle import Lifecycle


class Solver:
    """Any code that minimises the inner loss, in place of an inner optimizer.

    The implicit methods differentiate its answer by the inner loss's optimality condition, so give
    the :class:`InnerOptimizer` the loss, ``prox`` and ``constraints`` of the problem it solves.

    Args:
        params: The inner Parameters.
        solve: ``solve(batch, hyper, model)`` gives a Tensor or NumPy array for each parameter. The
            model holds the start of the solve. It is not traced, and may change the model.

    Example:
        >>> import numpy as np
        >>> from mindspore import nn, ops
        >>> import boat_ms as boat
        >>> model = nn.Dense(1, 1, has_bias=False)
        >>> def loss(batch, hyper, model):
        ...     return ops.mse_loss(model(batch[0]), batch[1])
        >>> def least_squares(batch, hyper, model):
        ...     return [np.linalg.lstsq(*batch, rcond=None)[0].T]
        >>> inner = boat.InnerOptimizer(model, loss, boat.Solver([model.weight], least_squares))
        >>> inner.adapt((np.ones((2, 1)), np.full((2, 1), 3.0)))
        0.0
    """

    def __init__(self, params: Iterable[Parameter], solve: Callable[..., Any]) -> None:
        self.parameters = [params] if isinstance(params, Tensor) else list(params)
        if not self.parameters or not all(isinstance(q, Parameter) for q in self.parameters):
            raise BoatTypeError(
                f"{type(self).__name__} takes the inner Parameters, such as "
                f"`model.trainable_params()`, not {params!r}."
            )
        if not callable(solve):
            raise BoatTypeError(
                f"`solve` must be a function of (batch, hyper, model), not {solve!r}."
            )
        self._solve = solve

    def _minimise(self, link: Link, f: Objective, batch: Any, x: Array, y: Array) -> np.ndarray:
        space, upstream = link.spec.space, link.upstream
        xs, ys = upstream.tensors(x), space.tensors(y)
        with upstream.holding(xs), space.holding(ys):
            given = self._solve(batch, link.hyper, link.spec.model)
            parts = given if isinstance(given, list | tuple) else [given]
            values = [np.array(v.asnumpy() if isinstance(v, Tensor) else v) for v in parts]
        shapes = [v.shape if v.dtype.kind in "iuf" else v.dtype for v in values]
        # scikit-learn drops axes of length one, which leaves no doubt about the order.
        if list(map(_squeezed, shapes)) != list(map(_squeezed, space.shapes)):
            raise BoatValueError(
                f"The inner Solver returned {None if given is None else shapes}. It must give a "
                f"value for each of its parameters, of the shapes {list(space.shapes)}."
            )
        return np.concatenate([value.ravel() for value in values]).astype(np.float32)


def _squeezed(shape: Any) -> Any:
    return [n for n in shape if n != 1] if isinstance(shape, tuple) else shape


class LBFGS(Solver):
    """SciPy's L-BFGS-B on the inner loss, in place of an inner optimizer, for the implicit methods.

    It follows :class:`Box` and :class:`Positive` constraints.

    Args:
        params: The inner Parameters.
        max_iter: The most iterations of one solve.
        tol: Stop once no entry of the gradient is larger, or once float32 shows no progress.
        history: How many corrections approximate the Hessian.

    Example:
        >>> from mindspore import nn
        >>> import boat_ms as boat
        >>> solver = boat.LBFGS(nn.Dense(3, 1).trainable_params(), max_iter=200)
    """

    def __init__(
        self,
        params: Iterable[Parameter],
        *,
        max_iter: int = 500,
        tol: float = 1e-7,
        history: int = 10,
    ) -> None:
        options = {
            "maxiter": checks.count("LBFGS's max_iter", max_iter, 1),
            "gtol": checks.number("LBFGS's tol", tol),
            "maxcor": checks.count("LBFGS's history", history, 1),
            "ftol": 0,
        }
        minimize = scipy.optimize.minimize
        super().__init__(
            params, functools.partial(minimize, jac=True, method="L-BFGS-B", options=options)
        )

    def _minimise(self, link: Link, f: Objective, batch: Any, x: Array, y: Array) -> np.ndarray:
        start, form, bounds = y.numpy().astype(float), link.form(), None
        # The value is rebuilt from gradients near the end, where float32 no longer resolves it.
        last: list[Any] = []

        def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            at = lazy.array(point)
            value, slope = f.value(x, at), f.grad_y(x, at)
            raw, gradient = float(value), slope.numpy().astype(float)
            smooth = raw
            if last:
                trapezoid = last[2] + (gradient + last[1]) @ (point - last[0]) / 2
                smooth = trapezoid if abs(trapezoid - raw) <= 1e-6 * abs(raw) else raw
            last[:] = point.copy(), gradient, smooth
            return smooth, gradient

        if form.constrained or any(form.frozen):
            ends = (lazy.array(np.full(start.shape, end)) for end in (-np.inf, np.inf))
            low, high = (lazy.apply(_within, end, y, form=form) for end in ends)
            bounds = scipy.optimize.Bounds(low.numpy(), high.numpy())
        found: np.ndarray = self._solve(value_and_gradient, start, bounds=bounds).x
        return found.astype(np.float32)


def _within(end: Any, y: Any, *, form: Any) -> Any:
    return form.trainable(form.project(end), y)


def minimise(link: Link, f: Objective, batch: Any, x: Array, y: Array) -> np.ndarray:
    """The flat solution that the level's solver finds from ``y``."""
    found: np.ndarray = link.spec.solver._minimise(link, f, batch, x, y)  # noqa: SLF001
    return found


def stand_in(solver: Solver) -> Any:
    """The optimizer whose fixed point is the solver's answer. It never takes a step."""
    return optim.SGD(solver.parameters, 1.0)


def require_suitable(spec: LevelSpec, lifecycle: Lifecycle) -> None:
    name = type(spec.solver).__name__
    given = {"callbacks": lifecycle.hooks.callbacks or None, "transform": spec.transform}
    for option, value in (given | {"learning_rate": spec.learning_rate}).items():
        if value is not None:
            raise BoatValueError(
                f"{name} takes no gradient steps for the inner `{option}` to act on. Leave that "
                "out, or use a MindSpore optimizer."
            )
    if not isinstance(spec.solver, LBFGS):
        if lifecycle.communicator.several:
            raise BoatValueError(
                "A Solver would see only one worker's samples. Use LBFGS, or leave out `parallel`."
            )
    elif spec.prox or not all(isinstance(c, Box | Positive | None) for c in spec.projections):
        raise BoatValueError(
            "LBFGS needs a smooth loss within bounds, so it takes no `prox` and no Simplex. Use "
            "SGD, or a Solver."
        )
