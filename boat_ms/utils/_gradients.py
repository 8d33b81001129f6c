"""Gradients that are right or refused: on the eager tape or, inside a trace, by the engine."""

import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from boat_ms._engine.frontend import tracer
from boat_ms._engine.transforms.nested import tape
from boat_ms._mindspore import autograd, closed_tape, compiler, releases, saved_values
from boat_ms.errors import BoatError, BoatRuntimeError, BoatTypeError, BoatValueError
from boat_ms.utils._checks import matching, tensor_list

__all__ = ["grad_unused_zero", "record_grad", "track"]

# Set on a leaf: the place on the tape from which it has been followed. The tape itself cannot
# tell an input that was unused from one that it was not following at the time.
_TRACKED_SINCE = "_boat_tracked_since"


class _OpenBlocks(threading.local):
    count = 0


_open_blocks = _OpenBlocks()


def track(leaves: Iterable[Tensor]) -> None:
    """Make the tape follow ``leaves`` from now on."""
    now = autograd.present_position()
    for leaf in leaves:
        if not autograd.is_tracked(leaf) or _tracked_since(leaf) == math.inf:
            autograd.set_tracked(leaf, True)
            setattr(leaf, _TRACKED_SINCE, now)


def _tracked_since(tensor: Tensor) -> float:
    always = isinstance(tensor, Parameter) or not autograd.is_leaf(tensor)
    return getattr(tensor, _TRACKED_SINCE, -1 if always else math.inf)


def _require_eager_mode() -> None:
    if ms.get_context("mode") == ms.GRAPH_MODE:
        raise BoatRuntimeError(
            "In GRAPH_MODE, Cells run outside the recording and their gradients would be lost. "
            "Use ms.grad, or ms.set_context(mode=ms.PYNATIVE_MODE) with ms.jit where you need it."
        )


@contextmanager
def _recording() -> Iterator[None]:
    if not releases.HAS_OPEN_TAPE:
        raise BoatRuntimeError(
            f"On MindSpore {ms.__version__}, record_grad works only inside a loss. Pass a function "
            "that computes the output, as in `grad_unused_zero(lambda: loss(batch), inputs)`, or "
            "install MindSpore 2.7.1 or later."
        )
    _require_eager_mode()
    with autograd.recording(), autograd.custom_bprops():
        _open_blocks.count += 1
        try:
            yield
            _require_unbroken_recording()
        finally:
            _open_blocks.count -= 1


def _require_unbroken_recording() -> None:
    if _open_blocks.count and not autograd.is_recording():
        raise BoatRuntimeError(
            "ms.grad or ms.value_and_grad ran while gradients were being recorded, which ends "
            "the recording and would lose terms. Call it before or after; for a second "
            "derivative use boat_ms.func."
        )


@contextmanager
def record_grad(*tensors: Tensor) -> Iterator[None]:
    """Record what is computed in a block, so that :func:`grad_unused_zero` can differentiate it.

    Trainable Parameters are always followed. The values that the gradient needs are copied, so
    an optimizer may step before it is taken. For the same reason, code under ``ms.jit`` runs
    uncompiled within the block. Blocks can be nested.

    Args:
        *tensors: Plain Tensors to follow too, from now on.

    Raises:
        BoatRuntimeError: If ``ms.grad`` runs inside the block, in ``GRAPH_MODE``, and outside a
            loss on MindSpore 2.7.0.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms.utils.op_utils import grad_unused_zero, record_grad
        >>> x = ms.Tensor([1.0, 2.0])
        >>> with record_grad(x):
        ...     loss = (x * x).sum()
        >>> grad_unused_zero(loss, [x])[0].tolist()
        [2.0, 4.0]
    """
    watched = _floating_tensors(tensors, "record_grad's arguments")
    for tensor in watched:
        if isinstance(tensor, Parameter) and not tensor.requires_grad:
            raise BoatValueError(
                f"Parameter {tensor.name!r} is frozen, so it cannot be recorded. Unfreeze it with "
                "require_model_grad, or give grad_unused_zero a function."
            )
    if tracer.current() is not None:
        tape.watch(watched)
        yield
        return
    track(watched)
    # Compiled code would escape the copying.
    with _recording(), saved_values.copying(), compiler.environment("MS_JIT", "0"):
        yield


