"""Compiling generated source with MindSpore's graph compiler."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import linecache
import os
import sys
import tempfile
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mindspore import Tensor, ops
from mindspore._c_expression import MSContext, ms_ctx_param
from mindspore.ops import auto_generate
from mindspore.ops.operations import _grad_ops, nn_ops

from boat_ms._mindspore.releases import _JitExecutor, _pynative_executor

_SERIAL = itertools.count(1)


def kind(name: str) -> Any:
    """The class of the named primitive, which may be one of the gradient kernels."""
    return getattr(
        next(m for m in (ops, auto_generate, nn_ops, _grad_ops) if hasattr(m, name)), name
    )


def primitive(name: str, *attributes: Any) -> Any:
    return kind(name)(*attributes)


def own_arguments(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """A reported operation's arguments, less those that the primitive appends by itself."""
    parameters = inspect.signature(op.__call__).parameters.values()
    variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    return args if variadic else args[: len(parameters)]


def primitive_for(name: str, args: Sequence[Any]) -> Any:
    """The primitive behind an operation that was reported by name only, or None."""
    found = getattr(auto_generate, name, None)
    if not isinstance(found, type):
        return None
    try:
        return found(*args[len(inspect.signature(found.__call__).parameters) - 1 :])
    except (TypeError, ValueError):
        return None


def synchronize() -> None:
    """Wait for queued kernels, and raise what they raised."""
    _pynative_executor.sync()


@contextlib.contextmanager
def blocking() -> Iterator[None]:
    """Finish each eager operation within its call.

    Where each result is needed at once, as in a trace or an exchange among workers, a queue only
    adds waits between threads.
    """
    context, flag = MSContext.get_instance(), ms_ctx_param.pynative_synchronize
    before = context.get_param(flag)
    synchronize()
    context.set_param(flag, True)
    try:
        yield
    finally:
        context.set_param(flag, before)


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="boat_ms_", ignore_cleanup_errors=True)


def scratch_file(name: str) -> Path:
    """A path in a private folder that is removed at exit."""
    path = Path(_folder().name, name)
    path.parent.mkdir(0o700, exist_ok=True)  # a cleaner of temporary files may have been by
    return path


def define(
    arguments: Sequence[str], lines: Sequence[str], objects: Mapping[str, Any]
) -> Callable[..., Any]:
    """A function with this body. The compiler reads source from files, so it gets one."""
    name = f"boat_graph_{os.getpid()}_{next(_SERIAL)}"
    source = f"def {name}({', '.join(arguments)}):\n" + "".join(f"    {s}\n" for s in lines)
    path = scratch_file(f"{name}.py")
    path.write_text(source)
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(objects)
    exec(compile(source, path, "exec"), vars(module))
    function: Callable[..., Any] = vars(module).pop(name)
    weakref.finalize(function, _forget, name, path)
    return function


def _forget(name: str, path: Path) -> None:
    sys.modules.pop(name, None)
    linecache.cache.pop(str(path), None)
    path.unlink(missing_ok=True)


class Graph:
    """``mindspore.jit(function)`` for arguments like these, without its work on every call."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Tensor]) -> None:
        executor = _JitExecutor(function, next(_SERIAL), None, None, None)
        # A Parameter would be compiled in by name instead of staying an argument.
        examples = [Tensor(arg) for arg in args]
        try:
            self._phase = executor.compile(function.__name__, *examples)
        except Exception:
            _pynative_executor.clear_res()
            raise
        self._function = function
        self._executor = executor._graph_executor
        release = weakref.finalize(self, self._executor.del_net_res, None, {self._phase})
        release.atexit = False

    def __call__(self, *args: Tensor) -> Any:
        return self._executor(args, self._phase)


@contextlib.contextmanager
def environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """For a compile that may well fail: keep its log and its dump from the user."""
    sys.stderr.flush()
    saved = os.dup(2)
    with open(os.devnull, "w") as sink, environment("MS_OM_PATH", _folder().name):
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def summary(error: BaseException) -> str:
    """The first line of a framework error, without the C++ stack that follows it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" -")]
    return lines[0][:200] if lines else type(error).__name__
