"""Gradient helpers for eager MindSpore code.

MindSpore's Parameters have no ``.grad`` of their own. These helpers keep gradients in an
attribute of that name, which is absent until the first update; set it to None to start afresh.
Every helper checks all its arguments before it changes anything.
"""

from collections.abc import Iterable, Iterator
from numbers import Real

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from boat_ms._mindspore import autograd, storage
from boat_ms._mindspore.affine import built_without_affine
from boat_ms.errors import BoatAssertionError, BoatTypeError, BoatValueError
from boat_ms.utils._chains import DynamicalSystemRules, HyperGradientRules, ResultStore
from boat_ms.utils._checks import as_list, matching, require_cell, tensor_list
from boat_ms.utils._gradients import grad_unused_zero, record_grad, track
from boat_ms.utils._lists import cat_list_to_tensor, list_tensor_matmul, list_tensor_norm
from boat_ms.utils._solvers import cg_step, conjugate_gradient, get_outer_gradients, neumann

__all__ = [
    "DynamicalSystemRules",
    "HyperGradientRules",
    "ResultStore",
    "average_grad",
    "cat_list_to_tensor",
    "cg_step",
    "conjugate_gradient",
    "copy_parameter_from_list",
    "get_outer_gradients",
    "grad_unused_zero",
    "l2_reg",
    "list_tensor_matmul",
    "list_tensor_norm",
    "neumann",
    "record_grad",
    "require_model_grad",
    "stop_grads",
    "stop_model_grad",
    "update_grads",
    "update_tensor_grads",
]


def update_grads(grads: Iterable[Tensor | None], model: nn.Cell) -> None:
    """Set the ``.grad`` of each trainable parameter, or add to it if it is set.

    Args:
        grads: One gradient for each of ``model.trainable_params()``. None skips a parameter.
        model: The Cell whose parameters receive them.

    Raises:
        BoatValueError: If the count or a shape is wrong.
    """
    require_cell(model)
    _accumulate(model.trainable_params(), grads, "trainable parameter")


def update_tensor_grads(hparams: Iterable[Tensor], grads: Iterable[Tensor | None]) -> None:
    """Set the ``.grad`` of each Parameter or plain Tensor, or add to it if it is set.

    Args:
        hparams: The Parameters or Tensors that receive the gradients.
        grads: One gradient for each. None skips one.

    Raises:
        BoatValueError: If the count or a shape is wrong.
    """
    _accumulate(tensor_list(hparams, "hparams"), grads, "hparam")


def average_grad(model: nn.Cell, batch_size: int) -> None:
    """Divide every ``.grad`` that is set in ``model``.

    Args:
        model: The Cell whose gradients are divided.
        batch_size: The number of gradients that were added up.

    Raises:
        BoatValueError: If ``batch_size`` is not a positive whole number.
    """
    require_cell(model)
    if isinstance(batch_size, bool) or not isinstance(batch_size, Real):
        raise BoatTypeError(f"batch_size must be an int, got {type(batch_size).__name__}.")
    if not (float(batch_size).is_integer() and float(batch_size) > 0):
        raise BoatValueError(f"batch_size must be a positive whole number, got {batch_size}.")
    params = list(model.get_parameters())
    with autograd.recording(False):
        means = [None if grad is None else grad / int(batch_size) for grad in _held_grads(params)]
    for param, mean in zip(params, means, strict=True):
        if mean is not None:
            param.grad = mean


def copy_parameter_from_list(model: nn.Cell, param_list: Iterable[Tensor | np.ndarray]) -> None:
    """Copy values into the trainable parameters.

    The parameters share no memory with the values afterwards, and stay connected to their
    optimizer. ``Parameter.set_data`` gives neither guarantee.

    Args:
        model: The Cell to write to.
        param_list: One value for each of ``model.trainable_params()``, cast to its dtype.

    Raises:
        BoatValueError: If the count or a shape is wrong.
    """
    require_cell(model)
    params = model.trainable_params()
    with autograd.recording(False):
        values = matching(param_list, "param_list", params, "trainable parameter", allow_none=False)
        # Copied first, since a value may be, or be a view of, a parameter written before it.
        for param, value in zip(params, [_detached(value) for value in values], strict=True):
            storage.write(param, value)


