"""A method's options: checking them, and making them the arguments of a compiled step."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any

from boat_ms.methods._base import Method, Setup


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("boat_ms.methods.")


@functools.cache
def _floats(cls: type) -> frozenset[str]:
    return frozenset(f.name for f in dataclasses.fields(cls) if str(f.type).startswith("float"))


def parts(method: Method) -> list[Method]:
    """The method, and those that it wraps or solves with."""
    inside = (part for part in method.options().values() if isinstance(part, Method))
    return [method, *(each for part in inside for each in parts(part))]


def verify(method: Method, setup: Setup) -> None:
    """Raise unless the options, which may have been assigned since, and the problem suit it."""
    for part in parts(method):
        part._check_options()  # noqa: SLF001
    method.check(setup)


def real_steps(method: Method, steps: int) -> int:
    return method._real_steps(steps)  # noqa: SLF001


def is_traceable(method: Method) -> bool:
    """Whether a step can be compiled whole. A user's method may do anything between its calls."""
    return all(
        is_built_in(type(part)) and not any(hasattr(Method, name) for name in vars(part))
        for part in parts(method)
    )


def split(method: Method, numbers: list[float]) -> Hashable:
    """What fixes a built-in method's graph. Its other options, which may change, go in the list."""
    floats, signature = _floats(type(method)), list[Hashable]()
    for name, value in vars(method).items():
        if name in floats and value:
            numbers.append(float(value))
            value = ...
        signature.append((name, split(value, numbers) if isinstance(value, Method) else value))
    return type(method), *signature


def with_numbers(method: Method, numbers: Iterator[Any]) -> Method:
    """A copy with these in place of the options that `split` lists."""
    result = copy.copy(method)
    for name, value in vars(method).items():
        if isinstance(value, Method):
            setattr(result, name, with_numbers(value, numbers))
        elif name in _floats(type(method)) and value:
            setattr(result, name, next(numbers))
    return result
