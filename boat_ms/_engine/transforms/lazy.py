"""Lazy arrays. Work on them is recorded, and runs as one compiled graph when a value is read.

Code that uses them is ordinary Python, with loops and branches. Graphs are cached by the sequence
of operations; Python numbers are inputs, so changing one compiles nothing. Under ``jit`` the same
code runs once, on nodes in place of arrays.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from mindspore import Tensor

from boat_ms._engine.backends import Value, as_numpy, as_tensor
from boat_ms._engine.frontend.batch import to_host
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import FLOAT, Kind, Node, Program, Shape, ordered, placeholder
from boat_ms._engine.ir.operators import OPERATORS, Operators
from boat_ms._engine.transforms.launch import Launcher, launcher
from boat_ms._mindspore import dtypes
from boat_ms.errors import BoatRuntimeError, BoatTypeError


class Array(Operators, abc.ABC):
    """A vector or a number in a method: ``+ - * / **`` and comparisons work as in NumPy.

    ``float(a)``, ``bool(a)`` and ``a.numpy()`` run all pending work, so use them sparingly. Under
    :class:`~boat_ms.Tasks` an array may hold one value per task; its ``shape`` is that of one.
    """

    __slots__ = ()

    @property
    @abc.abstractmethod
    def shape(self) -> Shape:
        """The shape for one task."""

    @abc.abstractmethod
    def tensor(self) -> Tensor:
        """The value on the device, with a leading task axis if it differs among tasks."""

    @abc.abstractmethod
    def numpy(self) -> np.ndarray:
        """A copy of the value on the host, shaped like ``tensor()``."""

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


class Lazy(Array):
    """An array with the engine's bookkeeping. It has a ``buffer``, or a pending ``slot``."""

    __slots__ = ("__weakref__", "buffer", "kind", "slot", "tasks")

    def __init__(self, kind: Kind, buffer: Value = None, tasks: int = 0) -> None:
        self.kind, self.buffer, self.tasks = kind, buffer, tasks
        self.slot: int | None = None

    @property
    def shape(self) -> Shape:
        return self.kind[0]

    def value(self) -> Value:
        if self.buffer is None:
            flush()
        if self.buffer is None:
            raise BoatRuntimeError("This array was lost when an earlier step failed. Step again.")
        return self.buffer

    def tensor(self) -> Tensor:
        self.buffer = as_tensor(self.value())
        return self.buffer

    def numpy(self) -> np.ndarray:
        return np.array(as_numpy(self.value()))

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, {'pending' if self.buffer is None else 'ready'})"


def array(value: Any) -> Any:
    """An array from a number, NumPy array or Tensor. A Tensor is not copied."""
    kind = type(value)
    if kind is Lazy or kind is Node:
        return value
    if kind is np.ndarray and value.dtype is FLOAT:
        host = value.copy()
    elif isinstance(value, Tensor):
        return Lazy((value.shape, dtypes.to_numpy(value.dtype)), value)
    else:
        host = to_host(value)
    return p.constant(host) if _pending.tracing else Lazy((host.shape, host.dtype), host)


def per_task(rows: Value) -> Lazy:
    """An array whose value for each task is one row of a Tensor or NumPy array."""
    dtype = rows.dtype if isinstance(rows, np.ndarray) else dtypes.to_numpy(rows.dtype)
    return Lazy((rows.shape[1:], dtype), rows, rows.shape[0])


class _Stage(NamedTuple):
    program: Program
    kinds: tuple[Kind, ...]
    single: bool
    cost: int


@functools.lru_cache(maxsize=2048)
def _stage(
    function: Callable[..., Any], options: tuple[tuple[str, Hashable], ...], kinds: tuple[Kind, ...]
) -> _Stage:
    inputs = tuple(placeholder(("stage", i), *kind) for i, kind in enumerate(kinds))
    with tracing():
        result = function(*inputs, **dict(options))
    outputs = (result,) if isinstance(result, Node) else tuple(result)
    cost = max(len(ordered(outputs)) - len(inputs), 1)
    kinds = tuple(node.kind for node in outputs)
    return _Stage(Program(inputs, outputs), kinds, isinstance(result, Node), cost)


class _Pending(threading.local):
    """The work recorded since the last flush. Slots count results from 0, and leaves from -1."""

    def __init__(self) -> None:
        self.compiled, self.chunked, self.tracing = True, True, False
        self.check: str | None = None
        self.clear()

    def clear(self) -> None:
        self.calls: list[tuple[Program, tuple[int, ...]]] = []
        self.results: list[weakref.ref[Lazy]] = []
        self.leaves: list[Lazy] = []
        # By id, holding the object so that the id stays its own.
        self.seen: dict[int, tuple[Any, int]] = {}
        self.cost = 0

    def slot(self, value: Any) -> int:
        if isinstance(value, Lazy) and value.slot is not None:
            return value.slot
        if isinstance(value, np.ndarray):  # it may be overwritten before its next use
            value = array(value)
        if id(value) not in self.seen:
            leaf = array(value)
            leaf.value()
            self.leaves.append(leaf)
            self.seen[id(value)] = (value, -len(self.leaves))
        return self.seen[id(value)][1]


