"""Checks of the options that users pass, and when to repeat a costly check."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from boat_ms.errors import BoatTypeError, BoatValueError

PERIOD = 200


class WrongKindError(BoatTypeError, BoatValueError):
    """A value of the wrong type, which callers may also catch as a wrong value."""


def count(name: str, value: Any, least: int = 0) -> int:
    """``value`` as a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise WrongKindError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise BoatValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def number(name: str, value: Any, *, positive: bool = False) -> float:
    """``value`` as a finite float that is not negative, or is positive."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise BoatTypeError(f"{name} must be a number, not {value!r}.")
    result = float(value)
    if not math.isfinite(result) or result < 0 or (positive and result == 0):
        bound = "above 0" if positive else "at least 0"
        raise BoatValueError(f"{name} must be finite and {bound}, not {value}.")
    return result


def choice(name: str, value: Any, *allowed: Any) -> Any:
    """``value``, which must be one of ``allowed``."""
    if value not in allowed:
        raise BoatValueError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}.")
    return value


def is_due(uses: int) -> bool:
    """Whether a costly check is to be repeated at this use: early ones, and then every 200th."""
    return uses in (1, 2, 8, 32) or uses % PERIOD == 0
