"""The cache folder, and downloads into it that are complete or absent."""

import hashlib
import os
import shutil
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from boat_ms._support.archive import replacing
from boat_ms.errors import BoatFileNotFoundError, BoatTypeError

__all__ = ["data_folder", "fetch_missing"]

_TIMEOUT_SECONDS = 30


def data_folder(root: str | os.PathLike[str] | None, name: str) -> Path:
    """The folder the user named, else the cache folder of the data set ``name``."""
    if root is not None:
        if not isinstance(root, str | os.PathLike):
            raise BoatTypeError(f"root must be a path, not {root!r}.")
        return Path(root).expanduser()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("BOAT_MS_DATA") or caches / "boat_ms").expanduser() / name


def fetch_missing(
    folder: Path, checksums: Mapping[str, str], source: str, *, download: bool
) -> None:
    """Download the named files, or raise an error that says which files to put where."""
    remaining = {name: f"{source.rstrip('/')}/{name}" for name in checksums}
    if remaining and not download:
        raise _by_hand("Files are missing, and download=True would fetch them", folder, remaining)
    for name, url in list(remaining.items()):
        try:
            _fetch(url, folder / name, checksums[name])
        except (OSError, HTTPException, ValueError) as error:
            raise _by_hand(f"Could not download {name} ({error})", folder, remaining) from error
        del remaining[name]


def _fetch(url: str, path: Path, md5: str) -> None:
    with replacing(path) as file, urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        size = int(response.headers.get("Content-Length", 0)) or None
        with tqdm.wrapattr(response, "read", size, desc=path.name, disable=None) as stream:
            shutil.copyfileobj(stream, file)
        file.flush()
        found = hashlib.md5(Path(file.name).read_bytes(), usedforsecurity=False).hexdigest()
        if found != md5:
            raise ValueError(f"its MD5 checksum is {found}, not {md5}")


def _by_hand(cause: str, folder: Path, urls: Mapping[str, str]) -> BoatFileNotFoundError:
    listing = "".join(f"\n  {name}  from {url}" for name, url in urls.items())
    return BoatFileNotFoundError(f"{cause}. Put these files in {folder}:{listing}")
