"""Pytrees: nestings of tuples, lists, dicts and registered dataclasses. All else is a leaf."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T", bound=type)
Path = tuple[Any, ...]

_FIELDS: dict[type, tuple[str, ...]] = {}


def container(cls: T) -> T:
    """Register a dataclass, so that its fields count as children."""
    _FIELDS[cls] = tuple(field.name for field in dataclasses.fields(cls))
    return cls


def children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    """Each child with its key, or None for a leaf."""
    if isinstance(tree, (tuple, list)):
        return enumerate(tree)
    if isinstance(tree, dict):
        return tree.items()
    names = _FIELDS.get(type(tree))
    return None if names is None else [(name, getattr(tree, name)) for name in names]


def walk(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any, bool]]:
    """Every container and leaf, depth first, with its path and whether it is a leaf."""
    items = children(tree)
    yield path, tree, items is None
    for key, child in items or ():
        yield from walk(child, (*path, key))


def leaves(tree: Any, kind: Any = object) -> list[Any]:
    """The leaves that are instances of ``kind``, in a fixed order."""
    if type(tree) is kind or (items := children(tree)) is None:
        return [tree] if isinstance(tree, kind) else []
    return [leaf for _, child in items for leaf in leaves(child, kind)]


def map(function: Callable[[Any], Any], tree: Any, kind: Any = object) -> Any:
    """A copy with ``function`` applied to each leaf that is a ``kind``, in the same order.

    A container that is itself of the class ``kind`` counts as a leaf.
    """
    if type(tree) is kind or (items := children(tree)) is None:
        return function(tree) if isinstance(tree, kind) else tree
    return _with(tree, {key: map(function, child, kind) for key, child in items})


def _with(tree: Any, mapped: dict[Any, Any]) -> Any:
    """A container like this one, with other children."""
    cls = type(tree)
    if isinstance(tree, (tuple, list)):
        return cls(*mapped.values()) if hasattr(tree, "_fields") else cls(mapped.values())
    if cls is dict:
        return mapped
    if isinstance(tree, dict):
        (result := copy.copy(tree)).update(mapped)
    else:
        vars(result := object.__new__(cls)).update(vars(tree), **mapped)
    return result


def unflatten(like: Any, values: Iterable[Any], kind: Any = object) -> Any:
    """A copy of ``like`` with these values in place of ``leaves(like, kind)``."""
    supply = iter(values)
    return map(lambda _: next(supply), like, kind)


def builder(like: Any, kind: type) -> Callable[[Iterator[Any]], Any]:
    """`unflatten` for many uses, from an iterator: it walks ``like`` once."""
    if type(like) is kind:
        return next
    if (items := children(like)) is None:
        return lambda values: like
    parts = [(key, builder(child, kind)) for key, child in items]
    return lambda values: _with(like, {key: build(values) for key, build in parts})
