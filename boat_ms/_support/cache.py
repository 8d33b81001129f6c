"""A disk cache of bytes by key, which several processes may share.

It lives in ``$BOAT_MS_CACHE``, by default in the user's cache folder; ``BOAT_MS_CACHE=0`` turns it
off. It only ever saves time: an entry that is damaged, or cannot be read or written, is a miss.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from pathlib import Path

#: Past this many bytes, the entries that were used longest ago are removed.
CAPACITY = 512 << 20
_SUFFIX = ".boat"
_CHECKSUM = hashlib.sha256().digest_size


def key(*parts: object) -> str:
    """A key for these parts, by their ``repr``, under this package's source and this MindSpore."""
    return hashlib.sha256(repr((_versions(), parts)).encode()).hexdigest()


def get(key: str) -> bytes | None:
    try:
        path = _folder() / (key + _SUFFIX)
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    value = stored[_CHECKSUM:]
    return value if stored[:_CHECKSUM] == _checksum(key, value) else None


def put(key: str, value: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = _folder()
        # Written under another name first, so that no reader meets half an entry.
        handle, partial = tempfile.mkstemp(_SUFFIX, dir=folder)
        with open(handle, "wb") as file:
            file.write(_checksum(key, value) + value)
        os.replace(partial, folder / (key + _SUFFIX))
        _evict(folder)


def check_private(folder: Path) -> None:
    """Raise PermissionError unless the folder is the user's own and nobody else can write to it."""
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError(f"other users can write to {folder}")


def _folder() -> Path:
    chosen = os.environ.get("BOAT_MS_CACHE")
    if chosen in ("", "0"):
        raise FileNotFoundError("the cache is turned off")
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "boat_ms")
    folder = Path(os.path.expanduser(chosen or default))
    folder.mkdir(0o700, parents=True, exist_ok=True)
    check_private(folder)  # entries hold code
    return folder


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()


def _evict(folder: Path) -> None:
    entries = [
        (entry.stat(), entry) for entry in os.scandir(folder) if entry.name.endswith(_SUFFIX)
    ]
    room = CAPACITY
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
        room -= max(status.st_size, 1 << 15)  # bounds the number of small entries too
        if room < 0:
            os.unlink(entry)


@functools.cache
def _versions() -> tuple[str, list[str]]:
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".c", ".h"):
            source.update(path.read_bytes())
    installed = importlib.metadata.distributions(name="mindspore")
    return source.hexdigest(), [distribution.version for distribution in installed]
