"""Turns a graph into something that runs. The backends know nothing of each other."""

import functools
import os
import warnings

import mindspore as ms

from boat_ms._engine.backends.base import Backend, Value, as_numpy, as_tensor
from boat_ms._engine.backends.c.backend import C
from boat_ms._engine.backends.c.background import Build
from boat_ms._engine.backends.c.toolchain import CompilerError, Toolchain
from boat_ms._engine.backends.executable import Executable
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.backends.native.backend import Native
from boat_ms.errors import PerformanceWarning

__all__ = ["Backend", "Executable", "Value", "as_numpy", "as_tensor", "default", "warm_up"]


def default(compiled: bool = True) -> Backend:
    """The fastest backend here or, unless ``compiled``, the one that starts soonest."""
    return _without_c(compiled) or _compiling(_command())


def warm_up() -> None:
    """Begin to build the C runtime, so that it is ready when the losses have been traced."""
    if _without_c(True) is None:
        _toolchain(_command())


def _without_c(compiled: bool) -> Backend | None:
    if ms.get_context("device_target") != "CPU":
        return Native(compiled)
    if os.environ.get("BOAT_MS_NATIVE") == "1":
        return Native(compiled, device="GPU")
    return None if compiled and os.environ.get("BOAT_MS_FUSE") != "0" else Interpreter()


def _command() -> str:
    return os.environ.get("CC", "").strip() or "cc"


@functools.cache
def _toolchain(command: str) -> Build[Toolchain]:
    return Build(functools.partial(Toolchain, command))


@functools.cache
def _compiling(command: str) -> Backend:
    try:
        return C(_toolchain(command).result())
    except CompilerError as error:
        warnings.warn(
            f"Steps will run several times more slowly, because C cannot be compiled: {error}\n"
            "Install GCC 9 or later, or Clang, and name it in the environment variable CC if it is "
            "not `cc`. BOAT_MS_FUSE=0 does without one, and without this warning.",
            PerformanceWarning,
            stacklevel=2,
        )
        return Interpreter()
