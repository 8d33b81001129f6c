"""What BOAT's built-in operations have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from boat_ms._compat import keys

_Item = TypeVar("_Item")


class Builtin:
    """An operation that holds its sub-dict's settings as attributes, and no mathematics.

    A setting that is assigned between steps takes effect at the next.
    """

    def _configure(self, config: Mapping[str, Any]) -> None:
        vars(self).update(keys.section(config, _section(self)))


def name_of(operation: Any) -> str:
    """The built-in operation that an object or a class is or derives from, or else ""."""
    cls = operation if isinstance(operation, type) else type(operation)
    own = (base for base in cls.__mro__ if base.__module__.startswith("boat_ms."))
    return next((base.__name__ for base in own if issubclass(base, Builtin)), "")


def settings_of(operation: Builtin) -> dict[str, Any]:
    """Its settings as they are now, checked."""
    section = _section(operation)
    now = {key: getattr(operation, key) for key in keys.SECTIONS.get(section, ())}
    return keys.section({section: now}, section)


def _section(operation: Builtin) -> str:
    name = name_of(operation)
    return "CG" if name == "NS" else name


def in_order(items: Iterable[_Item], groups: list[list[str]]) -> list[_Item]:
    """Operations, or their classes, as the groups list them. The rest come last."""
    places = {name: i for i, name in enumerate(name for group in groups for name in group)}
    return sorted(items, key=lambda item: places.get(name_of(item), len(places)))
