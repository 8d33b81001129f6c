"""Checks of the arguments that callbacks are built with."""

from typing import Any

from boat_ms._support import checks
from boat_ms.errors import BoatTypeError

__all__ = ["check_callable", "check_choice", "check_count"]


def check_count(owner: object, name: str, value: Any) -> int:
    """Return ``value`` as an int of at least 1."""
    return checks.count(f"{type(owner).__name__}: {name}", value, 1)


def check_choice(owner: object, name: str, value: Any, *choices: str) -> str:
    """Return ``value``, which must be one of ``choices``."""
    return str(checks.choice(f"{type(owner).__name__}: {name}", value, *choices))


def check_callable(owner: object, name: str, value: Any) -> None:
    """Refuse a ``value`` that cannot be called."""
    if not callable(value):
        raise BoatTypeError(f"{type(owner).__name__}: {name} must be a function, not {value!r}.")
