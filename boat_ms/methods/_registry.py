"""Methods by name."""

from __future__ import annotations

import difflib
from typing import TypeVar

from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods._base import Method
from boat_ms.methods._options import is_built_in

M = TypeVar("M", bound=type[Method])

#: By lower-case name: the name as it was given, and the class.
_METHODS: dict[str, tuple[str, type[Method]]] = {}


def register(cls: M, *, name: str | None = None) -> M:
    """Make a :class:`Method` class known by name, and return it. Use it as a decorator.

    ``OuterOptimizer(..., method="name")`` then builds it with its default options. Letter case
    does not count. A name of your own may be registered again; a built-in one may not.

    Args:
        cls: The class.
        name: By default the class's own.
    """
    if not (isinstance(cls, type) and issubclass(cls, Method)):
        raise BoatTypeError(f"Only a subclass of boat_ms.Method can be registered, not {cls!r}.")
    name = cls.__name__ if name is None else name
    if not isinstance(name, str) or not name:
        raise BoatTypeError(f"A method's name must be a string that is not empty, not {name!r}.")
    held = _METHODS.get(name.lower(), (name, cls))[1]
    if held is not cls and is_built_in(held):
        raise BoatValueError(f"{name!r} is a built-in method. Register yours under another name.")
    _METHODS[name.lower()] = (name, cls)
    return cls


def lookup(name: str) -> type[Method]:
    """The class registered under this name, in any letter case.

    Example:
        >>> from boat_ms import methods
        >>> methods.lookup("bome").__name__
        'VFO'
    """
    if not isinstance(name, str):
        raise BoatTypeError(f"A method's name is a string, not {name!r}.")
    if name.lower() not in _METHODS:
        near = difflib.get_close_matches(name.lower(), _METHODS, 1)
        hint = f" Did you mean {_METHODS[near[0]][0]!r}?" if near else ""
        raise BoatValueError(f"No method is named {name!r}.{hint} There are: {', '.join(names())}.")
    return _METHODS[name.lower()][1]


def names() -> list[str]:
    """Every registered name, with the papers' and BOAT's names for the built-in methods."""
    return [_METHODS[key][0] for key in sorted(_METHODS)]
