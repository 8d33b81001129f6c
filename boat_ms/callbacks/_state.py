"""The state of an optimizer's callbacks, on its way into and out of a checkpoint."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor

from boat_ms._support import tree
from boat_ms._support.archive import is_storable
from boat_ms.callbacks._base import Callback
from boat_ms.callbacks._values import to_numpy
from boat_ms.errors import BoatTypeError, BoatWarning, CheckpointError

__all__ = ["check", "collect", "restore"]


def collect(
    level: str, callbacks: Sequence[Callback], history: Mapping[str, list[Any]]
) -> dict[str, Any]:
    """Copy states and history, with a warning about whatever would need pickle."""
    lost: set[str] = set()
    states = {}
    for callback in callbacks:
        if state := _state_of(callback):
            dropped = [key for key, value in state.items() if not is_storable(value)]
            lost.update(f"{key!r} in the state of {callback.tag!r}" for key in dropped)
            states[callback.tag] = {
                "class": type(callback).__name__,
                "state": {key: _copy(value) for key, value in state.items() if key not in dropped},
                "dropped": dropped,
            }
    kept: dict[str, list[Any]] = {tag: [] for tag in history}
    for tag, entries in history.items():
        for entry in entries:
            if is_storable(entry):
                kept[tag].append(_copy(entry))
                continue
            lost.add(f"part of callback_history[{tag!r}]")
            if isinstance(entry, dict):
                kept[tag].append(_copy(dict(filter(is_storable, entry.items()))))
    if lost:
        warnings.warn(
            f"The checkpoint leaves out, on the {level} level, {' and '.join(sorted(lost))}: "
            "it would need pickle. Use numbers, strings, arrays, Tensors, lists and dicts.",
            BoatWarning,
            stacklevel=2,
        )
    return {"callbacks": states, "history": kept}


def check(level: str, callbacks: Sequence[Callback], saved: Any) -> None:
    """Raise ``CheckpointError`` unless ``saved`` can be restored."""
    _roll_back(_load(level, callbacks, saved))
    _warn_of_others(level, callbacks, saved)  # here, as a filter may turn warnings into errors


def restore(
    level: str, callbacks: Sequence[Callback], history: dict[str, list[Any]], saved: Any
) -> None:
    """Restore all of ``saved``, or none of it."""
    _check_layout(level, saved)
    entries = _copy(saved["history"])
    _load(level, callbacks, saved)
    history.clear()
    history.update(entries)


def _warn_of_others(level: str, callbacks: Sequence[Callback], saved: Any) -> None:
    stateful = {callback.tag for callback in callbacks if _state_of(callback)}
    attached = {callback.tag for callback in callbacks}
    for tags, problem in (
        (set(saved["callbacks"]) - attached, "are not attached, so their saved state is unused"),
        (stateful - set(saved["callbacks"]), "have no state in the checkpoint, and keep their own"),
    ):
        if tags:
            warnings.warn(
                f"The {level} callbacks {sorted(tags)} {problem}. To resume exactly, attach "
                "the callbacks of the saved run, under the same tags.",
                BoatWarning,
                stacklevel=2,
            )


def _load(level: str, callbacks: Sequence[Callback], saved: Any) -> list[tuple[Callback, Any]]:
    """Load each callback's state, and return the states that they had before."""
    _check_layout(level, saved)
    pairs = [(c, saved["callbacks"][c.tag]) for c in callbacks if c.tag in saved["callbacks"]]
    for callback, entry in pairs:
        if entry["class"] != type(callback).__name__:
            raise CheckpointError(
                f"The {level} callback {callback.tag!r} is a {type(callback).__name__}, but the "
                f"checkpoint has a {entry['class']} under that tag. Attach the callbacks of "
                "the saved run, or give this one another tag."
            )
    previous: list[tuple[Callback, Any]] = []
    for callback, entry in pairs:
        own = _state_of(callback)
        previous.append((callback, {k: _copy(v) if is_storable(v) else v for k, v in own.items()}))
        unsaved = {key: own[key] for key in entry["dropped"] if key in own}
        try:
            callback.load_state_dict({**unsaved, **_copy(entry["state"])})
        except BaseException as error:
            _roll_back(previous)
            if not isinstance(error, Exception):
                raise
            raise CheckpointError(
                f"The {level} callback {callback.tag!r} cannot load its saved state "
                f"({type(error).__name__}: {error}). Build it as in the saved run, or give it "
                "another tag to start it afresh."
            ) from error
    return previous


def _roll_back(previous: Sequence[tuple[Callback, Any]]) -> None:
    failure = None
    for callback, state in previous:
        try:
            callback.load_state_dict(state)
        except Exception as error:  # the others must still get their state back
            failure = failure or (callback, error)
    if failure:
        raise CheckpointError(
            f"The callback {failure[0].tag!r} cannot load its own state_dict() "
            f"({failure[1]!r}). Correct its load_state_dict."
        ) from failure[1]


def _check_layout(level: str, saved: Any) -> None:
    fields = {"class": str, "state": dict, "dropped": list}
    if not (
        _has(saved, {"callbacks": dict, "history": dict})
        and all(_has(entry, fields) for entry in saved["callbacks"].values())
        and all(isinstance(entries, list) for entries in saved["history"].values())
    ):
        raise CheckpointError(
            f"The saved state of the {level} callbacks is malformed. Load another checkpoint."
        )


def _has(value: Any, fields: Mapping[str, type]) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(value.get(key), kind) for key, kind in fields.items()
    )


def _state_of(callback: Callback) -> Mapping[str, Any]:
    state = callback.state_dict()
    if not isinstance(state, Mapping):
        raise BoatTypeError(
            f"state_dict() of the callback {callback.tag!r} must return a dict, "
            f"not a {type(state).__name__}."
        )
    return state


def _copy(value: Any) -> Any:
    """Copy a storable value, so that it shares nothing with a running callback."""

    def own(leaf: Tensor | np.ndarray) -> Any:
        array = to_numpy(leaf).copy()
        return Tensor(array, leaf.dtype) if isinstance(leaf, Tensor) else array

    return tree.map(own, value, Tensor | np.ndarray)
