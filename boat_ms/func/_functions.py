"""The transforms that make a new function to differentiate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from mindspore import Parameter, Tensor, nn

from boat_ms._engine.frontend import sandbox, tracer
from boat_ms._engine.frontend.batch import to_tensor
from boat_ms._engine.transforms.function import Transformed
from boat_ms._engine.transforms.nested import mapping, roots
from boat_ms._mindspore import autograd
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.func import _arguments

Function = Callable[..., Any]


def vmap(fn: Function, in_axes: Any = 0, out_axes: Any = 0, *, check: bool = True) -> Function:
    """Apply ``fn`` to each row of its arguments, as one batched computation.

    Each row draws random numbers of its own, and running statistics do not move.

    Args:
        fn: A function or a Cell; or a ``CellList`` of like Cells, each of which gets one row.
        in_axes: The axis to map over, or one for each argument. None passes an argument whole.
        out_axes: Where that axis goes in the result, or in each result.
        check: Run the self-check on each new graph.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms import func
        >>> w = ms.Parameter(2.0)
        >>> per_sample = func.vmap(func.grad(lambda x: (w * x) ** 2, None, w))
        >>> per_sample(ms.Tensor([1.0, 2.0, 3.0])).tolist()
        [4.0, 16.0, 36.0]
    """
    return Transformed(mapping.mapped, _arguments.function(fn), (in_axes, out_axes), check=check)


def functional_call(
    cell: nn.Cell, parameters: Mapping[Parameter | str, Tensor], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a Cell with other values for some of its Parameters, which do not change.

    Args:
        cell: Any Cell.
        parameters: A Tensor for each Parameter, or Parameter's name. The result is differentiable
            in these Tensors.
        *args: The Cell's arguments.
        **kwargs: Its keyword arguments.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms import func
        >>> dense, x = ms.nn.Dense(2, 1, has_bias=False), ms.Tensor([[1.0, 2.0]])
        >>> predict = lambda w: func.functional_call(dense, {dense.weight: w}, x)
        >>> func.grad(predict)(ms.ops.zeros((1, 2))).tolist()
        [[1.0, 2.0]]
    """
    if not isinstance(cell, nn.Cell) or not isinstance(parameters, Mapping):
        raise BoatTypeError("functional_call takes a Cell, and a dict from Parameters to Tensors.")
    held: dict[Any, Parameter] = {}
    for path, parameter in cell.parameters_and_names():
        held |= {parameter.name: parameter, path: parameter, id(parameter): parameter}
    values = []
    for key, value in parameters.items():
        if (parameter := held.get(key if isinstance(key, str) else id(key))) is None:
            name = getattr(key, "name", key)
            raise BoatValueError(f"{type(cell).__name__} holds no Parameter {name!r}.")
        value = value if isinstance(value, Tensor) else to_tensor(value)
        if value.shape != parameter.shape:
            raise BoatValueError(
                f"Parameter {parameter.name!r} has shape {parameter.shape}, and its value "
                f"{value.shape}."
            )
        values.append((parameter, value))
    if sandbox.is_active() or autograd.is_recording():
        return mapping.call_with(cell, values, *args, **kwargs)
    return Transformed(mapping.call_with, cell)(values, *args, **kwargs)


def implicit(residual: Function, solver: Function, *, check: bool = True) -> Function:
    """Make a solver differentiable by the implicit function theorem.

    The derivative solves a linear system with the residual's Jacobian in ``y``, by GMRES in float64
    on the host. A ``ConvergenceWarning`` says if that fails, or if ``y`` is no root.

    Args:
        residual: ``residual(y, *args)``, written with MindSpore operations. It is zero at the
            solution, and has as many entries as ``y``. For a minimum, it is the gradient.
        solver: ``solver(*args)`` gives ``y``, as one or several Tensors or NumPy arrays. It may
            be any code, and is never differentiated.
        check: Run the self-check on each new graph.

    Returns:
        A function that gives ``solver(*args)``, differentiable in ``args`` to any order.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms import func
        >>> root = func.implicit(lambda y, x: y * y - x, lambda x: x.asnumpy() ** 0.5)
        >>> float(func.grad(root)(ms.Tensor(4.0)))
        0.25
    """
    _arguments.function(solver, "solver")
    lasting = tracer.current() is None or getattr(solver, "__closure__", True) is None
    return Transformed(
        roots.solve, _arguments.function(residual, "residual"), solver, lasting, check=check
    )
