"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), read from its IDX files."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from boat_ms._support import checks
from boat_ms.datasets._download import data_folder, fetch_missing
from boat_ms.errors import BoatValueError

__all__ = ["load_fashion_mnist"]

# The address and checksums are those in the data set's README.
_SOURCE = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
_MD5 = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
_PREFIXES = {"train": "train", "test": "t10k"}
_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTE = 8


def load_fashion_mnist(
    root: str | os.PathLike[str] | None = None,
    *,
    split: str = "train",
    download: bool | None = None,
    mirror: str | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Fashion-MNIST's 60,000 training or 10,000 test images.

    Args:
        root: A folder with the IDX files, gzipped or plain. By default, the cache.
        split: ``"train"`` or ``"test"``.
        download: Whether to fetch missing files. By default, only into the cache.
        mirror: The URL of a folder to download from, in place of the official one.

    Returns:
        Images as uint8 ``[n, 28, 28]``, and labels as int32 ``[n]``.

    Raises:
        BoatFileNotFoundError: If files are missing; it says which to put where.
        BoatValueError: If a file is damaged.
    """
    checks.choice("split", split, *_PREFIXES)
    folder = data_folder(root, "fashion-mnist")
    if folder.is_file():
        raise BoatValueError(f"{folder} is a file. Name the folder that holds the IDX files.")
    names = [f"{_PREFIXES[split]}-{part}-ubyte.gz" for part in ("images-idx3", "labels-idx1")]
    fetch_missing(
        folder,
        {name: _MD5[name] for name in names if not _locate(folder, name).is_file()},
        mirror or _SOURCE,
        download=root is None if download is None else download,
    )
    images = _read_idx(_locate(folder, names[0]), axes=3)
    labels = _read_idx(_locate(folder, names[1]), axes=1)
    if len(images) != len(labels):
        raise BoatValueError(
            f"{folder} has {len(images)} {split} images but {len(labels)} labels. "
            "Replace both files."
        )
    if (labels > 9).any():
        raise _damaged(_locate(folder, names[1]), f"it has the label {labels.max()}")
    return images.copy(), labels.astype(np.int32)


def _locate(folder: Path, name: str) -> Path:
    plain = folder / name.removesuffix(".gz")
    return plain if plain.is_file() else folder / name


def _damaged(path: Path, reason: object) -> BoatValueError:
    return BoatValueError(f"{path} is damaged ({reason}). Delete it and fetch it again.")


def _read_idx(path: Path, axes: int) -> np.ndarray:
    content = path.read_bytes()
    if content.startswith(_GZIP_MAGIC):  # not by name: browsers unpack files and keep the .gz
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise _damaged(path, error) from error
    start = 4 + 4 * axes
    if len(content) < start or content[:4] != bytes([0, 0, _UNSIGNED_BYTE, axes]):
        raise _damaged(path, f"it is not a {axes}-dimensional IDX file of bytes")
    shape = struct.unpack_from(f">{axes}I", content, 4)
    if len(content) - start != math.prod(shape):
        raise _damaged(path, f"it has {len(content) - start} values for the shape {shape}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
