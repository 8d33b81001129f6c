"""A text log with one record on each line, which can go back to an earlier line."""

from pathlib import Path

from boat_ms._support.archive import replacing
from boat_ms.errors import BoatValueError

__all__ = ["LineFile"]


class LineFile:
    """Appends whole lines. The file is open only during a write, so a kill loses no earlier one.

    Lines that a resumed run is about to write again move to ``<name>.superseded``, as does a
    last line that a kill has torn.
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise BoatValueError(f"{path} is not a regular file. Give the path of a log file.")
        self.path = path
        self._count = 0
        self._size = -1
        self._rewind: tuple[int, tuple[int, int]] | None = None

    @property
    def position(self) -> int:
        """The number of lines that the next one will follow."""
        count = self._count if self._size == self._size_on_disk() else len(self.lines())
        return count if self._rewind_to is None else min(count, self._rewind_to)

    def rewind(self, position: int) -> None:
        """Make the next write follow line ``position``."""
        self._rewind = position, self._stamp()

    @property
    def _rewind_to(self) -> int | None:
        # A logger that shares the file may have gone back already, and written new lines.
        if self._rewind is not None and self._rewind[1] != self._stamp():
            self._rewind, self._size = None, -1
        return None if self._rewind is None else self._rewind[0]

    def lines(self) -> list[bytes]:
        """Return the whole lines, without their ends."""
        return self._read().split(b"\n")[:-1]

    def settle(self) -> bool:
        """Get the file ready for a write, and return whether it differs from the last one's."""
        if self._rewind_to is None and self._size == self._size_on_disk():
            return False
        self.path.parent.mkdir(parents=True, exist_ok=True)
        data = self._read()
        kept = data.split(b"\n")[:-1][: self._rewind_to]
        size = sum(len(line) + 1 for line in kept)
        if size < len(data):
            with self.path.with_name(f"{self.path.name}.superseded").open("ab") as file:
                file.write(data[size:].removesuffix(b"\n") + b"\n")
            with self.path.open("r+b") as file:
                file.truncate(size)
        self._count, self._size, self._rewind = len(kept), size, None
        return True

    def append(self, line: str) -> None:
        """Add a line to a settled file."""
        data = _encoded(line)
        with self.path.open("ab") as file:
            file.write(data)
        self._count += 1
        self._size += len(data)

    def replace(self, lines: list[str]) -> None:
        """Rewrite a settled file atomically."""
        data = b"".join(map(_encoded, lines))
        with replacing(self.path) as file:
            file.write(data)
        self._count, self._size = len(lines), len(data)

    def _read(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _size_on_disk(self) -> int:
        return self._stamp()[0]

    def _stamp(self) -> tuple[int, int]:
        if not self.path.exists():
            return 0, 0
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


def _encoded(line: str) -> bytes:
    return line.encode(errors="backslashreplace") + b"\n"
