"""Compiles a function of Tensors that is no loss, such as one that `boat_ms.func` has made."""

from __future__ import annotations

import functools
import gc
import itertools
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from boat_ms._engine.backends import Value, as_tensor
from boat_ms._engine.frontend import sandbox
from boat_ms._engine.frontend import tracer as tracing
from boat_ms._engine.frontend.batch import copied, take_apart
from boat_ms._engine.frontend.reach import PLAIN
from boat_ms._engine.frontend.trace import Graph, Trace, UserFunction
from boat_ms._engine.ir import random
from boat_ms._engine.ir.graph import INDEX, Node, Program, placeholder
from boat_ms._engine.transforms.launch import launcher
from boat_ms._engine.transforms.traces import Seen, TraceCache
from boat_ms._mindspore import autograd, storage
from boat_ms._support import tree
from boat_ms.errors import BoatError, UnsupportedOperationError

#: The key of a call's random draws; by default the next of the stream.
Key = np.ndarray | None

_MOST_FUNCTIONS = 16
_KEY = placeholder("key", (2,), INDEX)
_recent: OrderedDict[Hashable, _Cached] = OrderedDict()
_streams: dict[int | None, Any] = {}


class Transformed:
    """``rule(fn, *options, *args)``: run as it is inside a trace, and compiled outside one."""

    def __init__(
        self, rule: Callable[..., Any], fn: Any, *options: Any, check: bool = True
    ) -> None:
        self.rule, self.fn, self.options, self.check = rule, fn, options, check
        self._own: _Cached | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracing.current() is not None:
            return self.rule(self.fn, *self.options, *args, **kwargs)
        return self.bind(args, kwargs).results()

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any], key: Key = None) -> Bound:
        if sandbox.is_active() or autograd.is_recording():
            raise UnsupportedOperationError(
                "A function from `boat_ms.func` was called while MindSpore takes an eager gradient "
                '(in `mindspore.grad`, `record_grad` or mode="eager"), which cannot pass through '
                "it. Take the outer gradient with `boat_ms.func` too. If an earlier "
                "`mindspore.grad` failed, it has left its tape open: restart Python."
            )
        return (self._own or self._cached()).bind((args, kwargs), key)

    def _cached(self) -> _Cached:
        """Code often makes the same function anew at each step. It then finds the earlier one."""
        key = identity(self)
        if (cached := _recent.get(key)) is None or identity(cached.source) != key:
            cached = self._own = _recent[key] = _Cached(self)
        _recent.move_to_end(key)
        if len(_recent) > _MOST_FUNCTIONS:
            _recent.popitem(last=False)
        return cached


def identity(value: Any, contents: bool = True, depth: int = 0) -> Hashable:
    """Equal for functions with the same code and, with ``contents``, the same closure."""
    head: Any
    parts: Sequence[Any]
    if isinstance(value, Transformed):
        head, parts = (value.rule, value.check), [value.fn, *value.options]
    elif isinstance(value, types.FunctionType) and depth < 8:
        head = value.__code__, id(value.__globals__)
        parts = [
            *(value.__closure__ or ()),
            value.__defaults__,
            value.__kwdefaults__,
            vars(value) or None,
        ]
        parts = parts * contents
    elif isinstance(value, types.MethodType):
        head, parts = value.__func__, [value.__self__]
    elif isinstance(value, types.CellType):
        head, parts = None, gc.get_referents(value)  # none if it is empty
    elif isinstance(value, tuple):
        head, parts = type(value), value
    else:
        return (type(value).__name__, value) if isinstance(value, PLAIN) else id(value)
    return head, *(identity(part, contents, depth + 1) for part in parts)


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _seen(code: Hashable) -> Seen:
    return Seen()


class _Fixed(str):
    """A float in the arguments that the function needs as a Python number."""


class _Cached:
    """The traces of one function."""

    def __init__(self, source: Transformed) -> None:
        self.source, self._floats_are_data = source, True
        rule, fn, options = source.rule, source.fn, source.options

        def call(batch: Any) -> Any:
            args, kwargs = tree.map(float.fromhex, batch, _Fixed)
            return rule(fn, *options, *args, **kwargs)

        while isinstance(named := source.fn, Transformed):
            source = named
        name = f"function {getattr(named, '__name__', type(named).__name__)}"
        seen = _seen(identity(self.source, contents=False))
        function = UserFunction(call, (), name)
        self._traces = TraceCache(function, check=self.source.check, seen=seen)

    def bind(self, batch: Any, key: Key) -> Bound:
        if not self._floats_are_data:
            return self._bind(tree.map(lambda x: _Fixed(x.hex()), batch, float), key)
        try:
            return self._bind(batch, key)
        except (TypeError, ValueError) as error:
            if isinstance(error, BoatError) or not tree.leaves(batch, float):
                raise
        # Some operations take an option as a float only.
        bound = self._bind(tree.map(lambda x: _Fixed(x.hex()), batch, float), key)
        self._floats_are_data = False
        return bound

    def _bind(self, batch: Any, key: Key) -> Bound:
        f, parts = self._traces.function, take_apart(batch)
        data, cached = parts.tensors(), self._traces.use(parts)
        if key is None and (cached is None or cached.draws):
            key = next_key()
        trace = cached or f.trace_copy(parts, data, np.asarray(key).tolist())[0]
        values = [*data, *trace.captured, *([key] if trace.draws else [])]
        return Bound(trace, values, f.name if self.source.check else None, cached is not None)


def next_key() -> np.ndarray:
    """From a stream that `mindspore.set_seed` chooses."""
    if (seed := ms.get_seed()) not in _streams:
        _streams.clear()
        _streams[seed] = random.key(seed), itertools.count()  # type: ignore[arg-type]
    key, count = _streams[seed]
    found: np.ndarray = random.fold(key, next(count))
    return found


class Bound:
    """A trace, and the values of its inputs in one call."""

    def __init__(
        self, trace: Trace, values: list[Value], check: str | None, compiled: bool
    ) -> None:
        self.trace, self._values, self._check, self._compiled = trace, values, check, compiled

    def results(self) -> Any:
        """Run the function, and move its running statistics."""
        graph = self.trace.graph
        found = self._run(self._values)
        for parameter, value in zip(
            self.trace.statistics, found[len(graph.outputs) :], strict=True
        ):
            storage.write(parameter, value)
        return tree.unflatten(self.trace.result, map(as_tensor, found), Node)

    def keep(self) -> None:
        """Copy the values, so that later runs see them as they are now."""
        self._values = [copied([x])[0] if isinstance(x, Tensor) else x for x in self._values]

    def again(self, first: Sequence[Tensor]) -> Any:
        """The results with these in place of the first Tensors among the arguments."""
        found = self._run([*first, *self._values[len(first) :]])
        return tree.unflatten(self.trace.result, map(as_tensor, found), Node)

    def _run(self, values: Sequence[Value]) -> Sequence[Value]:
        program = _program(self.trace.graph, tuple(self.trace.draws))
        return launcher(program, (0,) * len(values), self._compiled).run(values, self._check)


@functools.lru_cache(maxsize=256)
def _program(graph: Graph, kinds: tuple[random.Draw, ...]) -> Program:
    """The graph, with a key in place of its random draws."""
    program = graph.program([*graph.outputs, *graph.statistics])
    if not kinds:
        return program
    inputs = program.inputs[: -len(kinds)]
    return Program((*inputs, _KEY), program(*inputs, *random.draws(_KEY, kinds=kinds)))
