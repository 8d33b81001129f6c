"""Readers for the values of a configuration. Each error names the key and what is allowed."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from boat_ms._support.checks import WrongKindError
from boat_ms.errors import BoatAssertionError, BoatValueError

#: Takes the key's label and its value, and gives the value in its plain form.
Reader = Callable[[str, Any], Any]

_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


class StatusError(BoatAssertionError, BoatValueError):
    """Settings that do not go together. BOAT's programs expect an ``AssertionError``."""


def wrong(key: str, value: Any, allowed: str) -> BoatValueError:
    shown = repr(value)
    shown = shown if len(shown) <= 80 else f"a {type(value).__name__}"
    return WrongKindError(f"{key} must be {allowed}, not {shown}.")


def nearest(word: Any, known: Iterable[str]) -> str:
    """A sentence that suggests the closest of ``known``, or nothing."""
    folded = {name.lower(): name for name in known}
    found = difflib.get_close_matches(str(word).strip().lower(), folded, n=1)
    return f" Did you mean {folded[found[0]]!r}?" if found else ""


def _finite(value: Any) -> float | None:
    if isinstance(value, str) and _DECIMAL.fullmatch(value.strip()):
        value = float(value)  # a number in quotes
    if isinstance(value, bool) or not isinstance(value, Real):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None


def _ranged(allowed: str, accept: Callable[[float], bool], kind: type = float) -> Reader:
    def read(key: str, value: Any) -> Any:
        number = _finite(value)
        if number is None or not accept(number):
            raise wrong(key, value, allowed)
        return kind(number)

    return read


number = _ranged("a number", lambda n: True)
positive = _ranged("a number above 0", lambda n: n > 0)
non_negative = _ranged("a number of at least 0", lambda n: n >= 0)
fraction = _ranged("a number from 0 to 1", lambda n: 0 <= n <= 1)
count = _ranged("a whole number of at least 0", lambda n: n >= 0 and n.is_integer(), int)
positive_count = _ranged("a whole number of at least 1", lambda n: n >= 1 and n.is_integer(), int)


def flag(key: str, value: Any) -> bool:
    if value is None or (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
        return bool(value)
    raise wrong(key, value, "true or false")


def flag_or_number(key: str, value: Any) -> float:
    plain = float(value) if isinstance(value, bool) else _finite(value)
    if plain is None or plain < 0:
        raise wrong(key, value, "true, false or a number of at least 0")
    return plain


def one_of(*words: str) -> Reader:
    def read(key: str, value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in words:
            raise wrong(key, value, " or ".join(map(repr, words)))
        return value.strip().lower()

    return read


def optional(reader: Reader) -> Reader:
    return lambda key, value: None if value is None else reader(key, value)


def function(key: str, value: Any) -> Any:
    if not callable(value):
        raise wrong(key, value, "a function")
    return value


def table(key: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise wrong(key, value, "a dict (a JSON object)")
    return {} if value is None else value


def path(key: str, value: Any) -> Any:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise wrong(key, value, "the path of a file")
    return value
