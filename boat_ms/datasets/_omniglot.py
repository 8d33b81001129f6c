"""Omniglot (Lake, Salakhutdinov and Tenenbaum 2015), from its zips, its folders or an npz."""

import io
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path, PurePath, PurePosixPath
from zipfile import BadZipFile, ZipFile

import numpy as np
from PIL import Image

from boat_ms._support import checks
from boat_ms._support.archive import replacing
from boat_ms.datasets._download import data_folder, fetch_missing
from boat_ms.errors import BoatFileNotFoundError, BoatValueError

__all__ = ["Omniglot", "load_omniglot"]

_SOURCE = "https://github.com/brendenlake/omniglot/raw/master/python"
_MD5 = {
    "images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
}
_READ_ERRORS = (OSError, EOFError, BadZipFile, zlib.error, ValueError)


@dataclass(frozen=True, eq=False)
class Omniglot:
    """Handwritten characters: 1,623 of them, each drawn by 20 people.

    Attributes:
        images: uint8 ``[characters, drawings, size, size]``. Ink is 255 and paper is 0.
        is_background: For each character, whether it is one of the authors' 964 for training.
        alphabet: For each character, its index into ``alphabet_names``.
        alphabet_names: The names of the alphabets.
        character: For each character, its name within its alphabet.
    """

    images: np.ndarray
    is_background: np.ndarray
    alphabet: np.ndarray
    alphabet_names: np.ndarray
    character: np.ndarray


def load_omniglot(
    root: str | os.PathLike[str] | None = None,
    *,
    size: int | None = None,
    download: bool | None = None,
    mirror: str | None = None,
) -> Omniglot:
    """Omniglot, resized with a Lanczos filter.

    Args:
        root: An npz file with the fields of :class:`Omniglot`; or a folder with
            ``omniglot28.npz``, or with ``images_background`` and ``images_evaluation`` as zips
            or folders. By default, the cache.
        size: The side of an image in pixels: 28 by default, or whatever a named npz holds.
        download: Whether to fetch missing files. By default, only into the cache.
        mirror: The URL of a folder to download from, in place of the official one.

    Raises:
        BoatFileNotFoundError: If files are missing; it says which to put where.
        BoatValueError: If a file is damaged.
    """
    side = 28 if size is None else checks.count("size", size, 1)
    folder = data_folder(root, "omniglot")
    if folder.suffix == ".npz" and not folder.is_dir():
        return _read_npz(folder, size)
    if folder.is_file():
        raise BoatValueError(f"{folder} is not an npz file. Name the folder that holds both zips.")
    prepared = folder / f"omniglot{side}.npz"
    if prepared.is_file():
        return _read_npz(prepared, side)
    fetch_missing(
        folder,
        {name: md5 for name, md5 in _MD5.items() if not _locate(folder, name).exists()},
        mirror or _SOURCE,
        download=root is None if download is None else download,
    )
    background, evaluation = (_locate(folder, name) for name in _MD5)
    data = _read_originals(background, evaluation, side)
    if root is None:  # spares the next run 32,460 PNG files; the user's folder is left alone
        with replacing(prepared) as file:
            np.savez_compressed(file, **vars(data))
    return data


def _locate(folder: Path, name: str) -> Path:
    unpacked = folder / name.removesuffix(".zip")
    return unpacked if unpacked.is_dir() else folder / name


def _damaged(path: Path, reason: object) -> BoatValueError:
    return BoatValueError(f"{path} cannot be read as Omniglot ({reason}). Fetch it again.")


def _read_npz(path: Path, size: int | None) -> Omniglot:
    if not path.is_file():
        raise BoatFileNotFoundError(f"{path} does not exist. Name no file to download Omniglot.")
    try:
        with np.lib.npyio.NpzFile(path) as arrays:  # type: ignore[arg-type]
            data = Omniglot(**{field.name: arrays[field.name] for field in fields(Omniglot)})
    except (*_READ_ERRORS, KeyError) as error:
        raise _damaged(path, error) from error
    images, columns = data.images, (data.is_background, data.alphabet, data.character)
    if images.dtype != np.uint8 or images.ndim != 4:
        raise _damaged(path, "images must be uint8 [characters, drawings, size, size]")
    if any(column.shape != images.shape[:1] for column in columns):
        raise _damaged(path, "is_background, alphabet and character need an entry per character")
    if data.is_background.dtype != bool:
        raise _damaged(path, "is_background must be boolean")
    if size is not None and images.shape[2:] != (size, size):
        raise BoatValueError(
            f"{path} holds images of shape {images.shape[2:]}, not size={size}. "
            "Read the original files for another size."
        )
    return data


def _read_originals(background: Path, evaluation: Path, size: int) -> Omniglot:
    first, second = _characters(background, size), _characters(evaluation, size)
    names, images = [*first, *second], [*first.values(), *second.values()]
    most = max(map(len, images))
    for (alphabet, character), drawings in zip(names, images, strict=True):
        if len(drawings) != most:
            raise _damaged(
                background if (alphabet, character) in first else evaluation,
                f"{alphabet}/{character} has {len(drawings)} drawings, not {most}",
            )
    alphabets = list(dict.fromkeys(alphabet for alphabet, _ in names))
    return Omniglot(
        images=np.array(images),
        is_background=np.arange(len(names)) < len(first),
        alphabet=np.array([alphabets.index(alphabet) for alphabet, _ in names], np.int16),
        alphabet_names=np.array(alphabets),
        character=np.array([character for _, character in names]),
    )


def _characters(source: Path, size: int) -> dict[tuple[str, str], list[np.ndarray]]:
    """The drawings of each (alphabet, character), in order of name."""
    characters = defaultdict(list)
    path: PurePath = source
    try:
        for path, content in _drawings(source):
            with Image.open(io.BytesIO(content)) as image:
                small = image.convert("L").resize((size, size), Image.Resampling.LANCZOS)
            characters[path.parts[-3], path.parts[-2]].append(255 - np.asarray(small))
    except _READ_ERRORS as error:
        raise _damaged(source, f"at {path.name}: {error}") from error
    if not characters:
        raise _damaged(source, "it has no files like alphabet/character/drawing.png")
    return characters


def _drawings(source: Path) -> Iterator[tuple[PurePath, bytes]]:
    if source.is_dir():
        for file in sorted(source.rglob("*.png")):
            if _is_drawing(file.relative_to(source)):
                yield file, file.read_bytes()
        return
    with ZipFile(source) as archive:
        for path, name in sorted((PurePosixPath(name), name) for name in archive.namelist()):
            if _is_drawing(path):
                yield path, archive.read(name)


def _is_drawing(path: PurePath) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return path.suffix == ".png" and len(path.parts) >= 3 and not hidden
