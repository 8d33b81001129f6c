"""Finds every Python value that the code of a traced function can have read.

From the function and the globals that its code loads, it follows closures, containers and the
attributes that this code names. So an unrelated counter on the same object is left out.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import io
import numbers
import operator
import re
import sys
import threading
import types
import weakref
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from boat_ms._engine.frontend.activity import Activity, Origin, impurity, origin
from boat_ms._mindspore import capture

#: Values that never change, and are told apart by equality.
PLAIN = (str, bytes, type(None), numbers.Number, np.generic)
#: What is read where there is no value.
ABSENT = object()
_STATELESS = (
    *(*PLAIN, range, type(...), np.dtype, np.ufunc, re.Pattern, io.IOBase, types.CodeType),
    *(type(threading.Lock()), type(threading.RLock()), types.GenericAlias, types.UnionType),
    operator.itemgetter,
)
_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple, deque, set, frozenset)
_TRANSPARENT = (object, type, types.SimpleNamespace, functools.partial, property, *_CONTAINERS)
_GETTERS = (operator.attrgetter, operator.methodcaller)
_REFLECTIVE = {"__dict__", "__getattribute__", "__reduce_ex__", "attrgetter", "methodcaller"}
_FOLLOWED = (Origin.USER, Origin.STANDARD)
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_MEMOIZED = type(functools.cache(len))
# Beyond these, comparing costs about as much as tracing again.
_MOST_SLOTS, _MOST_ARRAY_BYTES = 100_000, 1 << 24


class Slot(NamedTuple):
    """One value, as ``read(*args)``."""

    name: str
    read: Callable[..., Any]
    args: tuple[Any, ...]
    #: Whether it is a stored object, and not a summary such as a length.
    stored: bool

    @property
    def place(self) -> Hashable:
        """The same in every search, for as long as the slot is kept."""
        return self.read, id(self.args[0]), self.args[1:2]


class _Reads(NamedTuple):
    attributes: frozenset[str]
    globals: frozenset[str]
    modules: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _reads(code: types.CodeType) -> _Reads:
    named: dict[str, set[str]] = defaultdict(set)
    for step in dis.get_instructions(code):
        named[step.opname].add(step.argval if isinstance(step.argval, str) else "")
    loads = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"
    attributes = {code.co_name}.union(*(named[op] for op in loads))
    if "MATCH_CLASS" in named:
        attributes.add("__dict__")
    if code.co_name == "__getattribute__":  # it passes on a name that its caller has named
        attributes.remove(code.co_name)
    names = named["LOAD_GLOBAL"] | named["LOAD_NAME"]
    return _Reads(frozenset(attributes), frozenset(names), frozenset(named["IMPORT_NAME"]))


def _nested(code: types.CodeType) -> list[types.CodeType]:
    inner = [c for c in code.co_consts if isinstance(c, types.CodeType)]
    return [*inner, *(deeper for c in inner for deeper in _nested(c))]


@functools.cache
def _options(kind: type) -> frozenset[str]:
    """The attributes that the stock part of a Cell class may read when it runs."""
    names = {"training", "mixed_precision_type"}
    for base in kind.__mro__[: kind.__mro__.index(nn.Cell)]:
        for key, method in vars(base).items() if _is_trusted(base) else ():
            method = getattr(method, "fget", method)
            if key != "__init__" and isinstance(method, types.FunctionType):
                for code in method.__code__, *_nested(method.__code__):
                    names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
    return frozenset(names)


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """The attributes that every Cell has."""
    return frozenset(vars(nn.Cell()))


def _is_trusted(kind: type) -> bool:
    return origin(kind.__module__) is Origin.TRUSTED


def _is_opaque(kind: type) -> bool:
    """Whether instances keep state in C, where no attribute shows it."""
    # A descriptor's state is in the objects that it serves.
    if any(map(_is_trusted, kind.__mro__)) or hasattr(kind, "__get__"):
        return False
    native = (types.WrapperDescriptorType, types.MethodDescriptorType)
    return any(
        isinstance(member, native) and member.__objclass__ is base
        for base in kind.__mro__
        if base not in _TRANSPARENT and base.__module__ != "typing"
        for member in vars(base).values()
    )


def _checksum(array: np.ndarray) -> Hashable:
    return array.shape, array.dtype, zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)


def _memory(function: Any) -> Hashable:
    return frozenset(map(id, gc.get_referents(function)))


def _class_entry(kind: type, key: str) -> Any:
    return vars(kind).get(key, ABSENT)


class Reach:
    """The slots that a run can have read. ``blind`` says why they may not be all."""

    def __init__(
        self, roots: Iterable[Any], activity: Activity, inputs: Iterable[Tensor] = ()
    ) -> None:
        self.slots: list[Slot] = []
        self.cells: list[nn.Cell] = []
        self.blind = activity.impure and f"it calls {activity.impure}"
        self._ran, self._found = activity.codes, set[types.CodeType]()
        self._names = set(activity.names).union(*(_reads(code).attributes for code in self._ran))
        self._reflective = activity.reflective or not _REFLECTIVE.isdisjoint(self._names)
        self._opened = set(map(id, activity.opened))
        # By id, holding each so that the id stays its own.
        self._seen: dict[int, Any] = {}
        self._queue = deque((getattr(x, "__name__", type(x).__name__), x) for x in roots)
        self._queue += (("a hook", root) for root in activity.roots)
        self._queue += (("a Tensor that it reads", tensor) for tensor in inputs)
        self._array_bytes = 0
        for code, table in self._ran.items():
            for key in sorted(_reads(code).globals & table.keys()):
                self._entry(key, table, key)
            for key in _reads(code).modules:
                parts = key.split(".")
                self._queue += ((name, sys.modules.get(name)) for name in (key, parts[0]))
        self._search()
        # A closure may be out of reach, such as one that was patched into a library.
        made = {inner for code in self._ran for inner in _nested(code)}
        missed = [
            code
            for code in self._ran.keys() - self._found - made
            if set(code.co_freevars) - {"__class__"}
            and origin(self._ran[code].get("__name__")) is Origin.USER
        ]
        for owner in gc.get_referrers(*missed) if missed else ():
            if isinstance(owner, types.FunctionType):
                self._queue.append((owner.__name__, owner))
        self._search()

    def _search(self) -> None:
        while self._queue:
            self._visit(*self._queue.popleft())

    def _give_up(self, reason: str) -> None:
        self.blind = self.blind or reason

    def _stored(self, name: str, read: Callable[..., Any], *args: Any) -> None:
        self.slots.append(Slot(name, read, args, True))
        if not isinstance(value := read(*args), PLAIN):
            self._queue.append((name, value))

    def _summary(self, name: str, read: Callable[[Any], Any], value: Any) -> None:
        self.slots.append(Slot(name, read, (value,), False))

    def _entry(self, name: str, table: dict[Any, Any], key: Any) -> None:
        self._stored(name, dict.get, table, key, ABSENT)

    def _attributes(self, name: str, value: Any, *keys: str) -> None:
        for key in keys:
            self._stored(name, getattr, value, key, ABSENT)

    def _visit(self, name: str, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, _STATELESS) or value is ABSENT:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            self._function(name, value)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._queue += (("self", getattr(value, "__self__", None)), (name, value.__func__))
        elif isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
            if not isinstance(value.__self__, types.ModuleType | type):
                self._queue.append((name, value.__self__))
        elif isinstance(value, types.ModuleType):
            if origin(value.__name__) in _FOLLOWED:
                self._table(name, value, self._names)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, np.ndarray):
            self._array(name, value)
        elif isinstance(value, weakref.ref):
            self._stored(name, weakref.ref.__call__, value)
        elif isinstance(value, _MEMOIZED | types.MappingProxyType):
            self._summary(name, _memory, value)
            self._queue += ((name, part) for part in gc.get_referents(value))
        elif origin(type(value).__module__) is not Origin.SINK:
            self._contents(name, value)
            self._instance(name, value)

    def _function(self, name: str, function: types.FunctionType) -> None:
        code = function.__code__
        if code not in self._ran and origin(function.__globals__.get("__name__")) is Origin.USER:
            return
        self._found.add(code)
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty one cannot have been read
                self._stored(key, getattr, cell, "cell_contents")
        if code in self._ran:
            self._attributes(f"a default of {name}", function, "__defaults__", "__kwdefaults__")
            self._table(name, function, self._names)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base.__flags__ & _IMMUTABLE or origin(base.__module__) not in _FOLLOWED:
                continue
            if base is not kind:
                self._queue.append((base.__name__, base))
                continue
            self._summary(f"an attribute of {kind.__name__}", len, vars(kind))
            for key, member in vars(kind).items():
                ran = getattr(member, "__code__", None) in self._ran if callable(member) else False
                if ran or key in self._names or (self._reflective and not key.startswith("__")):
                    self._stored(f"{kind.__name__}.{key}", _class_entry, kind, key)
            self._queue.append((kind.__name__, type(kind)))

    def _array(self, name: str, array: np.ndarray) -> None:
        self._array_bytes += array.nbytes
        if array.dtype.hasobject or self._array_bytes > _MOST_ARRAY_BYTES:
            self._give_up(f"the array {name} is too large to compare, or holds objects")
        else:
            self._summary(name, _checksum, array)

    def _contents(self, name: str, value: Any) -> None:
        if isinstance(value, functools.partial):
            self._queue += ((name, part) for part in (value.func, value.args, value.keywords))
            if isinstance(value.func, types.BuiltinFunctionType) and impurity(value.func):
                self._give_up(f"it calls {impurity(value.func)}")
        elif isinstance(value, property):
            self._queue.append((name, value.fget))
        if not isinstance(value, _CONTAINERS):
            return
        # The base class's own methods, which a subclass may have replaced.
        base: Any = next(kind for kind in type(value).__mro__ if kind in _CONTAINERS)
        if base.__len__(value) + len(self.slots) > _MOST_SLOTS:
            self._give_up(f"{name} has too many items to compare")
        elif isinstance(value, tuple | frozenset):
            self._queue += ((f"{name}[{i}]", x) for i, x in enumerate(base.__iter__(value)))
        elif isinstance(value, dict | set):
            self._summary(name, list, value if isinstance(value, set) else base.keys(value))
            for key in base.__iter__(value):
                self._queue.append((name, key))
                if isinstance(value, dict):
                    self._entry(f"{name}[{key!r}]" if isinstance(key, PLAIN) else name, value, key)
        else:
            self._summary(name, base.__len__, value)
            for i in range(base.__len__(value)):
                self._stored(f"{name}[{i}]", base.__getitem__, value, i)

    def _instance(self, name: str, value: Any) -> None:
        kind, names = type(value), self._names
        if kind in _CONTAINERS:
            return
        if isinstance(value, Tensor):
            self._summary(f"the shape or type of {name}", capture.KIND, value)
            self._summary(f"a hook on {name}", capture.hooks, value)
            if isinstance(value, Parameter) and not names.isdisjoint(capture.TRAINABLE_NAMES):
                self._summary(f"{name}.requires_grad", capture.TRAINABLE, value)
        elif isinstance(value, nn.Cell):
            name, names = self._cell(value), names | _options(value.__class__)
        elif isinstance(value, ops.Primitive):
            names = names | value.attrs.keys()
        elif _is_trusted(kind) and callable(value):  # a wrapper, such as a transform
            held = getattr(value, "__dict__", {}).items()
            names = names | {key for key, x in held if callable(x) or isinstance(x, tuple)}
        elif isinstance(value, _GETTERS) and not self._reflective:
            self._give_up(f"{name} reads attributes by their names")
        elif _is_opaque(kind) and not isinstance(value, _GETTERS):
            self._give_up(f"{name} is a {kind.__name__}, whose state cannot be compared")
        for base in kind.__mro__:
            for key, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, types.MemberDescriptorType):
                    self._attributes(f"{name}.{key}", value, key)
        self._table(name, value, names)
        if not isinstance(value, Tensor):
            self._queue.append((name, kind))

    def _cell(self, cell: nn.Cell) -> str:
        self.cells.append(cell)
        name = type(cell).__name__
        for table in capture.members(cell):
            self._summary(f"a member of {name}", len, table)
            for key in table:
                self._entry(f"{name}.{key}", table, key)
        return name

    def _table(self, name: str, value: Any, names: set[str]) -> None:
        """The attributes in an object's ``__dict__``."""
        try:
            table: Mapping[str, Any] = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        keys = table.keys() & names
        stock = _is_trusted(type(value)) or isinstance(value, Tensor)
        if id(value) in self._opened or (
            self._reflective and not stock and not isinstance(value, types.ModuleType)
        ):
            keys = table.keys() - (_bookkeeping() - names if isinstance(value, nn.Cell) else ())
        if not stock:  # a new attribute may shadow the class's, or end a default of `getattr`
            self._summary(f"an attribute of {name}", len, table)
        for key in sorted(keys - {"__builtins__"}):
            self._entry(f"{name}.{key}", table, key)  # type: ignore[arg-type]
