"""Finding and replacing values inside an operation's tuples and lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def map_nested(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """``value`` with ``function`` applied to each ``kind`` in its tuples and lists."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_nested(function, kind, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def collect(kind: type, value: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, kind, value)
    return found