_pending = _Pending()


def is_tracing() -> bool:
    return _pending.tracing


@contextlib.contextmanager
def tracing(on: bool = True) -> Iterator[None]:
    """A block in which arrays are nodes, and numbers become constants."""
    before, _pending.tracing = _pending.tracing, on
    try:
        yield
    finally:
        _pending.tracing = before


def apply(function: Callable[..., Any], *args: Any, **options: Hashable) -> Any:
    """Record ``function(*args, **options)``, a pure function from graph nodes to nodes.

    The function is called once for each set of shapes and options.
    """
    pending = _pending
    if pending.tracing:
        nodes = [array(arg) for arg in args]
        stage = _stage(function, tuple(options.items()), tuple(node.kind for node in nodes))
        results: Any = stage.program(*nodes)
        return results[0] if stage.single else results
    slots = tuple([pending.slot(arg) for arg in args])
    kinds = [
        (arg if slot >= 0 else pending.leaves[-1 - slot]).kind
        for arg, slot in zip(args, slots, strict=True)
    ]
    stage = _stage(function, tuple(options.items()), tuple(kinds))
    pending.calls.append((stage.program, slots))
    pending.cost += stage.cost
    results = tuple([Lazy(kind) for kind in stage.kinds])
    for result in results:
        result.slot = len(pending.results)
        pending.results.append(weakref.ref(result))
    return results[0] if stage.single else results


@functools.lru_cache(maxsize=256)
def _program(
    calls: tuple[tuple[Program, tuple[int, ...]], ...],
    kinds: tuple[Kind, ...],
    wanted: tuple[int, ...],
) -> Program:
    inputs = tuple(placeholder(("leaf", i), *kind) for i, kind in enumerate(kinds))
    values: list[Node] = []
    for program, slots in calls:
        values += program(*(values[s] if s >= 0 else inputs[-1 - s] for s in slots))
    return Program(inputs, tuple(values[slot] for slot in wanted))


def _take() -> dict[int, Lazy]:
    """Detach the results that somebody still holds from the pending work."""
    held = {slot: a for slot, ref in enumerate(_pending.results) if (a := ref()) is not None}
    for result in held.values():
        result.slot = None
    _pending.clear()
    return held


def flush() -> None:
    """Compute every pending array that is still referred to."""
    if not _pending.calls or _pending.tracing:
        return
    calls, leaves = tuple(_pending.calls), _pending.leaves
    if held := _take():
        program = _program(calls, tuple([leaf.kind for leaf in leaves]), tuple(held))
        tasks = tuple([leaf.tasks for leaf in leaves])
        launch(launcher(program, tasks, _pending.compiled), leaves, list(held.values()))


def launch(run: Launcher, args: Sequence[Lazy], results: Sequence[Lazy]) -> None:
    """Give the results their values."""
    buffers = run.run([arg.value() for arg in args], _pending.check)
    for result, buffer, count in zip(results, buffers, run.tasks, strict=True):
        result.buffer, result.tasks = buffer, count


@contextlib.contextmanager
def session(*, compiled: bool, check: str | None = None) -> Iterator[None]:
    """A stretch of work that is compiled or interpreted, and is dropped if it fails.

    ``check`` turns on the self-check of each new executable, and names the work in its errors.
    """
    flush()
    before = _pending.compiled, _pending.chunked, _pending.check
    _pending.compiled, _pending.chunked, _pending.check = compiled, compiled, check
    try:
        yield
        flush()
    except BaseException:
        _take()
        raise
    finally:
        _pending.compiled, _pending.chunked, _pending.check = before


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """A block whose work shares no graph with what comes before or after it."""
    flush()
    yield
    flush()


def is_compiling() -> bool:
    return _pending.compiled


def interpret() -> None:
    """Compile nothing more in this session, because its graphs would never be used again."""
    _pending.compiled = _pending.chunked = False


def iterate_singly() -> None:
    """In this session, compile one iteration of a loop rather than a chunk, which is quicker."""
    _pending.chunked = False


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
    if count > (_CHUNK_STEPS if _pending.chunked else 1):
        flush()  # so that the first chunk is like all the others
    chunk, before = count, _pending.cost
    for done, index in enumerate(indices, 1):
        yield index
        if done == 1:
            cost = _pending.cost - before
            most = min(_CHUNK_STEPS, _CHUNK_COST // cost) if cost > 0 else _CHUNK_STEPS
            most = max(most, 1) if _pending.chunked else 1
            # A divisor leaves no odd last chunk to compile.
            even = (n for n in range(most, most // 3, -1) if count % n == 0)
            chunk = count if count <= most else next(even, most)
        if chunk < count and (done % chunk == 0 or done == count):
            flush()
            if until is not None and done < count and until():
                return
