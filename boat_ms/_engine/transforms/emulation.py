"""Stands in for the kernels that only Ascend has, by running the operations' lowerings."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine import backends
from boat_ms._engine.frontend import substitutes as _  # noqa: F401  (registers them)
from boat_ms._engine.frontend.lowering import ASCEND_ONLY, LOWERINGS, Call
from boat_ms._engine.frontend.sandbox import Sandbox, substitutes
from boat_ms._engine.ir import autodiff
from boat_ms._engine.ir.graph import Node, Program, fresh, placeholder
from boat_ms._mindspore import dispatch, dtypes, releases, views
from boat_ms._support import tree
from boat_ms.errors import BoatError, BoatValueError, UnsupportedOperationError


@contextlib.contextmanager
def supply_kernels() -> Iterator[None]:
    """Run, outside a loss, the operations that MindSpore has no kernel for on this device.

    Most of ``mindspore.mint`` runs only on Ascend. Inside a loss it works everywhere. Within this
    block, or a function that it decorates, it also works for building a model, for predicting and
    for ``mindspore.grad``. It holds for this thread, and ``mindspore.jit`` functions run as plain
    Python. On Ascend the device's own kernels run.

    Example:
        >>> import boat_ms as boat
        >>> from mindspore import Tensor, mint
        >>> with boat.supply_kernels():
        ...     print(mint.cumsum(Tensor([1, 2, 3]), 0))
        [1 3 6]
    """
    if dispatch.on_ascend():
        yield
        return
    with Sandbox((0,), "running").supplying():
        yield


def _lowered(name: str, op: Any, args: Sequence[Any]) -> tuple[Program, list[Tensor], bool]:
    """The operation as a program, its arguments, and whether it has a single result."""
    given: dict[Node, Tensor] = {}

    def declare(tensor: Tensor) -> Node:
        node = placeholder(("argument", len(given)), tensor.shape, dtypes.to_numpy(tensor.dtype))
        given[node] = tensor
        return node

    def value(node: Node) -> np.ndarray:
        return np.array(dtypes.array(given[node]))

    def rerun(first: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    symbolic = tree.map(declare, tuple(args), Tensor)
    try:
        _check_axes(name, args)
        results = LOWERINGS[name](Call(name, op, (), value, Tensor.asnumpy, rerun, None), *symbolic)
    except BoatError:
        raise
    except NotImplementedError:
        raise UnsupportedOperationError(
            f"{name} has no kernel on this device, and no rule for the options {_shown(args)}."
        ) from None
    except (ValueError, IndexError) as error:
        raise BoatValueError(f"{name} cannot take {_shown(args)}: {error}.") from None
    single = isinstance(results, Node)
    return (
        Program(tuple(given), (results,) if single else tuple(results)),
        [*given.values()],
        single,
    )


def _shown(args: Sequence[Any]) -> str:
    return ", ".join(f"Tensor{list(x.shape)}" if isinstance(x, Tensor) else repr(x) for x in args)


def _check_axes(name: str, args: Sequence[Any]) -> None:
    """A lowering takes its axes as valid, since a kernel has usually checked them."""
    for argument, axes in zip(dispatch.argument_names(name), args, strict=False):
        if argument == "dim" and axes is not None:
            rank = max(args[0].ndim, 1)
            if not all(-rank <= int(axis) < rank for axis in np.ravel(axes)):
                raise ValueError(f"the input has no axis {axes}")


def _run(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(backends.Executable(program, backends.default(compiled=False))(tensors))


def _emulate(name: str, op: Any, args: Sequence[Any]) -> Any:
    program, tensors, single = _lowered(name, op, args)
    results = _run(program, tensors)
    inputs = [i for i, node in enumerate(program.inputs) if node.is_float]
    outputs = [i for i, node in enumerate(program.outputs) if node.is_float]
    if inputs and outputs and dispatch.takes_gradients():
        # Copies, as an argument may be written to later, and the tape cuts a view from its base.
        saved = [x * 1 if type(x) is Tensor and x.is_floating_point() else x for x in tensors]

        def pullback(cotangents: Sequence[Tensor]) -> list[Tensor]:
            ends = [program.outputs[i] for i in outputs]
            seeds = [fresh(node) for node in ends]
            slopes = autodiff.backward(ends, seeds, [program.inputs[i] for i in inputs])
            return _run(Program((*program.inputs, *seeds), tuple(slopes)), [*saved, *cotangents])

        floats = [results[i] for i in outputs]
        taped = dispatch.with_pullback(floats, [saved[i] for i in inputs], pullback)
        for i, tensor in zip(outputs, taped, strict=True):
            results[i] = tensor
    return results[0] if single else tuple(results)


def _register(name: str) -> None:
    def unobserved(box: Sandbox, op: Any, args: Sequence[Any]) -> Any:
        with box.paused():
            return views.MISSING[name](*args) if name in views.MISSING else _emulate(name, op, args)

    for (owner, method), launch in dispatch.launches(name).items():

        def substitute(
            box: Sandbox, original: Callable[..., Any], *args: Any, launch: Any = launch
        ) -> Any:
            if dispatch.on_ascend():
                return original(*args)
            return launch(functools.partial(unobserved, box), *args)

        substitutes(owner, method=method, missing=True)(substitute)


for _name in ASCEND_ONLY | releases.KERNELS_TO_COME | views.MISSING.keys():
    _register(_name)
