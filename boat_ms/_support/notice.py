"""Says once that a first step is taking long."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator


class Notice:
    """Adds up the work that is done only once, until a program runs."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.spent, self.given = seconds, 0.0, False

    @contextlib.contextmanager
    def if_slow(self) -> Iterator[None]:
        before, start = self.spent, time.monotonic()
        timer = threading.Timer(self.seconds - before, self._give)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self.spent = before + time.monotonic() - start

    def _give(self) -> None:
        if not self.given:
            self.given = True
            message = "boat_ms: checking and compiling the step; later steps reuse it."
            print(message, file=sys.stderr, flush=True)


NOTICE = Notice(4)
