"""The CSV and JSON Lines backends."""

import csv
import dataclasses
import io
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from boat_ms._support import tree
from boat_ms._support.archive import as_path, replacing
from boat_ms.callbacks._logging.base import Histogram, Logger, LogPoint
from boat_ms.callbacks._logging.lines import LineFile
from boat_ms.errors import BoatValueError

__all__ = ["CSVLogger", "JSONLinesLogger"]

_POSITION = [field.name for field in dataclasses.fields(LogPoint)]


class _FileLogger(Logger):
    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(**options)
        self.path = as_path(path).absolute()
        self._files = {"main": LineFile(self.path)}

    def state_dict(self) -> dict[str, Any]:
        """Return how far the log has come."""
        lines = {kind: file.position for kind, file in self._files.items()}
        return {**super().state_dict(), "name": self.path.name, "lines": lines}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that point. Nothing on disk changes before the next write."""
        if state["name"] != self.path.name:  # a new log, which the saved position is not about
            self._last_steps = {}
            return
        super().load_state_dict(state)
        for kind, file in self._files.items():
            file.rewind(int(state["lines"][kind]))

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f"{self.path.stem}.{suffix}")

    def _save_picture(self, point: LogPoint, name: str, pixels: np.ndarray) -> str:
        """Write a PNG, and return its path from the log's folder."""
        from PIL import Image  # MindSpore depends on it

        safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:80]
        if safe != name:
            safe += f"-{zlib.crc32(ascii(name).encode()):08x}"
        path = self._beside("pictures") / f"{point.level}-{safe}-{point.step:08d}.png"
        with replacing(path) as file:
            Image.fromarray(pixels).save(file, "PNG")
        return path.relative_to(self.path.parent).as_posix()


class JSONLinesLogger(_FileLogger):
    """Appends one JSON object for each record to a file.

    Each has ``kind``, ``level``, ``per``, ``epoch`` and ``step``, and then ``values``, or
    ``name`` and the fields of a histogram or picture. JSON has no NaN or infinity, so they are
    the strings ``"nan"``, ``"inf"`` and ``"-inf"``. Pictures are PNG files in
    ``<stem>.pictures``. After a resume, what was logged since the checkpoint moves to
    ``<name>.superseded``.

    Args:
        path: The file.
        **options: Those of `Logger`.

    Example:
        >>> from boat_ms.callbacks import JSONLinesLogger
        >>> logger = JSONLinesLogger("runs/log.jsonl", histograms_every=50)
    """

    def write_metrics(self, point: LogPoint, metrics: Mapping[str, float]) -> None:
        """Write a record of the kind ``metrics``."""
        self._write("metrics", point, values=dict(metrics))

    def write_hyperparameters(self, point: LogPoint, values: Mapping[str, Any]) -> None:
        """Write a record of the kind ``hyperparameters``."""
        self._write("hyperparameters", point, values=dict(values))

    def write_histogram(self, point: LogPoint, name: str, histogram: Histogram) -> None:
        """Write a record of the kind ``histogram``."""
        self._write("histogram", point, name=name, **vars(histogram))

    def write_picture(self, point: LogPoint, name: str, pixels: np.ndarray) -> None:
        """Write a PNG file and a record of the kind ``picture``."""
        self._write("picture", point, name=name, file=self._save_picture(point, name, pixels))

    def _write(self, kind: str, point: LogPoint, **fields: Any) -> None:
        line = json.dumps(_strict({"kind": kind, **vars(point), **fields}), allow_nan=False)
        file = self._files["main"]
        _refuse_foreign(file, b'{"kind": ')
        file.settle()
        file.append(line)


class CSVLogger(_FileLogger):
    """Appends a row of metrics for each step and epoch to a CSV file.

    The first columns are ``level``, ``per``, ``epoch`` and ``step``. A metric that appears late
    gets a new column, empty in the earlier rows. The rest goes to ``<stem>.hyperparameters.csv``,
    ``<stem>.histograms.csv`` and the folder ``<stem>.pictures``. Text that a spreadsheet would
    take for a formula gets a leading apostrophe. After a resume, what was logged since the
    checkpoint moves to ``<name>.superseded``.

    Args:
        path: The file.
        **options: Those of `Logger`.

    Example:
        >>> from boat_ms.callbacks import CSVLogger
        >>> logger = CSVLogger("runs/log.csv", hyperparameters={"seed": 0})
    """

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(path, **options)
        for kind in ("hyperparameters", "histograms"):
            self._files[kind] = LineFile(self._beside(f"{kind}.csv"))
        self._headers: dict[str, list[str]] = {}

    def write_metrics(self, point: LogPoint, metrics: Mapping[str, float]) -> None:
        """Write a row. A metric named like one of the first columns becomes ``metric/<name>``."""
        row = {f"metric/{name}" if name in _POSITION else name: v for name, v in metrics.items()}
        self._write("main", point, row)

    def write_hyperparameters(self, point: LogPoint, values: Mapping[str, Any]) -> None:
        """Write a row for each hyperparameter."""
        for name, value in values.items():
            self._write("hyperparameters", point, {"name": name, "value": value})

    def write_histogram(self, point: LogPoint, name: str, histogram: Histogram) -> None:
        """Write a row, with the edges and counts as JSON lists."""
        self._write("histograms", point, {"name": name, **vars(histogram)})

    def write_picture(self, point: LogPoint, name: str, pixels: np.ndarray) -> None:
        """Write a PNG file."""
        self._save_picture(point, name, pixels)

    def _write(self, kind: str, point: LogPoint, fields: Mapping[str, Any]) -> None:
        row = {_cell(name): _cell(value) for name, value in {**vars(point), **fields}.items()}
        file = self._files[kind]
        _refuse_foreign(file, ",".join(_POSITION).encode())
        if file.settle():
            self._headers[kind] = next(_parsed(file.lines()[:1]), [])
        header = self._headers[kind]
        if late := [name for name in row if name not in header]:
            earlier = [cells + [""] * len(late) for cells in _parsed(file.lines()[1:])]
            file.replace([_line(cells) for cells in [header + late, *earlier]])
            header += late
        file.append(_line(row.get(name, "") for name in header))


def _refuse_foreign(file: LineFile, start: bytes) -> None:
    if file.path.exists():
        with file.path.open("rb") as stream:
            if not start.startswith(stream.read(len(start))):
                raise BoatValueError(
                    f"{file.path} holds something other than this logger's records, and was "
                    "left as it is. Log to another path."
                )


def _strict(value: Any) -> Any:
    return tree.map(lambda number: number if math.isfinite(number) else str(number), value, float)


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else str(value)
    # Escaping control characters also keeps each record on one line.
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value)
    # Some spreadsheets split at semicolons, whatever the quotes say.
    text = re.sub(r';(?=[\s"]*[=+\-@])', ";'", text)
    return f"'{text}" if re.match(r"""[\s"]*[=+\-@＝＋－＠']""", text) else text


def _line(cells: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(cells)
    return text.getvalue()


def _parsed(lines: list[bytes]) -> Any:
    return csv.reader(line.decode() for line in lines)
