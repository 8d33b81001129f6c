"""What the recipes assume: a Cell, batches of ``(inputs, targets)`` and a loss of the outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from boat_ms._mindspore.optimizers import quiet
from boat_ms._rules import DifferentiableOptimizer
from boat_ms._support import tree
from boat_ms.errors import BoatTypeError, BoatValueError

#: ``loss(outputs, targets)``, as MindSpore's own losses are called.
Criterion = Callable[[Any, Any], Tensor]

FLOATS = (ms.float16, ms.float32, ms.float64)


def trainable(model: Any, optimizer: Any = None) -> list[Parameter]:
    """What the optimizer holds, in its order; without one, the model's trainable parameters."""
    if not isinstance(model, nn.Cell):
        raise BoatTypeError(f"`model` must be an instance of mindspore.nn.Cell, not {model!r}.")
    if optimizer is not None:
        held = list(DifferentiableOptimizer(optimizer).parameters)
        if {*map(id, held)}.isdisjoint(map(id, model.get_parameters())):
            raise BoatValueError(
                "`inner_optimizer` holds no parameter of this model, so nothing would train. "
                "Build it from `model.trainable_params()`."
            )
        return held
    if not (parameters := model.trainable_params()):
        raise BoatValueError(
            "The model has no trainable parameter. Unfreeze it with `op_utils.require_model_grad`."
        )
    return list(parameters)


def holder(arrays: Iterable[np.ndarray], name: str) -> nn.Cell:
    """A Cell whose ``values`` are new Parameters with these contents."""
    cell = nn.Cell()
    cell.values = ms.ParameterTuple(
        Parameter(Tensor(array, ms.float32), name=f"{name}.{i}") for i, array in enumerate(arrays)
    )
    return cell


def adam(parameters: list[Parameter], rate: Any, **options: float) -> nn.Optimizer:
    with quiet():  # building one logs a deprecation inside MindSpore
        return nn.Adam(parameters, rate, **options)


def criterion(loss: Criterion | None, name: str = "loss") -> Criterion:
    """The default loss, or the user's with a guard: [n, 1] against [n] broadcasts to [n, n]."""
    if loss is None:
        return sample_losses
    if not callable(loss) or isinstance(loss, type):
        raise BoatTypeError(
            f"`{name}` must be a function of (outputs, targets), such as nn.MSELoss(), "
            f"not {loss!r}."
        )
    function = loss.func if isinstance(loss, functools.partial) else loss
    stock = str(getattr(function, "__module__", "")).startswith("mindspore.")

    def guarded(outputs: Any, targets: Any) -> Tensor:
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            return loss(outputs, targets)
        alike = _squeezed(outputs.shape) == _squeezed(targets.shape)
        if stock and alike:
            targets = targets.reshape(outputs.shape).astype(outputs.dtype)
        elif isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and targets.dtype not in FLOATS:
            targets = targets.astype(ms.int32)  # they refuse NumPy's usual int64
        values = loss(outputs, targets)
        square = getattr(values, "shape", ())[:2] == (outputs.size, outputs.size)
        if alike and square and outputs.shape != targets.shape and outputs.size > 1:
            raise BoatValueError(
                f"`{name}` broadcast outputs {outputs.shape} against targets {targets.shape}, "
                "and so compared each output with every target. Give both one shape."
            )
        return values

    return guarded


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def outputs_of(model: nn.Cell, *inputs: Any) -> Any:
    """The model's outputs. A pipeline's float64 is narrowed, as a NumPy array's is."""
    given = [x.astype(ms.float32) if _type(x) == ms.float64 else x for x in inputs]
    try:
        return model(*given)
    except TypeError as error:
        # Not converted beforehand: an embedding, or a model that scales them, wants them as is.
        types = [_type(x) for x in given if isinstance(x, Tensor) and x.dtype != ms.float32]
        if not any(str(kind) in str(error) for kind in types):
            raise
        raise BoatTypeError(
            f"The model refused inputs of type {', '.join(map(str, types))}. Give it float32 of "
            'about unit size, as in `images.astype("float32") / 255`.'
        ) from error


