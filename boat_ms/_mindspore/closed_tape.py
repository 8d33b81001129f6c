"""Eager gradients by ``ms.grad``, clear of what it gets silently wrong on MindSpore 2.7.0."""

from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor
from mindspore.ops.composite.base import _Grad

from boat_ms._mindspore import autograd, capture, releases
from boat_ms._support import tree
from boat_ms.errors import BoatRuntimeError


def gradients(function: Callable[[], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of a number in the trainable Parameters that it reads."""
    errors: list[BaseException] = []

    def run() -> Tensor:
        try:
            return function()
        except BaseException as error:  # passing through `grad`, it would leave the tape open
            errors.append(error)
            return Tensor(0.0)

    grads = ms.grad(run, None, inputs)() if releases.HAS_OPEN_TAPE else _by_position(run, inputs)
    if errors:
        raise errors.pop()
    return list(grads)


def _by_position(function: Callable[[], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    def run(*_: Tensor) -> Tensor:
        with capture.observing(_read_constants):
            return function()

    # As a weight, a Parameter that was once frozen would get zeros. Two more make it a tuple.
    given = [Tensor(0.0), Tensor(0.0), *{id(x): x for x in inputs}.values()]
    grads = ms.grad(run, tuple(range(len(given))))(*given)
    by_id = dict(zip(map(id, given), grads, strict=True))
    return [by_id[id(x)] for x in inputs]


def _read_constants(name: str, op: Any, args: tuple[Any, ...], result: Any) -> None:
    """Else some backward kernels take, for a Tensor computed before, an earlier one's values."""
    for x in tree.leaves(args, Tensor):
        if not (isinstance(x, Parameter) or was_recorded(x)):
            x.asnumpy()


def first_derivatives(function: Callable[[], Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """`gradients` on 2.7.0, in plain Tensors too. It refuses to be nested."""

    def refuse(*_: Any, **__: Any) -> None:
        raise BoatRuntimeError(
            "This takes one eager gradient inside another. That is a second derivative, which "
            "MindSpore gets silently wrong. Take it with boat_ms.func."
        )

    def run() -> Tensor:
        with capture.patched({(_Grad, "_pynative_forward_run"): refuse}):
            return function()

    if autograd.is_recording():
        refuse()
    with autograd.recording(False):
        return gradients(run, inputs)


def was_recorded(tensor: Tensor) -> bool:
    """On 2.7.0, whether a Tensor is the result of a recorded operation."""
    return bool(tensor._has_auto_grad())
