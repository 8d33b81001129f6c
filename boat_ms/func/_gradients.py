"""The transforms that differentiate."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from mindspore import Parameter, Tensor

from boat_ms._engine.backends import as_tensor
from boat_ms._engine.frontend import tracer
from boat_ms._engine.frontend.batch import to_tensor
from boat_ms._engine.ir.graph import Node
from boat_ms._engine.transforms.function import Transformed, next_key
from boat_ms._engine.transforms.nested import derivatives
from boat_ms._engine.transforms.nested.derivatives import Gradient
from boat_ms._support import tree
from boat_ms.errors import BoatValueError
from boat_ms.func import _arguments

Function = Callable[..., Any]
Position = int | tuple[int, ...] | None
Weights: TypeAlias = Parameter | Iterable[Parameter] | None


def grad(
    fn: Function,
    grad_position: Position = 0,
    weights: Weights = None,
    has_aux: bool = False,
    return_ids: bool = False,
    sens_param: bool = False,
    *,
    check: bool = True,
) -> Function:
    """The gradient of ``fn``, as ``mindspore.grad`` gives it, but right when it is nested.

    Args:
        fn: A function or a Cell. The gradient is that of the sum of all that it returns.
        grad_position: The argument to differentiate by, several, or None. An argument may also be
            a tuple, list or dict of Tensors.
        weights: Parameters to differentiate by.
        has_aux: Differentiate only the first of the results, and give the others back.
        return_ids: Pair each gradient with its position or its Parameter's name.
        sens_param: Take the weights of the results as a last argument.
        check: Run the self-check on each new graph.

    Returns:
        A function of the same arguments. It gives the gradients of the arguments, or of the
        weights, or a pair of both; with ``has_aux``, a pair of that and the other results.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms import func
        >>> float(func.grad(func.grad(lambda x: x**3))(ms.Tensor(2.0)))
        12.0
    """
    options = _options(grad_position, weights, has_aux, return_ids, sens_param)
    return Transformed(derivatives.gradient, _arguments.function(fn), options, check=check)


def value_and_grad(
    fn: Function,
    grad_position: Position = 0,
    weights: Weights = None,
    has_aux: bool = False,
    return_ids: bool = False,
    sens_param: bool = False,
    *,
    check: bool = True,
) -> Function:
    """As :func:`grad`, but the function gives all that ``fn`` returns, and then the gradients.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms import func
        >>> w = ms.Parameter(3.0)
        >>> value, (slope,) = func.value_and_grad(lambda x: x * w**2, None, [w])(ms.Tensor(2.0))
        >>> float(value), float(slope)
        (18.0, 12.0)
    """
    options = _options(grad_position, weights, has_aux, return_ids, sens_param, True)
    return Transformed(derivatives.gradient, _arguments.function(fn), options, check=check)


def _options(position: Position, weights: Weights, *flags: bool) -> Gradient:
    if position is None and weights is None:
        raise BoatValueError("`grad_position` and `weights` cannot both be None.")
    return Gradient(_arguments.positions(position), _arguments.weights(weights), *map(bool, flags))


def jacrev(
    fn: Function, grad_position: Position = 0, has_aux: bool = False, *, check: bool = True
) -> Function:
    """The Jacobian of ``fn``, by one reverse pass for each entry of its result, all at once.

    Args:
        fn: A function or a Cell.
        grad_position: The argument to differentiate by, or several.
        has_aux: Differentiate only the first of the results, and give the others back.
        check: Run the self-check on each new graph.

    Returns:
        A function that gives, for each result and each of those arguments, a Tensor with the axes
        of the result and then those of the argument. ``jacrev(grad(fn))`` is the Hessian.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms import func
        >>> func.jacrev(func.grad(lambda x: (x**3).sum()))(ms.Tensor([1.0, 2.0])).tolist()
        [[6.0, 0.0], [0.0, 12.0]]
    """
    options = _options(grad_position, None, has_aux)
    return Transformed(derivatives.jacobian, _arguments.function(fn), options, check=check)


def jvp(fn: Function, inputs: Any, v: Any, has_aux: bool = False, *, check: bool = True) -> Any:
    """The value of ``fn``, and the product of its Jacobian with a vector.

    Args:
        fn: A function or a Cell.
        inputs: Its argument, or a tuple or list of its arguments.
        v: A tangent for each.
        has_aux: Differentiate only the first of the results, and give the others back.
        check: Run the self-check on each new graph.

    Returns:
        The value, its tangent and, with ``has_aux``, the other results.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms import func
        >>> [float(y) for y in func.jvp(lambda x: x**2, ms.Tensor(3.0), ms.Tensor(0.5))]
        [9.0, 3.0]
    """
    args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    return Transformed(derivatives.jvp, _arguments.function(fn), has_aux, check=check)(args, v)


def vjp(
    fn: Function, *inputs: Any, weights: Weights = None, has_aux: bool = False, check: bool = True
) -> Any:
    """The value of ``fn``, and a function that multiplies a vector with its Jacobian.

    Args:
        fn: A function or a Cell.
        *inputs: Its arguments.
        weights: Parameters to differentiate by as well.
        has_aux: Differentiate only the first of the results, and give the others back.
        check: Run the self-check on each new graph.

    Returns:
        The value, the function and, with ``has_aux``, the other results. The function takes a
        cotangent for each result. It gives a tuple with a gradient for each input; with
        ``weights``, a pair of that and theirs. It sees all values as they are now.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms import func
        >>> value, pull_back = func.vjp(lambda x: x**2, ms.Tensor(3.0))
        >>> float(pull_back(ms.Tensor(0.5))[0])
        3.0
    """
    options = Gradient(tuple(range(len(inputs))), _arguments.weights(weights), has_aux)
    if tracer.current() is not None:
        return derivatives.vjp(_arguments.function(fn), options, *inputs)
    key, fn = next_key(), _arguments.function(fn)
    forward = Transformed(_forward, fn, options, check=check).bind(inputs, {}, key)
    ends = tree.leaves(forward.trace.result[0], Node)
    zeros = [as_tensor(np.zeros(*x.kind)) for x in ends]
    backward = Transformed(_backward, fn, options, check=check).bind((zeros, *inputs), {}, key)
    backward.keep()

    def pull_back(*cotangents: Any) -> Any:
        if tracer.current() is not None:  # transformed in its turn, at the present values
            return _backward(fn, options, cotangents, *inputs)
        given = [x if isinstance(x, Tensor) else to_tensor(x) for x in tree.leaves(cotangents)]
        derivatives.require_shapes([x.shape for x in given], ends, "cotangent", "result")
        return backward.again([x.astype(y.dtype) for x, y in zip(given, zeros, strict=True)])

    value, *aux = forward.results()
    return value, pull_back, *aux


def _forward(fn: Function, options: Gradient, /, *inputs: Any) -> Any:
    value, _, *aux = derivatives.vjp(fn, options, *inputs)
    return value, *aux


def _backward(fn: Function, options: Gradient, cotangents: Any, /, *inputs: Any) -> Any:
    return derivatives.vjp(fn, options, *inputs)[1](cotangents)


def hvp(fn: Function, weights: Weights, *, check: bool = True) -> Function:
    """The product of a Hessian with a vector, without forming the Hessian.

    Args:
        fn: A function or a Cell that gives one number, and reads the weights.
        weights: The Parameters that the Hessian is taken in.
        check: Run the self-check on each new graph.

    Returns:
        ``product(vectors, *args)``, which takes and gives one Tensor for each weight.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms import func
        >>> w, x = ms.Parameter([1.0, 1.0]), ms.Tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> product = func.hvp(lambda x: ((x @ w) ** 2).sum() / 2, [w])
        >>> product([ms.Tensor([1.0, 1.0])], x)[0].tolist()
        [24.0, 34.0]
    """
    held = _options(None, weights).weights
    return Transformed(derivatives.hessian_product, _arguments.function(fn), held, check=check)