def _type(value: Any) -> Any:
    return value.dtype if isinstance(value, Tensor) else None


def _losses(chosen: Criterion, name: str, batch: Any, model: Any) -> Tensor:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise BoatTypeError(
            f"A recipe's batch is (inputs, targets), but this is a {type(batch).__name__}. "
            "With several inputs it is (first, second, ..., targets). `fit` takes such "
            "batches for both levels, or (support, query) pairs of them."
        )
    values = chosen(outputs_of(model, *batch[:-1]), batch[-1])
    if not isinstance(values, Tensor):
        raise BoatTypeError(
            f"`{name}` returned {type(values).__name__}. It must return a Tensor, computed "
            "with MindSpore operations."
        )
    return values if values.dtype in FLOATS else values.astype(ms.float32)


def mean_loss(loss: Criterion | None, name: str = "loss") -> Callable[[Any, Any, Any], Tensor]:
    """The criterion as a loss of either level."""
    chosen = criterion(loss, name)
    return lambda batch, hyper, model: _losses(chosen, name, batch, model).mean()


def each_loss(loss: Criterion | None) -> Callable[[Any, Any], Tensor]:
    """The criterion as a function of ``(batch, model)`` that gives a float32 for each sample."""
    chosen = criterion(loss)

    def on_batch(batch: Any, model: Any) -> Tensor:
        values = _losses(chosen, "loss", batch, model)
        rows = next(x for x in reversed(tree.leaves(batch, Tensor)) if x.ndim).shape[0]
        if values.shape[:1] != (rows,):
            raise BoatValueError(
                f"`loss` gave the shape {values.shape} for {rows} samples. It must give a loss, "
                'or a row of them, for each one: use reduction="none".'
            )
        return values.astype(ms.float32).reshape(rows, -1).mean(axis=1)

    return on_batch


def sample_losses(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross entropy for class numbers, and squared error for floats."""
    if not isinstance(outputs, Tensor):
        raise BoatTypeError(
            f"The model gives a {type(outputs).__name__}, not one Tensor. Pass a `loss` for it."
        )
    if not isinstance(targets, Tensor):
        raise BoatTypeError(
            "The targets must be a Tensor or a NumPy array of numbers. Convert a list with "
            "`np.array`, and give classes numbers from 0 in place of names."
        )
    regression = targets.dtype in FLOATS
    if regression and _squeezed(outputs.shape) == _squeezed(targets.shape):
        # [n, 1] against [n] would broadcast to [n, n].
        return ops.square(outputs - targets.reshape(outputs.shape).astype(outputs.dtype))
    if not regression and outputs.ndim > 1 and outputs.shape[1] > 1:
        shape = (outputs.shape[0], *outputs.shape[2:])
        if _squeezed(targets.shape) == _squeezed(shape):
            return ops.cross_entropy(
                outputs, targets.reshape(shape).astype(ms.int32), reduction="none"
            )
    if not targets.ndim:
        raise BoatValueError("The data yields single samples. Batch it, as with `.batch(256)`.")
    raise BoatValueError(
        f"No default loss fits outputs {outputs.shape} with {targets.dtype} targets "
        f"{targets.shape}. Give integer labels with a logit for each class on axis 1, or float "
        "targets shaped as the outputs, or pass `loss`."
    )


def accuracy(outputs: Tensor, targets: Tensor) -> Tensor:
    """For each sample, whether its greatest logit is at its label."""
    if outputs.ndim < 2 or outputs.shape[1] < 2:
        raise BoatValueError(
            f"Accuracy needs a logit for each class, but the outputs are {outputs.shape}. "
            "Pass `metric`."
        )
    guesses = ops.argmax(outputs, 1)
    return (guesses == targets.reshape(guesses.shape).astype(guesses.dtype)).astype(ms.float32)
