"""Turns a graph into something that runs. The backends know nothing of each other."""

import mindspore as ms

from boat_ms._engine.backends.base import Backend, Value, as_numpy, as_tensor
from boat_ms._engine.backends.executable import Executable
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.backends.native.backend import Native

__all__ = ["Backend", "Executable", "Value", "as_numpy", "as_tensor", "default"]


def default(compiled: bool = True) -> Backend:
    """The fastest backend here or, unless ``compiled``, the one that starts soonest."""
    if not compiled and ms.get_context("device_target") == "CPU":
        return Interpreter()
    return Native(compiled)