def l2_reg(params: Iterable[Tensor]) -> Tensor:
    """The sum of the squares of all entries, Σ‖p‖², with no factor ½.

    It can be used inside any loss, eager or compiled.

    Args:
        params: Parameters or Tensors, such as ``model.trainable_params()``.

    Returns:
        A scalar Tensor; zero if there are no parameters.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms.utils.op_utils import l2_reg
        >>> float(l2_reg([ms.Tensor([1.0, 2.0]), ms.Tensor(3.0)]))
        14.0
    """
    # ms.jit compiles this source, so it keeps to the Python that the compiler takes.
    if isinstance(params, nn.Cell):
        _refuse_type("params must be Tensors, got a Cell. Pass its trainable_params().")
    total = None
    for param in [params] if isinstance(params, Tensor) else params:
        if not isinstance(param, Tensor):
            _refuse_type("params must hold only Parameters or Tensors.")
        squares = (param * param).sum()
        total = squares if total is None else total + squares
    return Tensor(0.0) if total is None else total


def stop_grads(grads: Iterable[Tensor | None]) -> list[Tensor | None]:
    """Copies through which no gradient flows.

    Args:
        grads: Any Tensors or Parameters. None stays None.

    Returns:
        A list of plain Tensors, which keep their values when the originals are updated.
    """
    items = as_list(grads, "grads")
    for index, item in enumerate(items):
        if item is not None and not isinstance(item, Tensor):
            raise BoatTypeError(
                f"grads[{index}] must be a Tensor or None, got {type(item).__name__}."
            )
    return [None if item is None else _detached(item) for item in items]


def stop_model_grad(model: nn.Cell | None = None) -> None:
    """Freeze every parameter of ``model``. :func:`require_model_grad` undoes it.

    Args:
        model: The Cell to freeze.

    Raises:
        AssertionError: If ``model`` is None.
    """
    for param in _given(model, "stop_model_grad").get_parameters():
        param.requires_grad = False


def require_model_grad(model: nn.Cell | None = None) -> None:
    """Unfreeze every weight of ``model``.

    Parameters that are not weights are left as they are: running statistics (attributes named
    ``moving_*`` or ``running_*``), counters and other non-floats, and the fixed scale and shift
    of a normalisation layer built with ``affine=False``.

    Args:
        model: The Cell to unfreeze.

    Raises:
        AssertionError: If ``model`` is None.
    """
    cell = _given(model, "require_model_grad")
    fixed = {id(param) for param in _non_weights(cell)}
    track(param for param in cell.get_parameters() if id(param) not in fixed)


@ops.constexpr
def _refuse_type(message: str) -> None:
    raise BoatTypeError(message)  # the compiler parses a `raise` only of built-in errors


def _given(model: nn.Cell | None, caller: str) -> nn.Cell:
    if model is None:
        raise BoatAssertionError(f"{caller} needs a model, got None.")
    require_cell(model)
    return model


def _non_weights(model: nn.Cell) -> Iterator[Parameter]:
    for _, cell in model.cells_and_names():
        affine = not built_without_affine(cell)
        for attribute, param in cell.parameters_and_names(expand=False):
            if (
                attribute.startswith(("moving_", "running_"))
                or not ops.is_floating_point(param)
                or (not affine and attribute in ("gamma", "beta", "weight", "bias"))
            ):
                yield param


def _detached(tensor: Tensor) -> Tensor:
    return ops.deepcopy(ops.stop_gradient(tensor))  # stop_gradient alone shares memory


def _held_grads(targets: list[Tensor]) -> list[Tensor | None]:
    held = [getattr(target, "grad", None) for target in targets]
    return matching(held, "The existing .grad", targets, "parameter", allow_none=True)


def _accumulate(targets: list[Tensor], grads: Iterable[Tensor | None], noun: str) -> None:
    totals: dict[int, Tensor] = {}  # by identity: a target may be listed twice
    grads = as_list(grads, "grads")
    with autograd.recording(False):
        checked = matching(grads, "grads", targets, noun, allow_none=True)
        for target, grad, held in zip(targets, checked, _held_grads(targets), strict=True):
            if grad is None:
                continue
            if not ops.is_floating_point(target):
                raise BoatTypeError(
                    f"A {target.dtype} {noun} cannot hold a gradient. Cast it to float32."
                )
            so_far = totals.get(id(target), held)
            totals[id(target)] = _detached(grad) if so_far is None else so_far + grad
    for target in targets:
        if id(target) in totals:
            target.grad = totals[id(target)]
