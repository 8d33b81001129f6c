"""Lets the compiler work while Python traces and checks."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from boat_ms._support.notice import NOTICE

T = TypeVar("T")

# A fork must not copy the lock while a thread that it will lack holds it.
_BUILDING = threading.Lock()
if hasattr(os, "register_at_fork"):
    _take, _free = _BUILDING.acquire, _BUILDING.release
    os.register_at_fork(before=_take, after_in_parent=_free, after_in_child=_free)


class Build(Generic[T]):
    """Begins in the background. If that fails, whoever needs the result tries again."""

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        self._result: T | None = None
        threading.Thread(target=self._attempt).start()

    def _attempt(self) -> None:
        with contextlib.suppress(Exception, KeyboardInterrupt):
            self._finish()

    def _finish(self) -> T:
        with _BUILDING:
            if self._result is None:
                self._result = self._build()
            return self._result

    def result(self) -> T:
        if self._result is not None:
            return self._result
        with NOTICE.if_slow():
            return self._finish()
