"""Notices when a Python value that a trace has frozen changes."""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from mindspore import Tensor, nn

from boat_ms._mindspore import capture

_NUMBERS = (bool, int, float, str, type(None), np.generic)
_NAMESPACES = {"argparse", "types", "builtins", "__main__"}
_LIBRARIES = {"mindspore", "numpy", *sys.stdlib_module_names} - _NAMESPACES
_MOST_SLOTS, _MOST_FOLLOWED, _MOST_ITEMS, _MOST_ARRAY_BYTES, _DEPTH = 10000, 64, 4096, 1 << 22, 8
_GONE = object()


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _mentioned(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _mentioned(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return names


@functools.lru_cache(maxsize=1024)
def _globals(code: types.CodeType) -> set[str]:
    """Not all mentioned names: a script's loop variable often shares one with an attribute."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    names = {step.argval for step in dis.get_instructions(code) if step.opname in loads}
    return names.union(*(_globals(c) for c in code.co_consts if isinstance(c, types.CodeType)))


@functools.cache
def _stock_names(kind: type) -> set[str]:
    """The attributes that the stock part of a Cell class may read when it runs."""
    names = {"training", "mixed_precision_type"}
    for base in kind.__mro__[: kind.__mro__.index(nn.Cell)]:
        for key, method in vars(base).items() if _is_library(base.__module__) else ():
            if key != "__init__" and isinstance(method, types.FunctionType):
                names |= _mentioned(method.__code__)
    return names


def _checksum(array: np.ndarray) -> int:
    sample = array if array.nbytes <= _MOST_ARRAY_BYTES else array.flat[:: array.size // 4096 | 1]
    return zlib.crc32(sample.tobytes())


def _equal(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and isinstance(old, _NUMBERS) and new == old)


def _equal_items(new: Any, old: Any) -> bool:
    return len(new) == len(old) and (all(map(operator.is_, new, old)) or all(map(_equal, new, old)))


class Slot(NamedTuple):
    """One watched value."""

    name: str
    #: The same in every Guard that holds this slot.
    place: Hashable
    read: Callable[[], Any]
    old: Any
    equal: Callable[[Any, Any], bool]


class Guard:
    """The values that a function can reach through its closure, its globals and their attributes.

    It follows only attributes that the code mentions, so an unrelated counter causes no retracing.
    It is a best effort: the periodic self-check covers what it misses.
    """

    def __init__(self, roots: Iterable[Any], cells: Iterable[nn.Cell]) -> None:
        self._slots: list[Slot] = []
        self._seen: set[int] = set()
        self._names = {"construct", "__call__"}
        self._tables: list[tuple[str, Any, int]] = []
        for cell in cells:
            self._visit(type(cell).__name__, cell, 0)
        for root in roots:
            self._visit(getattr(root, "__name__", type(root).__name__), root, 0)
        # Code found later may mention more of a table found earlier.
        done: set[tuple[int, str]] = set()
        while todo := [
            (label, table, key, depth)
            for label, table, depth in self._tables
            for key in sorted(self._names.intersection(table))
            if (id(table), key) not in done
        ]:
            for label, table, key, depth in todo:
                done.add((id(table), key))
                self._entry(f"{label}.{key}", table, key, depth)

    def changed(self) -> list[Slot]:
        """The slots whose values are not what they were."""
        return [
            s for s in self._slots if (new := s.read()) is not s.old and not s.equal(new, s.old)
        ]

    def ignore(self, places: Container[Hashable]) -> None:
        self._slots = [slot for slot in self._slots if slot.place not in places]

    def _note(self, name: str, place: Hashable, read: Callable[[], Any]) -> None:
        if len(self._slots) < _MOST_SLOTS:
            self._slots.append(Slot(name, place, read, read(), _equal))

    def _items(self, name: str, owner: Any, read: Callable[[], Any]) -> None:
        self._slots.append(Slot(name, (id(owner), None), read, tuple(read()), _equal_items))

    def _entry(self, name: str, table: Any, key: Any, depth: int) -> None:
        # A class gives a new proxy of its table each time, so its name stands for it.
        place = name if isinstance(table, types.MappingProxyType) else (id(table), key)
        self._note(name, place, functools.partial(table.get, key, _GONE))
        self._visit(name, table.get(key), depth + 1)

    def _cell(self, cell: nn.Cell, depth: int) -> None:
        name = type(cell).__name__
        tables = capture.members(cell)
        self._items(
            f"a member of {name}", tables[0], lambda: [v for t in tables for v in t.values()]
        )
        for table in tables:
            for member in table.values():
                self._visit(name, member, depth)
        for key in sorted(_stock_names(cell.__class__) & vars(cell).keys()):
            self._entry(f"{name}.{key}", vars(cell), key, depth)
        if not _is_library(type(cell).__module__):
            self._object(name, cell, depth)
        else:
            self._tables.append((name, vars(cell), depth))

    def _object(self, name: str, value: Any, depth: int) -> None:
        if hasattr(value, "__dict__") and not isinstance(value, type):
            self._tables.append((name, vars(value), depth))
            # A new attribute may shadow the class's, or end a default of `getattr`.
            self._note(f"an attribute of {name}", (id(vars(value)), None), vars(value).__len__)
        for kind in value.__mro__ if isinstance(value, type) else type(value).__mro__:
            if _is_library(kind.__module__) or kind is object:
                continue
            for key, member in vars(kind).items():
                if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(kind):
                    read = functools.partial(getattr, value, key, _GONE)
                    self._note(f"{name}.{key}", (id(value), key), read)
                    self._visit(f"{name}.{key}", read(), depth + 1)
            if kind is value or id(kind) not in self._seen:
                self._seen.add(id(kind))
                self._tables.append((kind.__name__, vars(kind), depth))

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, str):
            self._names.add(value)  # it may be given to `getattr`
        if depth > _DEPTH or id(value) in self._seen or isinstance(value, (*_NUMBERS, Tensor)):
            return
        self._seen.add(id(value))
        if isinstance(value, types.FunctionType):
            self._function(value, depth)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._visit("self", getattr(value, "__self__", None), depth)
            self._visit(name, value.__func__, depth)
        elif isinstance(value, functools.partial):
            for part in value.func, value.args, value.keywords:
                self._visit(name, part, depth)
        elif isinstance(value, property):
            self._visit(name, value.fget, depth)
        elif isinstance(value, nn.Cell):
            self._cell(value, depth)
        elif isinstance(value, np.ndarray):
            self._note(name, (id(value), None), functools.partial(_checksum, value))
        elif isinstance(value, dict):
            self._note(name, (id(value), None), value.__len__)
            for key in list(value) if len(value) <= _MOST_ITEMS else ():
                self._entry(f"{name}[{key!r}]", value, key, depth)
        elif isinstance(value, list | tuple | set | deque):
            if len(value) > _MOST_ITEMS:
                self._note(name, (id(value), None), value.__len__)
            elif not isinstance(value, tuple):
                self._items(name, value, lambda: value)
            for i, item in enumerate(value if len(value) <= _MOST_FOLLOWED else ()):
                self._visit(f"{name}[{i}]", item, depth + 1)
        elif isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self._tables.append((name, vars(value), depth + 2))
        elif not _is_library((value if isinstance(value, type) else type(value)).__module__):
            self._object(name, value, depth)

    def _function(self, function: types.FunctionType, depth: int) -> None:
        if _is_library(function.__globals__.get("__name__")):
            self._visit("the loss", getattr(function, "__wrapped__", None), depth)
            return
        self._names |= _mentioned(function.__code__)
        for key in sorted(_globals(function.__code__) & function.__globals__.keys()):
            self._entry(key, function.__globals__, key, depth)
        cells = function.__closure__ or ()
        for key, cell in zip(function.__code__.co_freevars, cells, strict=True):
            self._note(key, (id(cell), None), functools.partial(_contents, cell))
            self._visit(key, _contents(cell), depth + 1)
        for defaults in function.__defaults__, function.__kwdefaults__:
            self._visit("a default argument", defaults, depth)


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _GONE
