"""BOAT's feeds, as batches of the native optimizers. The user's dicts are never changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from mindspore import COOTensor, CSRTensor

from boat_ms._support import tree
from boat_ms.errors import BoatValueError


class _Sparse(NamedTuple):
    """A sparse Tensor by its parts, which are inputs of a graph, so new values compile nothing."""

    parts: tuple[Any, ...]
    shape: tuple[int, ...]


def _split(value: Any) -> Any:
    if isinstance(value, Mapping):  # one that is no dict
        return to_batch(dict(value))
    if isinstance(value, COOTensor):
        return _Sparse((value.indices, value.values), value.shape)
    if isinstance(value, CSRTensor):
        return _Sparse((value.indptr, value.indices, value.values), value.shape)
    return value


def _joined(value: _Sparse) -> Any:
    return (COOTensor if len(value.parts) == 2 else CSRTensor)(*value.parts, value.shape)


def to_batch(feed: Any) -> Any:
    return tree.map(_split, feed)


def from_batch(batch: Any) -> Any:
    return tree.map(_joined, batch, _Sparse)


def pairs(lower: Any, upper: Any, key: str, listed: bool) -> list[tuple[Any, Any]]:
    """The feeds side by side. ``listed`` is the value of ``key``, which makes them lists."""
    if not listed:
        for name, feed in ("ll_feed_dict", lower), ("ul_feed_dict", upper):
            if isinstance(feed, list) and all(isinstance(item, Mapping) for item in feed):
                raise BoatValueError(
                    f"{name} is a list of feeds. Set config[{key!r}] to true, or pass one feed."
                )
        return [(lower, upper)]
    if not (isinstance(lower, list | tuple) and isinstance(upper, list | tuple)):
        raise BoatValueError(
            f"config[{key!r}] is true, so both feeds must be lists with one feed for each batch, "
            f"not {type(lower).__name__} and {type(upper).__name__}."
        )
    if len(lower) != len(upper) or not lower:
        raise BoatValueError(
            f"ll_feed_dict has {len(lower)} feeds and ul_feed_dict has {len(upper)}. Give one of "
            "each for every batch, and at least one batch."
        )
    return list(zip(lower, upper, strict=True))
