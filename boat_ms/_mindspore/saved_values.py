"""Keeps a recorded gradient right when Parameters change before it is taken.

The tape holds references, so it would read the new values.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from boat_ms._mindspore import capture, releases, storage
from boat_ms._support import tree
from boat_ms.errors import BoatRuntimeError

# Set on a result, without hooks: the Parameters behind it, each with the value that was read.
_READ = "_boat_read"
Read = dict[tuple[int, int], tuple[Parameter, Tensor]]


def copying() -> AbstractContextManager[Any]:
    """Copy what the operations of this block read."""
    if releases.HAS_SAVED_TENSOR_HOOKS:
        hooks: AbstractContextManager[Any] = ms.saved_tensors_hooks(ops.deepcopy, lambda x: x)
        return hooks
    copies: Read = {}

    def note(name: str, op: Any, args: tuple[Any, ...], result: Any) -> None:
        read = _behind(tensors := tree.leaves(args, Tensor))
        for parameter in (x for x in tensors if isinstance(x, Parameter)):
            if (key := _key(parameter)) not in copies:
                copies[key] = parameter, Tensor(parameter.asnumpy().copy())
            read[key] = copies[key]
        for output in tree.leaves(result, Tensor):
            if not isinstance(output, Parameter):
                setattr(output, _READ, read)

    return capture.observing(note)


def _key(parameter: Parameter) -> tuple[int, int]:
    return id(parameter), hash(parameter.asnumpy().tobytes())


def _behind(tensors: Sequence[Tensor]) -> Read:
    return {key: pair for x in tensors for key, pair in getattr(x, _READ, {}).items()}


@contextmanager
def restored(outputs: Sequence[Tensor]) -> Iterator[None]:
    """For a backward pass, give the Parameters behind ``outputs`` the values that were read."""
    read = _behind(outputs)
    if len({identity for identity, _ in read}) < len(read):
        raise BoatRuntimeError(
            "The output was computed from two different values of one Parameter, which MindSpore "
            f"{ms.__version__} cannot differentiate. Take a gradient for each, or use 2.8 or later."
        )
    changed = [(x, old, ops.deepcopy(x)) for key, (x, old) in read.items() if key != _key(x)]
    try:
        for parameter, old, _ in changed:
            storage.write(parameter, old)
        yield
    finally:
        for parameter, _, new in changed:
            storage.write(parameter, new)
