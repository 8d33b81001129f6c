"""Turns a graph into something that runs. The backends know nothing of each other."""

import contextlib
import functools
import os
import threading
import warnings

import mindspore as ms

from boat_ms._engine.backends.base import Backend, Value, as_numpy, as_tensor
from boat_ms._engine.backends.c.backend import C
from boat_ms._engine.backends.c.toolchain import CompilerError, Toolchain
from boat_ms._engine.backends.executable import Executable
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.backends.native.backend import Native
from boat_ms.errors import PerformanceWarning

__all__ = ["Backend", "Executable", "Value", "as_numpy", "as_tensor", "default", "warm_up"]

_TOOLCHAINS: dict[str, Toolchain] = {}
# A fork must not copy the lock while a thread that it will lack holds it.
_BUILDING = threading.Lock()
if hasattr(os, "register_at_fork"):
    _take, _free = _BUILDING.acquire, _BUILDING.release
    os.register_at_fork(before=_take, after_in_parent=_free, after_in_child=_free)


def default(compiled: bool = True) -> Backend:
    """The fastest backend here or, unless ``compiled``, the one that starts soonest."""
    found = _chosen(compiled)
    return _compiling(found) if isinstance(found, str) else found


def warm_up() -> None:
    """Build the C runtime in the background, while the losses are traced."""

    def build(command: str) -> None:
        with contextlib.suppress(Exception, KeyboardInterrupt):  # `default` will meet it again
            _toolchain(command)

    if isinstance(found := _chosen(True), str) and found not in _TOOLCHAINS:
        threading.Thread(target=build, args=[found]).start()


def _chosen(compiled: bool) -> Backend | str:
    """The backend, or the command of the C compiler."""
    if ms.get_context("device_target") != "CPU":
        return Native(compiled)
    if os.environ.get("BOAT_MS_NATIVE") == "1":
        return Native(compiled, device="GPU")
    if not compiled or os.environ.get("BOAT_MS_FUSE") == "0":
        return Interpreter()
    return os.environ.get("CC", "").strip() or "cc"


def _toolchain(command: str) -> Toolchain:
    with _BUILDING:
        if command not in _TOOLCHAINS:
            _TOOLCHAINS[command] = Toolchain(command)
        return _TOOLCHAINS[command]


@functools.cache
def _compiling(command: str) -> Backend:
    try:
        return C(_toolchain(command))
    except CompilerError as error:
        warnings.warn(
            f"Steps will run several times more slowly, because C cannot be compiled: {error}\n"
            "Install GCC 9 or later, or Clang, and name it in the environment variable CC if it is "
            "not `cc`. BOAT_MS_FUSE=0 does without one, and without this warning.",
            PerformanceWarning,
            stacklevel=2,
        )
        return Interpreter()
