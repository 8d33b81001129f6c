"""CLINC150 (Larson et al. 2019): short requests to an assistant, with their intents."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from boat_ms._support import checks
from boat_ms.datasets._download import data_folder, fetch_missing
from boat_ms.errors import BoatValueError

__all__ = ["Clinc150", "load_clinc150"]

_SOURCE = (
    "https://raw.githubusercontent.com/clinc/oos-eval/828f8093932c8fe6ca7936c3d2e52903b1c523de/data"
)
_MD5 = {
    "data_full.json": "30c29dc6ab78edf3b5dfa640be204cde",
    "domains.json": "9beee9d0f36e07e914c1e3a626bdcb4a",
}
_KEYS = {"train": "train", "validation": "val", "test": "test"}


class Clinc150(NamedTuple):
    """One split of CLINC150, in the file's order, which keeps each intent's texts together."""

    #: An array of ``str`` objects. Tokenizers want ``texts.tolist()``.
    texts: np.ndarray
    #: For each text, as int32, its place in ``intent_names`` and in ``domain_names``.
    intents: np.ndarray
    domains: np.ndarray
    #: In alphabetical order, and the same for every split.
    intent_names: tuple[str, ...]
    domain_names: tuple[str, ...]


def load_clinc150(
    root: str | os.PathLike[str] | None = None,
    *,
    split: str = "train",
    download: bool | None = None,
    mirror: str | None = None,
) -> Clinc150:
    """CLINC150's 15,000 training, 3,000 validation or 4,500 test texts.

    Each has one of 150 intents, which form ten domains. The out-of-scope texts are left out.

    Args:
        root: A folder with ``data_full.json`` and ``domains.json``. By default, the cache.
        split: ``"train"``, ``"validation"`` or ``"test"``.
        download: Whether to fetch missing files. By default, only into the cache.
        mirror: The URL of a folder to download from, in place of the official one.

    Raises:
        BoatFileNotFoundError: If files are missing; it says which to put where.
        BoatValueError: If a file is damaged.
    """
    key = _KEYS[checks.choice("split", split, *_KEYS)]
    folder = data_folder(root, "clinc150")
    if folder.is_file():
        raise BoatValueError(f"{folder} is a file. Name the folder that holds the JSON files.")
    fetch_missing(
        folder,
        {name: md5 for name, md5 in _MD5.items() if not (folder / name).is_file()},
        mirror or _SOURCE,
        download=root is None if download is None else download,
    )
    groups = _read(folder / "domains.json")
    if not groups or not all(map(_is_strings, groups.values())):
        raise _damaged(folder / "domains.json", "it does not list each domain's intents")
    domain_names = tuple(sorted(groups))
    domain_of = {intent: i for i, name in enumerate(domain_names) for intent in groups[name]}
    if len(domain_of) < sum(map(len, groups.values())):
        raise _damaged(folder / "domains.json", "it lists an intent twice")
    number_of = {intent: i for i, intent in enumerate(sorted(domain_of))}

    pairs = _read(path := folder / "data_full.json").get(key)
    if not (
        pairs and isinstance(pairs, list) and all(_is_strings(x) and len(x) == 2 for x in pairs)
    ):
        raise _damaged(path, f"it has no list {key!r} of texts with their intents")
    texts, intents = zip(*pairs, strict=True)
    if unknown := set(intents) - domain_of.keys():
        raise _damaged(path, f"domains.json does not have its intent {min(unknown)!r}")
    return Clinc150(
        np.array(texts, object),
        np.array([number_of[intent] for intent in intents], np.int32),
        np.array([domain_of[intent] for intent in intents], np.int32),
        tuple(number_of),
        domain_names,
    )


def _is_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(entry, str) for entry in value)


def _damaged(path: Path, reason: object) -> BoatValueError:
    return BoatValueError(f"{path} is damaged ({reason}). Delete it and fetch it again.")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise _damaged(path, error) from error
    if not isinstance(content, dict):
        raise _damaged(path, "it is not a JSON object")
    return content