def grad_unused_zero(
    output: Tensor | Sequence[Tensor] | Callable[..., Any],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """First derivatives of ``output``, with zeros for the inputs it does not use.

    No ``.grad`` changes. Inside a loss or a transform of :mod:`boat_ms.func`, the results can be
    differentiated again. Elsewhere that raises, because MindSpore's eager second derivatives are
    silently wrong; :func:`stop_grads` turns results into constants.

    Args:
        output: A Tensor computed inside :func:`record_grad`, or a function that computes one.
            The function is called once: as ``output(*inputs)``, or as ``output()`` if it needs
            no arguments. It may be differentiated by frozen Parameters and plain Tensors too.
        inputs: The floating-point Parameters or Tensors to differentiate by.
        grad_outputs: The vector v of the product vᵀJ, shaped like the output; ones by default.
            Several outputs need one each, and their products are summed.

    Returns:
        A list with one gradient for each input.

    Raises:
        BoatRuntimeError: If the output or an input was not recorded, for an eager second
            derivative, or in ``GRAPH_MODE``.
        BoatValueError: If ``grad_outputs`` does not match the output.

    Example:
        >>> import mindspore as ms
        >>> from boat_ms.utils.op_utils import grad_unused_zero
        >>> x, y = ms.Tensor([1.0, 2.0]), ms.Tensor([3.0])
        >>> [g.tolist() for g in grad_unused_zero(lambda x, y: (x * x).sum(), [x, y])]
        [[2.0, 4.0], [0.0]]
    """
    _require_unbroken_recording()
    tensors = _floating_tensors(inputs, "inputs")
    if isinstance(output, Tensor) or not callable(output):
        of_outputs = _grad_of_recorded if tracer.current() is None else _grad_of_traced
        return of_outputs(tensor_list(output, "output"), tensors, grad_outputs)
    if tracer.current() is not None:
        return tape.of_function(
            output,
            _arguments(output, tensors),
            tensors,
            lambda result: _seeds(tensor_list(result, "The function's result"), grad_outputs),
        )
    return _grad_of_function(output, tensors, grad_outputs)


def _grad_of_traced(outputs: list[Tensor], inputs: list[Tensor], grad_outputs: Any) -> list[Tensor]:
    for index, tensor in enumerate(inputs):
        if not tape.is_watched(tensor):
            raise _not_followed_error(index)
    return tape.of_outputs(outputs, inputs, _seeds(outputs, grad_outputs))


def _grad_of_recorded(
    outputs: list[Tensor], inputs: list[Tensor], grad_outputs: Any
) -> list[Tensor]:
    if not outputs or not all(map(autograd.is_tracked, outputs)):
        raise _no_graph_error()
    for index, tensor in enumerate(inputs):
        if not autograd.is_tracked(tensor):
            raise _not_followed_error(index)
    seeds = _seeds(outputs, grad_outputs)
    grads = _backward(outputs, seeds, inputs, keep=True)
    computed_at = min(map(autograd.position, outputs))
    for index, (tensor, grad) in enumerate(zip(inputs, grads, strict=True)):
        if grad is None and _tracked_since(tensor) > computed_at:
            raise _not_followed_error(index)
    return _finish(grads, inputs, [*outputs, *seeds])


def _grad_of_function(
    function: Callable[..., Any], inputs: list[Tensor], grad_outputs: Any
) -> list[Tensor]:
    arguments = _arguments(function, inputs)
    enclosed = autograd.is_recording()  # then the graph may share nodes with an outer one
    borrowed = [tensor for tensor in inputs if not autograd.is_tracked(tensor)]
    try:
        for tensor in borrowed:
            autograd.set_tracked(tensor, True)
        if not releases.HAS_OPEN_TAPE:
            return _grad_without_tape(function, arguments, inputs, grad_outputs)
        with _recording():
            outputs = tensor_list(function(*arguments), "The function's result")
        seeds = _seeds(outputs, grad_outputs)
        used = [i for i, tensor in enumerate(outputs) if autograd.is_tracked(tensor)]
        if not used:
            if inputs and not arguments:  # such as `lambda: loss`, with a loss computed earlier
                raise _no_graph_error()
            return [ops.zeros_like(ops.stop_gradient(tensor)) for tensor in inputs]
        outputs, seeds = [outputs[i] for i in used], [seeds[i] for i in used]
        grads = _backward(outputs, seeds, inputs, keep=enclosed)
        return _finish(grads, inputs, [*outputs, *seeds])
    finally:
        for tensor in borrowed:
            autograd.set_tracked(tensor, False)


def _grad_without_tape(
    function: Callable[..., Any], arguments: list[Tensor], inputs: list[Tensor], grad_outputs: Any
) -> list[Tensor]:
    def weighted_sum() -> Tensor:
        outputs = tensor_list(function(*arguments), "The function's result")
        known = (closed_tape.was_recorded(y) or any(y is x for x in inputs) for y in outputs)
        if inputs and not arguments and not any(known):
            raise _no_graph_error()
        pairs = zip(outputs, _seeds(outputs, grad_outputs), strict=True)
        return sum((y * ops.stop_gradient(seed)).sum() for y, seed in pairs)

    _require_eager_mode()
    with compiler.environment("MS_JIT", "0"):  # so that every operation is seen
        return closed_tape.first_derivatives(weighted_sum, inputs)


def _arguments(function: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """What to call ``function`` with: nothing if it needs nothing, else the inputs."""
    try:
        signature = inspect.signature(
            function.construct if isinstance(function, nn.Cell) else function
        )
    except (TypeError, ValueError):  # a built-in with no signature
        return inputs
    # Defaults are left alone, since `lambda batch=batch: ...` is how loops bind a value.
    if all(
        parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD
        for parameter in signature.parameters.values()
    ):
        return []
    try:
        signature.bind(*inputs)
    except TypeError as error:
        raise BoatTypeError(
            f"The function cannot be called with the {len(inputs)} inputs as its arguments "
            f"({error}). Give it one argument for each input, or none: `lambda: loss(batch)`."
        ) from None
    return inputs


def _floating_tensors(values: Any, name: str) -> list[Tensor]:
    tensors = tensor_list(values, name)
    for index, tensor in enumerate(tensors):
        if not ops.is_floating_point(tensor):
            raise BoatTypeError(
                f"{name}[{index}] is {tensor.dtype}, which has no gradient. "
                "Leave it out, or cast it to float32."
            )
    return tensors


def _seeds(outputs: list[Tensor], grad_outputs: Any) -> list[Tensor]:
    if grad_outputs is not None:
        return matching(grad_outputs, "grad_outputs", outputs, "output", allow_none=False)
    if len(outputs) != 1:
        raise BoatValueError(
            f"There are {len(outputs)} outputs and no grad_outputs to weigh them. "
            "Give only the loss, or one entry of grad_outputs for each output."
        )
    return [ops.ones_like(ops.stop_gradient(outputs[0]))]


def _backward(
    outputs: list[Tensor], seeds: list[Tensor], inputs: list[Tensor], *, keep: bool
) -> list[Tensor | None]:
    try:
        return autograd.backward(outputs, seeds, inputs, keep=keep)
    except BoatError:
        raise
    except RuntimeError as error:
        raise BoatRuntimeError(
            "MindSpore's backward pass failed. If the output went through ms.jit or was "
            "differentiated before, compute it again and ask for all its gradients in one call. "
            f"MindSpore said: {str(error).strip().partition(chr(10))[0]}"
        ) from error


def _finish(
    grads: list[Tensor | None], inputs: list[Tensor], sources: list[Tensor]
) -> list[Tensor]:
    filled = [
        ops.zeros_like(ops.stop_gradient(tensor)) if grad is None else grad
        for tensor, grad in zip(inputs, grads, strict=True)
    ]
    return autograd.seal(filled, sources) if filled else []


def _no_graph_error() -> BoatRuntimeError:
    return BoatRuntimeError(
        "The output has no recorded graph. Compute it inside `with op_utils.record_grad():` from "
        "trainable Parameters or from Tensors named there, as in `record_grad(x)`; or pass a "
        "function that computes it."
    )


def _not_followed_error(index: int) -> BoatRuntimeError:
    return BoatRuntimeError(
        f"inputs[{index}] was not being recorded when the output was computed, so its gradient "
        "is unknown. Name a plain Tensor in `record_grad(x)` and unfreeze a Parameter beforehand, "
        "or pass a function that computes the output."
    )
