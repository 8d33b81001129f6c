"""Lazy arrays. Work on them piles up, and runs as one compiled graph when a value is read.

A method is therefore ordinary Python, with loops and branches, and yet an outer step costs only a
few compiled calls. Graphs are cached by the sequence of operations; Python numbers are inputs, so
changing one compiles nothing.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from mindspore import Tensor

from boat_ms._engine import backends
from boat_ms._engine.backends import Executable, Value, as_tensor
from boat_ms._engine.ir import factoring, vmap
from boat_ms._engine.ir.graph import FLOAT, Node, Program, Shape, ordered, placeholder
from boat_ms._engine.ir.operators import OPERATORS, Operators
from boat_ms._mindspore import dtypes
from boat_ms.errors import BoatRuntimeError, BoatTypeError


class Array(Operators):
    """A vector or a number in a method: ``+ - * / **`` and comparisons work as in NumPy.

    ``float(a)``, ``bool(a)`` and ``a.numpy()`` run all pending work, so use them sparingly. Under
    :class:`~boat_ms.Tasks` an array may hold one value per task; its ``shape`` is that of one.
    """

    __slots__ = ("__weakref__", "_slot", "_tasks", "_tensor", "_type")

    def __init__(self, kind: tuple[Shape, np.dtype], tensor: Tensor = None, tasks: int = 0) -> None:
        self._type, self._tensor, self._tasks = kind, tensor, tasks
        self._slot: int | None = None

    @property
    def shape(self) -> Shape:
        """The shape for one task."""
        return self._type[0]

    def tensor(self) -> Tensor:
        """The value on the device, with a leading task axis if it differs among tasks."""
        self._tensor = as_tensor(self._value())
        return self._tensor

    def _value(self) -> Value:
        if self._tensor is None:
            flush()
        if self._tensor is None:
            raise BoatRuntimeError("This array was lost when an earlier step failed. Step again.")
        return self._tensor

    def numpy(self) -> np.ndarray:
        """A copy of the value on the host, shaped like ``tensor()``."""
        return np.array(value if type(value := self._value()) is np.ndarray else value.asnumpy())

    def __float__(self) -> float:
        return float(self._single())

    def __bool__(self) -> bool:
        return bool(self._single())

    def _single(self) -> Any:
        value = self.numpy()
        if value.size != 1:
            raise BoatTypeError(
                f"An array of {value.size} values (counting each task's) is not one number. "
                "Choose with `where`, or read all the values with `.numpy()`."
            )
        return value.item()

    def _apply(self, name: str, *args: Any) -> Array:
        result: Array = apply(OPERATORS[name], *args)
        return result

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, {'pending' if self._tensor is None else 'ready'})"


def array(value: Any) -> Array:
    """An array from a number, NumPy array or Tensor. A Tensor is not copied."""
    if isinstance(value, Array):
        return value
    tensor = value if isinstance(value, Tensor) else to_tensor(value)
    return Array((tensor.shape, dtypes.to_numpy(tensor.dtype)), tensor)


def per_task(tensor: Tensor) -> Array:
    """An array whose value for each task is one row of the Tensor."""
    return Array((tensor.shape[1:], dtypes.to_numpy(tensor.dtype)), tensor, tensor.shape[0])


def to_tensor(value: Any) -> Tensor:
    """A copy of host data as a Tensor; numbers and float64 become float32."""
    narrow = isinstance(value, int | float) or np.asarray(value).dtype == np.float64
    return Tensor.from_numpy(np.array(value, FLOAT if narrow else None, order="C"))


class _Stage(NamedTuple):
    program: Program
    types: tuple[tuple[Shape, np.dtype], ...]
    single: bool
    cost: int


@functools.lru_cache(maxsize=2048)
def _stage(
    function: Callable[..., Any],
    options: tuple[tuple[str, Hashable], ...],
    types: tuple[tuple[Shape, np.dtype], ...],
) -> _Stage:
    inputs = tuple(placeholder(("stage", i), *kind) for i, kind in enumerate(types))
    result = function(*inputs, **dict(options))
    outputs = (result,) if isinstance(result, Node) else tuple(result)
    cost = len(ordered(outputs)) - len(inputs)
    kinds = tuple((node.shape, node.dtype) for node in outputs)
    return _Stage(Program(inputs, outputs), kinds, isinstance(result, Node), max(cost, 1))


class _Pending(threading.local):
    """The work recorded since the last flush. Slots count results from 0, and leaves from -1."""

    def __init__(self) -> None:
        self.compiled = True
        self.clear()

    def clear(self) -> None:
        self.calls: list[tuple[Program, tuple[int, ...]]] = []
        self.results: list[weakref.ref[Array]] = []
        self.leaves: list[Array] = []
        # By id, holding the object so that the id stays its own.
        self.seen: dict[int, tuple[Any, int]] = {}
        self.cost = 0

    def slot(self, value: Any) -> int:
        if isinstance(value, Array) and value._slot is not None:
            return value._slot
        if isinstance(value, np.ndarray):  # it may be overwritten before its next use
            value = array(value)
        if id(value) not in self.seen:
            leaf = array(value)
            leaf._value()
            self.leaves.append(leaf)
            self.seen[id(value)] = (value, -len(self.leaves))
        return self.seen[id(value)][1]


_pending = _Pending()


def apply(function: Callable[..., Any], *args: Any, **options: Hashable) -> Any:
    """Record ``function(*args, **options)``, a pure function from graph nodes to nodes.

    The function is called once for each set of shapes and options. Within such a call the
    arguments are nodes, and this is a plain call.
    """
    if any(isinstance(arg, Node) for arg in args):
        return function(*args, **options)
    pending = _pending
    slots = tuple([pending.slot(arg) for arg in args])
    types = [
        (arg if slot >= 0 else pending.leaves[-1 - slot])._type
        for arg, slot in zip(args, slots, strict=True)
    ]
    stage = _stage(function, tuple(options.items()), tuple(types))
    pending.calls.append((stage.program, slots))
    pending.cost += stage.cost
    results = tuple([Array(kind) for kind in stage.types])
    for result in results:
        result._slot = len(pending.results)
        pending.results.append(weakref.ref(result))
    return results[0] if stage.single else results


@functools.lru_cache(maxsize=256)
def _executable(program: Program, compiled: bool) -> Executable:
    return Executable(program, backends.default(compiled))


@functools.lru_cache(maxsize=256)
def _plan(
    calls: tuple[tuple[Program, tuple[int, ...]], ...],
    leaves: tuple[tuple[tuple[Shape, np.dtype], int], ...],
    wanted: tuple[int, ...],
    compiled: bool,
) -> tuple[Executable, list[int]]:
    """The executable for this work, and the number of tasks along each of its results."""
    inputs = [placeholder(("leaf", i), *kind) for i, (kind, _) in enumerate(leaves)]
    values: list[Node] = []
    for program, slots in calls:
        values += program(*(values[s] if s >= 0 else inputs[-1 - s] for s in slots))
    stacked = {
        node: placeholder(node.params[0], (tasks, *node.shape), node.dtype)
        for node, (_, tasks) in zip(inputs, leaves, strict=True)
        if tasks
    }
    plain: Sequence[Node] = [values[slot] for slot in wanted]
    if stacked:
        plain = factoring.factored(plain, stacked, max(tasks for _, tasks in leaves))
    outputs = vmap.batched(plain, stacked)
    tasks = [
        new.shape[0] if new.ndim > old.ndim else 0 for new, old in zip(outputs, plain, strict=True)
    ]
    return _executable(Program(tuple(stacked.get(x, x) for x in inputs), outputs), compiled), tasks


def _take() -> dict[int, Array]:
    """Detach the results that somebody still holds from the pending work."""
    held = {slot: a for slot, ref in enumerate(_pending.results) if (a := ref()) is not None}
    for result in held.values():
        result._slot = None
    _pending.clear()
    return held


def flush() -> None:
    """Compute every pending array that is still referred to."""
    calls, leaves = tuple(_pending.calls), _pending.leaves
    held = _take()
    if held:
        signature = tuple([(leaf._type, leaf._tasks) for leaf in leaves])
        executable, tasks = _plan(calls, signature, tuple(held), _pending.compiled)
        tensors = executable.run([leaf._tensor for leaf in leaves])
        for result, tensor, count in zip(held.values(), tensors, tasks, strict=True):
            result._tensor, result._tasks = tensor, count


@contextlib.contextmanager
def session(*, compiled: bool) -> Iterator[None]:
    """A stretch of work that runs compiled or kernel by kernel, and is dropped if it fails."""
    flush()
    before, _pending.compiled = _pending.compiled, compiled
    try:
        yield
        flush()
    except BaseException:
        _take()
        raise
    finally:
        _pending.compiled = before


def interpret() -> None:
    """Compile nothing more in this session, because its graphs would never be used again."""
    _pending.compiled = False


_CHUNK_STEPS = 20
_CHUNK_COST = 6000  # graph nodes; a few seconds of compiling


def loop(steps: int | Sequence[int], until: Callable[[], Any] | None = None) -> Iterator[int]:
    """Like ``range(steps)``, but compiles one chunk of iterations and reuses it.

    Args:
        steps: How many iterations, or the indices to go through.
        until: Asked between chunks, where reading a value is free; true ends the loop. The body
            must be harmless if it runs on after that.
    """
    indices = range(steps) if isinstance(steps, int) else steps
    count = len(indices)
    if count > _CHUNK_STEPS:
        flush()  # so that the first chunk is like all the others
    chunk, before = count, _pending.cost
    for done, index in enumerate(indices, 1):
        yield index
        if done == 1:
            cost = _pending.cost - before
            most = min(_CHUNK_STEPS, _CHUNK_COST // cost) if cost > 0 else _CHUNK_STEPS
            most = max(most, 1) if _pending.compiled else 1
            # A divisor leaves no odd last chunk to compile.
            even = (n for n in range(most, most // 3, -1) if count % n == 0)
            chunk = count if count <= most else next(even, most)
        if chunk < count and (done % chunk == 0 or done == count):
            flush()
            if until is not None and done < count and until():
                return
