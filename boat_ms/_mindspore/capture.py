"""Observing every operation that eager MindSpore code runs."""

from __future__ import annotations

import contextlib
import operator
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mindspore import Tensor, ops
from mindspore._c_expression import TraceRecorder
from mindspore.common.recompute import _RecomputeCell
from mindspore.ops.operations._inner_ops import CellBackwardHook

from boat_ms._mindspore import compiler
from boat_ms._mindspore.releases import (
    END_GRAPH_OPTIONS,
    JitContext,
    _pynative_executor,
    jit_context,
    set_jit_context,
)

#: ``observe(name, primitive or None, arguments, result)``, called after each operation has run.
Observer = Callable[[str, Any, tuple[Any, ...], Any], None]

#: The Tensor methods through which values reach the host. The others all call one of these.
HOST_READS = ("asnumpy", "item", "_item", "tolist")

#: Operations that give back their argument, and call a function in the backward pass.
GRADIENT_HOOKS = (CellBackwardHook, ops.HookBackward, ops.InsertGradientOf)

#: These read a Tensor without a Python call: its hooks, shape and type, and ``requires_grad``.
hooks = Tensor.hooks
KIND = operator.attrgetter("shape", "dtype")
TRAINABLE = operator.attrgetter("_param_info.requires_grad")
#: The attributes through which code learns whether a Parameter is trainable.
TRAINABLE_NAMES = ("requires_grad", "trainable_params", "untrainable_params")

_NOWHERE = ([__file__], [1])
_ABSENT = object()


class _Thread(threading.local):
    #: How many `suspended` blocks it is in. Patches hold only at the level where they were made.
    level = 0


_thread = _Thread()


class Current(threading.local):
    """A value for the length of a block, which other threads and `suspended` blocks do not see."""

    _held: tuple[int, Any] = (0, None)

    def get(self) -> Any:
        level, value = self._held
        return value if level == _thread.level else None

    @contextlib.contextmanager
    def set(self, value: Any) -> Iterator[None]:
        before, self._held = self._held, (_thread.level, value)
        try:
            yield
        finally:
            self._held = before


class _Context(JitContext):
    """MindSpore has one context for all threads. This one is false in all but the observed one."""

    def __init__(self, observe: Observer | None) -> None:
        super().__init__()
        self.observe: Any = observe
        self._place = observe and (threading.get_ident(), _thread.level)
        self._last: tuple[Any, Any] = (None, None)

    def __bool__(self) -> bool:
        return (threading.get_ident(), _thread.level) == self._place

    def run_op(self, prim: Any, prim_res: Any, *args: Any) -> Any:
        # Many primitives report twice, from C++ and then from Python.
        repeated = self._last[0] is prim and self._last[1] is prim_res
        if not repeated and self:
            self.observe(prim.name, prim, args, prim_res)
            self._last = (prim, prim_res)
        return prim_res

    def prepare_op(self, prim_name: str, prim_res: Any, *args: Any) -> Any:
        if self:
            self.observe(prim_name, None, args, prim_res)
        # No arguments: MindSpore's own recorder must learn nothing that it could trip over.
        return (prim_res, *_NOWHERE, ())

    def pass_trace_node(self, origin_obj: Any, new_obj: Any) -> None:
        pass

    def is_nested(self) -> bool:
        return False


@contextlib.contextmanager
def observing(observe: Observer) -> Iterator[None]:
    """Report operations to ``observe``.

    Those written in C++ report only while MindSpore's recorder is on, so it records an empty graph.
    """
    recorder, dummy = TraceRecorder.get_instance(), Tensor([0.0])
    enclosing = jit_context()
    nested = isinstance(enclosing, _Context) and enclosing.observe is not None
    if not nested:
        # Other threads report as soon as the recorder is on, and a little after: never to None.
        set_jit_context(_Context(None))
        recorder.begin_graph("boat_ms", "boat_ms.empty", *_NOWHERE, dummy)
    set_jit_context(_Context(observe))
    try:
        yield
    finally:
        set_jit_context(enclosing if nested else _Context(None))
        if not nested:
            recorder.end_graph(*_NOWHERE, *END_GRAPH_OPTIONS, dummy)


@contextlib.contextmanager
def patched(patches: Mapping[tuple[type, str], Callable[..., Any]]) -> Iterator[None]:
    """Replace methods, for this thread, by ``patch(original, self, *args, **kwargs)``."""
    thread, level = threading.get_ident(), _thread.level

    def wrap(original: Any, patch: Callable[..., Any]) -> Any:
        if isinstance(original, property):
            return property(wrap(original.fget, patch))
        if isinstance(original, types.GetSetDescriptorType):
            return property(wrap(original.__get__, patch), original.__set__)

        def method(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread or _thread.level != level:
                return original(*args, **kwargs)
            return patch(original, *args, **kwargs)

        method.__wrapped__ = original  # type: ignore[attr-defined]  # for its signature
        return method

    # There are hundreds of patches, for every call of a loss, so this avoids `inspect`.
    done = []
    try:
        for (owner, name), patch in patches.items():
            found = before = vars(owner).get(name, _ABSENT)
            if before is _ABSENT:
                found = next(vars(base)[name] for base in owner.__mro__ if name in vars(base))
            method = wrap(getattr(owner, name), patch)
            setattr(owner, name, staticmethod(method) if type(found) is staticmethod else method)
            done.append((owner, name, before))
        yield
    finally:
        for owner, name, before in reversed(done):
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """A block that runs as it would outside any trace: unobserved and unpatched."""
    _thread.level += 1
    try:
        with compiler.environment("MS_JIT", "1"):
            yield
    finally:
        _thread.level -= 1


def stand_in(parameter: Any, value: Tensor) -> Tensor:
    """A copy of a Tensor with what a Cell asks of its Parameters."""
    copy = ops.deepcopy(value)
    vars(copy).update(inited_param=None, name=parameter.name, requires_grad=parameter.requires_grad)
    return copy


def parameter_tables(cell: Any) -> list[dict[str, Any]]:
    """The live tables in which a Cell holds Parameters, alone or in containers."""
    return [cell._params, cell._params_list, vars(cell)]


def members(cell: Any) -> list[dict[Any, Any]]:
    """The live tables of a Cell's own children, Parameters, buffers and hooks."""
    hooks = cell._forward_pre_hook, cell._forward_hook, cell._backward_pre_hook, cell._backward_hook
    return [cell._cells, cell._params, cell._buffers, *hooks]


def backward_hooks(cell: Any) -> tuple[list[Any], list[Any]]:
    """A Cell's hooks on the gradients of its results, and on those of its arguments."""
    return list(cell._backward_pre_hook.values()), list(cell._backward_hook.values())


def gradients_on() -> bool:
    """False inside a no-grad block."""
    return bool(_pynative_executor.enable_grad())


def asks_to_recompute(cell: Any) -> bool:
    """Whether ``Cell.recompute`` was called on it."""
    return cell._recompute_cell is not None


def recomputed(cell: Any) -> Callable[..., Any] | None:
    """What a Cell that only recomputes another in the backward pass stands for, else None."""
    if not isinstance(cell, _RecomputeCell):
        return None
    # After `Cell.recompute`, it is called from within the Cell that it wraps.
    inside = getattr(cell.net, "_recompute_cell", None) is cell
    block: Callable[..., Any] = cell.net.construct if inside else cell.net
    return block
