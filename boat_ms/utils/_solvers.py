"""BOAT's implicit-differentiation helpers, over lists of Tensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from mindspore import Parameter, Tensor, ops

from boat_ms import linalg
from boat_ms._engine.transforms import lazy
from boat_ms._engine.transforms.function import Transformed, next_key
from boat_ms._engine.transforms.nested.derivatives import hessian_product
from boat_ms._support import checks
from boat_ms.errors import BoatTypeError, BoatValueError, ConvergenceWarning
from boat_ms.utils._checks import matching, tensor_list
from boat_ms.utils._gradients import grad_unused_zero
from boat_ms.utils._lists import cat_list_to_tensor, list_tensor_norm

__all__ = ["cg_step", "conjugate_gradient", "get_outer_gradients", "neumann"]

_Linear = Callable[[list[Tensor]], Iterable[Tensor]]


def get_outer_gradients(
    outer_loss: Any, params: Iterable[Tensor], hparams: Iterable[Tensor], retain_graph: bool = True
) -> tuple[list[Tensor], list[Tensor]]:
    """The partial derivatives of a loss in the lower and in the upper parameters.

    Args:
        outer_loss: A function without arguments, or a Tensor computed in ``record_grad``.
        params: The lower parameters.
        hparams: The upper parameters.
        retain_graph: Has no effect: a recorded graph is always kept.
    """
    lower, upper = tensor_list(params, "params"), tensor_list(hparams, "hparams")
    grads = grad_unused_zero(outer_loss, [*lower, *upper])
    return grads[: len(lower)], grads[len(lower) :]


def cg_step(
    Ax: _Linear, b: Iterable[Tensor], max_iter: int = 100, epsilon: float = 1e-5
) -> list[Tensor]:
    """Solve ``Ax(v) = b`` by conjugate gradients, from zero.

    Args:
        Ax: A symmetric positive definite map from a list of Tensors to a list like it.
        b: The right-hand side.
        max_iter: The most calls of ``Ax``.
        epsilon: Stop once the residual's norm is this small.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms.utils import cg_step
        >>> cg_step(lambda v: [4 * v[0]], [ms.Tensor([2.0])])[0].tolist()
        [0.5]
    """
    return _solve("cg", Ax, tensor_list(b, "b"), max_iter, epsilon)


def conjugate_gradient(
    params: Iterable[Parameter],
    hparams: Iterable[Parameter],
    upper_loss: Any,
    lower_loss: Any,
    K: int,
    fp_map: Callable[[list[Tensor], Any], Iterable[Tensor]] | None = None,
    tol: float = 1e-10,
) -> list[Tensor]:
    """The implicit hypergradient at the present ``params``, by conjugate gradients.

    Args:
        params: The lower parameters, at a minimum of the lower loss.
        hparams: The upper parameters.
        upper_loss: A function without arguments, or a Tensor computed in ``record_grad``.
        lower_loss: A function without arguments. With ``fp_map``, whatever that takes.
        K: The most steps of the linear solve.
        fp_map: ``fp_map(params, lower_loss)``, a map whose fixed point is the minimum. It cannot
            take a gradient itself, since MindSpore's eager second derivatives are wrong. Leave
            it out to have ``lower_loss`` differentiated.
        tol: Stop once the residual's norm is this small.

    Returns:
        One gradient for each of ``hparams``.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms.utils import conjugate_gradient
        >>> x, y = ms.Parameter([1.0], name="x"), ms.Parameter([3.0], name="y")
        >>> upper, lower = lambda: (y * y).sum(), lambda: ((y - 3 * x) ** 2).sum()
        >>> round(float(conjugate_gradient([y], [x], upper, lower, 5)[0]), 3)
        18.0
    """
    return _implicit("cg", params, hparams, upper_loss, lower_loss, K, fp_map, tol)


def neumann(
    params: Iterable[Parameter],
    hparams: Iterable[Parameter],
    upper_loss: Any,
    lower_loss: Any,
    k: int,
    fp_map: Callable[[list[Tensor], Any], Iterable[Tensor]] | None = None,
    tol: float = 1e-10,
) -> list[Tensor]:
    """As :func:`conjugate_gradient`, by ``k`` steps of the Neumann series.

    Without ``fp_map``, the series' step is one over the lower Hessian's largest eigenvalue.
    """
    return _implicit("neumann", params, hparams, upper_loss, lower_loss, k, fp_map, tol)


def _implicit(
    solver: str,
    params: Any,
    hparams: Any,
    upper: Any,
    lower: Any,
    steps: int,
    fp_map: Any,
    tol: float,
) -> list[Tensor]:
    y, x = tensor_list(params, "params"), tensor_list(hparams, "hparams")
    slope, direct = get_outer_gradients(upper, y, x)
    if fp_map is None:
        hessian, cross = _second_derivatives(lower, x, y)
        v = _solve(solver, hessian, slope, steps, tol)
        return [a - b for a, b in zip(direct, cross(v), strict=True)]

    def back(inputs: list[Tensor], v: list[Tensor]) -> list[Tensor]:
        return grad_unused_zero(lambda: fp_map(y, lower), inputs, v)

    def residual(v: list[Tensor]) -> list[Tensor]:
        return [a - b for a, b in zip(v, back(y, v), strict=True)]

    options = {"step_size": 1.0} if solver == "neumann" else {}
    v = _solve(solver, residual, slope, steps, tol, **options)
    return [a + b for a, b in zip(direct, back(x, v), strict=True)]


def _second_derivatives(loss: Any, x: list[Tensor], y: list[Tensor]) -> tuple[_Linear, _Linear]:
    if isinstance(loss, Tensor) or not callable(loss):
        raise BoatTypeError(
            "lower_loss must be a function without arguments, such as `lambda: loss(batch)`: a "
            "computed Tensor cannot be differentiated twice."
        )
    if not all(isinstance(tensor, Parameter) for tensor in (*x, *y)):
        raise BoatTypeError("Without fp_map, params and hparams must be Parameters.")
    key = next_key()  # every product sees the same dropout masks

    def product(rule: Callable[..., Any], *weights: Any) -> _Linear:
        compiled = Transformed(rule, loss, *weights)
        return lambda v: compiled.bind([v], {}, key).results()

    return product(hessian_product, tuple(y)), product(_mixed_product, tuple(y), tuple(x))


def _mixed_product(loss: Any, y: Any, x: Any, v: list[Tensor]) -> Any:
    return hessian_product(loss, (*y, *x), [*v, *map(ops.zeros_like, x)])[len(y) :]


def _solve(
    solver: str, linear: _Linear, b: list[Tensor], steps: int, tol: float, **options: Any
) -> list[Tensor]:
    steps, tol = checks.count("The number of steps", steps), checks.number("tol", tol)

    def like_b(vector: Any) -> list[Tensor]:
        flat, parts = vector.numpy(), []
        for part in b:
            parts.append(Tensor(flat[: part.size].reshape(part.shape), part.dtype))
            flat = flat[part.size :]
        return parts

    def as_vector(parts: list[Tensor]) -> Any:
        return lazy.array(cat_list_to_tensor(parts).asnumpy().astype("float32"))

    def matvec(v: Any) -> Any:
        return as_vector(matching(linear(like_b(v)), "The product", b, "Tensor", allow_none=False))

    relative = tol / (float(list_tensor_norm(b)) or 1.0)
    with lazy.session(compiled=False):  # every product is read at once, so a graph gains nothing
        solve = getattr(linalg, solver)
        solution = solve(matvec, as_vector(b), steps=steps, tol=relative, **options)
    status = list(linalg.Status)[int(float(solution.status))]
    if status is linalg.Status.DIVERGED:
        raise BoatValueError("The Neumann series grows: fp_map must contract. Lower its step.")
    if solver == "cg" and status in (linalg.Status.SINGULAR, linalg.Status.INDEFINITE):
        message = f"The linear system is {status.value}, so its solution is inexact."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return like_b(solution.value)
