"""MindSpore's eager tape, which has no public interface outside ``ms.grad``.

It is used for first derivatives only: its second derivatives are silently wrong.
"""

import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from boat_ms._mindspore import capture, releases, saved_values
from boat_ms._mindspore.releases import _pynative_executor, run_backward
from boat_ms.errors import BoatRuntimeError

__all__ = [
    "backward",
    "custom",
    "custom_bprops",
    "custom_functions",
    "is_leaf",
    "is_recording",
    "is_tracked",
    "position",
    "present_position",
    "recording",
    "seal",
    "set_tracked",
]


def is_recording() -> bool:
    """Whether a recording is open, even if a no-grad block pauses it."""
    return bool(_pynative_executor.grad_flag())


@contextmanager
def recording(on: bool = True) -> Iterator[None]:
    """Turn the tape on or off for a block."""
    flag, enabled = _pynative_executor.grad_flag(), _pynative_executor.enable_grad()
    _pynative_executor.set_grad_flag(on)
    _pynative_executor.set_enable_grad(True)
    try:
        yield
    finally:
        _pynative_executor.set_grad_flag(flag)
        _pynative_executor.set_enable_grad(enabled)


def is_tracked(tensor: Tensor) -> bool:
    """Whether the tape follows operations on ``tensor``."""
    return bool(tensor.requires_grad if isinstance(tensor, ms.Parameter) else tensor._requires_grad)


def set_tracked(leaf: Tensor, tracked: bool) -> None:
    """Make the tape follow ``leaf``, or stop following it."""
    if isinstance(leaf, ms.Parameter):
        leaf.requires_grad = tracked
    else:
        leaf._requires_grad = tracked


def is_leaf(tensor: Tensor) -> bool:
    """Whether ``tensor`` is not the result of a recorded operation."""
    return bool(tensor._is_leaf)


def position(tensor: Tensor) -> int:
    """The place on the tape of the operation that made ``tensor``; later is greater."""
    return int(tensor._grad_node._sequence_nr())


def present_position() -> int:
    """A place after every operation so far, and before every later one."""
    if not releases.HAS_OPEN_TAPE:
        return 0
    probe = Tensor(0.0)
    set_tracked(probe, True)
    with recording():
        return position(-probe)


def backward(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor], *, keep: bool
) -> list[Tensor | None]:
    """The gradient for each tracked input, or None where no output depends on it."""
    # A pass stops at an input that is a recorded result, and so starves the inputs behind it.
    # Each such input therefore gets a pass of its own.
    passes = [[i] for i, tensor in enumerate(inputs) if not is_leaf(tensor)]
    if leaves := [i for i, tensor in enumerate(inputs) if is_leaf(tensor)]:
        passes.append(leaves)
    grads: dict[int, Tensor | None] = {}
    with recording(False), saved_values.restored(outputs):
        for indices in passes:
            found = run_backward(
                tuple(outputs),
                tuple(seeds),
                keep_graph=keep or indices is not passes[-1],
                create_graph=False,
                inputs=tuple(inputs[i] for i in indices),
                allow_unreachable=True,
                accumulate_grad=False,
            )
            grads.update(zip(indices, found, strict=True))
    return [grads[i] for i in range(len(inputs))]


class _Custom(ms._Function):
    @staticmethod
    def forward(ctx: Any, function: Any, rule: Any, *inputs: Tensor) -> Tensor:
        ctx.rule, ctx.inputs = rule, inputs
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Any, ...]:
        return (None, None, *ctx.rule(*ctx.inputs, seed))


def custom(
    function: Callable[..., Tensor], rule: Callable[..., Sequence[Tensor]], *inputs: Tensor
) -> Tensor:
    """``function(*inputs)``, whose gradients on the tape are ``rule(*inputs, seed)``."""
    return _Custom.apply(function, rule, *inputs) if is_recording() else function(*inputs)


def custom_functions(codes: Container[Any]) -> list[str]:
    """The names of the tape's custom functions whose forward code is among these."""
    kinds = [ms._Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [kind.__name__ for kind in kinds if getattr(kind.forward, "__code__", None) in codes]


class _Bprop(ms._Function):
    """A Cell's own ``bprop`` as a step on the tape."""

    @staticmethod
    def forward(ctx: Any, cell: nn.Cell, count: int, *inputs: Any) -> Any:
        with recording(False):
            output = cell.construct(*inputs[:count])
        ctx.cell, ctx.weights = cell, inputs[count:]
        ctx.given = [_copied(value) for value in (*inputs[:count], output)]
        ctx.values = _copied(tuple(cell.get_parameters()))
        return _copied(output)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Any, ...]:
        cell, (*inputs, output) = ctx.cell, ctx.given
        if not all(map(_same, cell.get_parameters(), ctx.values)):
            raise BoatRuntimeError(
                f"The Parameters of {type(cell).__name__} have changed since it was recorded, and "
                "its bprop would read the new values. Take the gradient before they change."
            )
        found = cell.bprop(*inputs, output, seeds if isinstance(output, tuple) else seeds[0])
        found = found if isinstance(found, tuple) else (found,)
        of_weights: dict[Any, Tensor] = {}
        if len(found) == 2 and isinstance(found[1], dict):
            found, of_weights = found if isinstance(found[0], tuple) else (found[:1], found[1])
        by_id = {id(weight): grad for weight, grad in of_weights.items()}
        pairs = zip(inputs, found, strict=True)
        grads = [grad if isinstance(value, Tensor) else None for value, grad in pairs]
        return (None, None, *grads, *(by_id.get(id(weight)) for weight in ctx.weights))


def _copied(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_copied, value))
    return ops.deepcopy(value) if isinstance(value, Tensor) else value


def _same(a: Tensor, b: Tensor) -> bool:
    return bool(a.asnumpy().tobytes() == b.asnumpy().tobytes())


def _call_bprop(original: Any, cell: nn.Cell, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(cell.construct).bind(*args, **kwargs)
    bound.apply_defaults()
    nested = [v for v in bound.args if isinstance(v, list | tuple)]
    if bound.kwargs or any(isinstance(item, Tensor) for v in nested for item in v):
        raise BoatRuntimeError(
            f"{type(cell).__name__} has its own bprop, which can be recorded only if each Tensor "
            "is a positional argument of its own. Pass them so, or use ms.grad."
        )
    weights = getattr(cell, "internal_params", ())
    return _Bprop.apply(cell, len(bound.args), *bound.args, *weights)


def custom_bprops() -> AbstractContextManager[None]:
    """Let the tape follow Cells with their own ``bprop``, which MindSpore does in ``grad`` only."""
    return capture.patched({(nn.Cell, "_call_custom_bprop"): _call_bprop})


class _Seal(ms._Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(ops.deepcopy(tensor) for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise BoatRuntimeError(
            "This differentiates a result of grad_unused_zero again. That is an eager second "
            "derivative, which MindSpore gets silently wrong. Take it with boat_ms.func, or use "
            "boat_ms.OuterOptimizer; to treat the gradients as constants, pass them through "
            "stop_grads first."
        )


def seal(grads: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    """Copies of ``grads`` that raise when differentiated by anything ``sources`` depend on."""
    with recording():
        sealed = _Seal.apply(len(grads), *grads, *sources)
    return [sealed] if isinstance(sealed, Tensor) else list(sealed)
