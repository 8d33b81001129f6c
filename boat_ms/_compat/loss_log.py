"""The loss log: a file that is one JSON array at every moment, and the picture of it."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from boat_ms._support.archive import replacing
from boat_ms.errors import BoatImportError, BoatValueError

#: A kill cannot split a write that stays within one page of the file.
_PAGE = 4096

History = Sequence[Mapping[str, Any]]


class LossLog:
    """Keeps a file equal to a list of records, at a constant cost for each.

    The array ends with blank space before its closing bracket, and a new record is written into
    that space in one piece. When it is used up, the file is replaced by one twice as large.
    """

    def __init__(self) -> None:
        self._count = self._end = self._limit = 0
        self._last: Any = None
        self._stamp: tuple[Any, ...] | None = None

    def update(self, path: Path, history: History) -> None:
        """Write ``history``, whose last record is new."""
        if path.exists() and not path.is_file():
            return  # such as os.devnull
        follows = len(history) == self._count + 1 > 1 and history[-2] is self._last
        if not (follows and _stamp(path) == self._stamp and self._append(path, history[-1])):
            self._rewrite(path, history)
        self._count, self._last, self._stamp = len(history), history[-1], _stamp(path)

    def _append(self, path: Path, record: Mapping[str, Any]) -> bool:
        data, start = b",\n" + _encoded(record), self._end
        if start % _PAGE + len(data) > _PAGE:
            start += -start % _PAGE
        if start + len(data) > self._limit or len(data) > _PAGE:
            return False
        with path.open("r+b", buffering=0) as file:
            file.seek(start)
            file.write(data)
        self._end = start + len(data)
        return True

    def _rewrite(self, path: Path, history: History) -> None:
        data = b"[\n" + b",\n".join(map(_encoded, history))
        limit = max(2 * len(data), _PAGE)
        with replacing(path) as file:
            file.write(data.ljust(limit) + b"\n]\n")
        self._end, self._limit = len(data), limit


def prepare(path: Path) -> None:
    """Make the log's folder, so that a bad path is found before a step and not after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(path, f"its folder cannot be made ({error.strerror})") from None
    if path.is_dir():
        raise _unusable(path, "it is a folder")
    if (path.is_file() or not path.exists()) and not os.access(path.parent, os.W_OK):
        raise _unusable(path, "its folder is read-only")


def _unusable(path: Path, reason: str) -> BoatValueError:
    return BoatValueError(
        f"config['loss_log_path'] is {str(path)!r}, but {reason}. Give the path of a JSON file, "
        "or null for no log."
    )


def _stamp(path: Path) -> tuple[Any, ...] | None:
    """Changes if something else has written or removed the file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return path, status.st_ino, status.st_size, status.st_mtime_ns


def _encoded(record: Mapping[str, Any]) -> bytes:
    # JSON has no NaN or infinity.
    strict = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }
    return json.dumps(strict).encode()


def plot(history: History, path: Path) -> None:
    """Draw the lower loss on the left and the upper on the right."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise BoatImportError("The plot needs Matplotlib. Run `pip install matplotlib`.") from error
    figure = Figure(figsize=(10, 4), layout="constrained")
    iterations = [record["iter"] for record in history]
    panels = ("ll_loss", "Lower-level loss", "C0"), ("ul_loss", "Upper-level loss", "C1")
    for axes, (key, title, colour) in zip(figure.subplots(1, 2), panels, strict=True):
        losses = [record[key] for record in history]
        axes.plot(iterations, losses, color=colour, marker="." if len(history) < 30 else None)
        axes.set(title=title, xlabel="Iteration")
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=120)
