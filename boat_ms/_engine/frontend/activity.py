"""Records which Python code a function runs, so that a guard knows what it may have read."""

from __future__ import annotations

import builtins
import contextlib
import cProfile
import functools
import sys
import types
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any


class Origin(Enum):
    """Whose code it is."""

    USER = 1
    #: The standard library, which counts as the user's where the user's code calls it.
    STANDARD = 2
    #: Code that reads nothing but its arguments, and the options of Cells and Primitives.
    TRUSTED = 3
    #: Code whose work does not come back to the caller, such as logging.
    SINK = 4


_SINKS = {"importlib", "_frozen_importlib", "logging", "warnings", "tqdm", "asttokens"}
_OURS = ("_engine", "_mindspore", "_support", "func", "utils")
_TRUSTED = ("mindspore.", "numpy.", *(f"boat_ms.{part}." for part in _OURS))
#: Modules whose C functions depend on their arguments alone, but for the exceptions below.
_PURE = {
    *("builtins", "math", "cmath", "itertools", "collections", "re", "types", "unicodedata"),
    *("_abc", "_bisect", "_codecs", "_collections", "_functools", "_heapq", "_json", "_operator"),
    *("_sre", "_string", "_struct", "_typing", "_warnings", "_weakref"),
}
_IMPURE_CALLS = {"open", "input", "eval", "exec", "globals", "fromfile", "__import__"}
_PURE_CALLS = {"_getframe", "exc_info", "intern", "fspath", "get_ident", "text_encoding"}
_PURE_CALLS |= {"getrecursionlimit", "allocate_lock", "acquire", "release", "__enter__", "__exit__"}
_FILE_READERS = {"load", "loadtxt", "genfromtxt", "load_checkpoint"}
_SINK_CALLS = {"print", "write", "flush", "breakpoint"}
_REFLECTION = {name: getattr(builtins, name) for name in ("getattr", "hasattr", "vars")}


@functools.cache
def origin(module: str | None) -> Origin:
    """The origin of the code in the module of this name."""
    dotted = f"{module}."
    top = dotted.partition(".")[0]
    if top in _SINKS:
        return Origin.SINK
    if dotted.startswith(_TRUSTED) and not dotted.startswith("numpy.random."):
        return Origin.TRUSTED
    return Origin.STANDARD if top in sys.stdlib_module_names - {"__main__"} else Origin.USER


def impurity(function: types.BuiltinFunctionType) -> str | None:
    """The name of a C function whose result may change while its arguments do not."""
    name, owner = function.__name__, function.__self__
    module = function.__module__
    if module is None and owner is not None:
        kind = owner if isinstance(owner, type) else type(owner)
        kind = next((base for base in kind.__mro__ if name in vars(base)), kind)
        module = kind.__module__
    pure = module in _PURE or module is None or origin(module) is Origin.TRUSTED
    if name in _PURE_CALLS or (pure and name not in _IMPURE_CALLS):
        return None
    return f"{function.__module__}.{name}" if function.__module__ else function.__qualname__


class Activity:
    """What the user's code did during one call, as this thread's profile hook reports it."""

    def __init__(self) -> None:
        #: Each piece of the user's code that ran, and its globals.
        self.codes: dict[types.CodeType, dict[str, Any]] = {}
        #: Functions that the engine called for the user, such as hooks.
        self.roots: list[Any] = []
        #: The names given to `getattr`, and the objects given to `vars`.
        self.names: set[str] = set()
        self.opened: list[Any] = []
        #: Whether it may have read attributes whose names are not known.
        self.reflective = False
        #: The first call to something that no guard can see into, such as a clock or a file.
        self.impure: str | None = None
        self._followed: set[int] = set()
        # Inside a sink: the frame, and the events in it that end the sink's work.
        self._muted: types.FrameType | None = None
        self._until: tuple[str, ...] = ()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        before = sys.getprofile()
        originals = {name: vars(builtins)[name] for name in _REFLECTION}
        vars(builtins).update({name: self._noting(name) for name in _REFLECTION})
        sys.setprofile(self.event)
        try:
            yield
        finally:
            sys.setprofile(None)
            vars(builtins).update(originals)
            if isinstance(before, cProfile.Profile):
                before.enable()
            elif callable(before):
                sys.setprofile(before)

    @contextlib.contextmanager
    def part(self) -> Iterator[dict[types.CodeType, Any]]:
        """Gives the code that runs in this block."""
        earlier, self.codes = self.codes, {}
        try:
            yield self.codes
        finally:
            self.codes = earlier | self.codes

    def _noting(self, name: str) -> Callable[..., Any]:
        original = _REFLECTION[name]

        def reflect(*args: Any) -> Any:
            caller = sys._getframe(1)
            if not args and name == "vars":
                return caller.f_locals
            if id(caller) in self._followed and args:
                if name == "vars":
                    self.opened.append(args[0])
                else:
                    self.names.update(key for key in args[1:2] if isinstance(key, str))
            return original(*args)

        return reflect

    def event(self, frame: types.FrameType, event: str, function: Any) -> None:
        """The profile hook."""
        if self._muted is not None:
            if frame is self._muted and event in self._until:
                self._muted = None
        elif event == "call":
            self._enter(frame)
        elif event == "return":
            self._followed.discard(id(frame))
        elif event == "c_call" and id(frame) in self._followed:
            self._call(frame, function)

    def _enter(self, frame: types.FrameType) -> None:
        whose = origin(frame.f_globals.get("__name__"))
        called = id(frame.f_back) in self._followed
        if whose is Origin.SINK or frame.f_code.co_name == "__del__":
            self._muted, self._until = frame, ("return",)
        elif whose is Origin.USER or (whose is Origin.STANDARD and called):
            self._followed.add(id(frame))
            self.codes[frame.f_code] = frame.f_globals
        else:
            self._followed.discard(id(frame))
            if called and frame.f_code.co_name in _FILE_READERS:
                self.impure = self.impure or frame.f_code.co_name

    def _call(self, frame: types.FrameType, function: types.BuiltinFunctionType) -> None:
        if function.__name__ in _SINK_CALLS:
            self._muted, self._until = frame, ("c_return", "c_exception")
        elif any(function is known for known in _REFLECTION.values()):
            self.reflective = True  # through a name that was bound before the recording
        elif self.impure is None:
            self.impure = impurity(function)
