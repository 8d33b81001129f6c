"""What a checkpoint holds, and how it is checked before anything is loaded."""

from __future__ import annotations

import hashlib
import os
import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from mindspore import Parameter, nn

from boat_ms._bilevel.state import OuterState
from boat_ms._engine.transforms import lazy
from boat_ms._mindspore import storage
from boat_ms._support import archive
from boat_ms.errors import BoatWarning, CheckpointError
from boat_ms.methods import Method, State
from boat_ms.optimizers import _interrupts as interrupts
from boat_ms.optimizers._data import Position, random_state, set_random_state
from boat_ms.optimizers._level import every_parameter, unique_names
from boat_ms.optimizers._modes import has_statistics
from boat_ms.optimizers._outer_level import OuterLevel
from boat_ms.optimizers._progress import Progress
from boat_ms.optimizers._runner import Stage

_STATISTICS = ("moving_", "running_", "num_batches_tracked")
_REMEDY = "Nothing was loaded. Build the models and the optimizers as in the saved run."


def _weights(outer: OuterLevel) -> dict[str, Parameter]:
    """Every Parameter of all levels. The inner model's keep their names, for plain MindSpore."""
    found = {id(q): q for each in reversed(outer.lifecycles) for q in every_parameter(each.view)}
    return dict(zip(unique_names(q.name for q in found.values()), found.values(), strict=True))


def _written(outer: OuterLevel) -> set[int]:
    return {key for stage in outer.stages for key in stage.level.written}


def _frozen(outer: OuterLevel) -> dict[str, Parameter]:
    """The weights that are not trainable, and that neither an optimizer nor a loss changes."""
    moving = _written(outer)
    for view in (lifecycle.view for lifecycle in outer.lifecycles):
        moving.update(map(id, view.trainable_variables()))
        for _, cell in view.model.cells_and_names() if isinstance(view.model, nn.Cell) else ():
            if has_statistics(cell):
                named = cell.parameters_and_names(expand=False)
                moving.update(id(q) for name, q in named if name.startswith(_STATISTICS))
    return {n: q for n, q in _weights(outer).items() if not (q.requires_grad or id(q) in moving)}


def _layout(array: np.ndarray) -> str:
    return f"{array.dtype.name} {array.shape}"


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()


def _describe(method: Method) -> dict[str, Any]:
    """A method's kind and those options that a scheduler could have changed."""
    options = method.options()
    return {
        "name": type(method).__name__,
        "options": {k: v for k, v in options.items() if isinstance(v, int | float | str | None)},
        "functions": sorted(k for k, v in options.items() if callable(v)),
        "parts": {k: _describe(v) for k, v in options.items() if isinstance(v, Method)},
    }


def _kinds(described: Mapping[str, Any]) -> str:
    parts = ", ".join(map(_kinds, described["parts"].values()))
    return f"{described['name']}({parts})" if parts else str(described["name"])


def _check_functions(method: Method, described: Mapping[str, Any]) -> None:
    """A file holds no functions, so both runs must have been given the same ones."""
    mine = _describe(method)["functions"]
    # An earlier file lists none, and shows only the options that were None.
    theirs = described.get("functions", [n for n in mine if n not in described["options"]])
    if odd := {*mine} ^ {*theirs}:
        side = "this problem" if min(odd) in mine else "the saved run"
        raise CheckpointError(
            f"Only {side} gives {type(method).__name__} a function as `{min(odd)}`. {_REMEDY}"
        )
    for name, part in described["parts"].items():
        _check_functions(getattr(method, name), part)


def _restore(method: Method, described: Mapping[str, Any]) -> None:
    for name in described["options"].keys() & method.options().keys():
        saved = described["options"][name]
        if not np.array_equal(saved, getattr(method, name)):  # a user's method may be frozen
            setattr(method, name, saved)
    for name, part in described["parts"].items():
        _restore(getattr(method, name), part)


def _problem(outer: OuterLevel, stage: Stage) -> dict[str, Any]:
    """What must be the same for the saved vectors to mean the same."""
    names = {id(q): name for name, q in _weights(outer).items()}
    return {
        "outer parameters": [names[id(q)] for q in outer.space.parameters],
        "inner parameters": [names[id(q)] for q in stage.level.spec.space.parameters],
        "method": _kinds(_describe(stage.method)),
        "warm_start": bool(stage.level.spec.warm_start),
    }


def _level(outer: OuterLevel, stage: Stage, state: State | None) -> dict[str, Any]:
    return {
        "problem": _problem(outer, stage),
        "inner": stage.level.state_dict(),
        "method": _describe(stage.method),
        "method_state": None if state is None else {k: v.numpy() for k, v in state.items()},
    }


def _levels(state: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The last inner level's entries stand at the top of a checkpoint."""
    return [*state.get("earlier_levels", ()), state]


def save(outer: OuterLevel, path: str | os.PathLike[str], *, frozen: bool) -> None:
    weights, written = _weights(outer), _written(outer)
    left_out = {} if frozen else {name: q.asnumpy() for name, q in _frozen(outer).items()}
    pairs = zip(outer.stages, outer.state.methods, strict=True)
    *earlier, last = (_level(outer, *pair) for pair in pairs)
    own = {
        "epoch": outer.lifecycle.view.epoch,
        "iteration": outer.state.iteration,
        "shapes": outer.state.shapes,
        "optimizer": outer.optimizer.state_dict(),
    }
    state = last | {
        "earlier_levels": earlier,
        "outer": outer.lifecycle.state_dict() | own,
        "progress": outer.progress.state_dict(),
        "random": random_state(),
        "left_out": {name: [_layout(array), _digest(array)] for name, array in left_out.items()},
        "written": [name for name, q in weights.items() if id(q) in written],
    }
    archive.write(path, {n: q.asnumpy() for n, q in weights.items() if n not in left_out}, state)


def _check_weights(
    own: Mapping[str, Parameter], stored: Mapping[str, np.ndarray], left_out: Mapping[str, Any]
) -> None:
    if odd := own.keys() ^ {*stored, *left_out}:
        side = "this problem" if min(odd) in own else "the checkpoint"
        raise CheckpointError(f"Only {side} has the parameter {min(odd)!r}. {_REMEDY}")
    for name, parameter in own.items():
        now = parameter.asnumpy()
        layout, digest = left_out.get(name) or (_layout(stored[name]), None)
        if _layout(now) != layout:
            raise CheckpointError(
                f"Parameter {name!r} is {_layout(now)}, but {layout} in the checkpoint. {_REMEDY}"
            )
        if digest is not None and _digest(now) != digest:
            raise CheckpointError(
                f"The frozen parameter {name!r} has other values than in the saved run, and the "
                "checkpoint leaves it out. Nothing was loaded. Give the model that run's frozen "
                "weights first."
            )


def _check(outer: OuterLevel, weights: Mapping[str, np.ndarray], state: Any) -> None:
    if len(levels := _levels(state)) != len(outer.stages):
        raise CheckpointError(
            f"The checkpoint has {len(levels)} inner levels, not {len(outer.stages)}. {_REMEDY}"
        )
    _check_weights(_weights(outer), weights, state.get("left_out", {}))
    for stage, saved_level in zip(outer.stages, levels, strict=True):
        for what, mine in _problem(outer, stage).items():
            if (theirs := saved_level["problem"][what]) != mine:
                raise CheckpointError(f"The checkpoint's {what}: {theirs}. Here: {mine}. {_REMEDY}")
        _check_functions(stage.method, saved_level["method"])
        stage.level.spec.optimizer.check_state_dict(saved_level["inner"]["optimizer"])
    outer.optimizer.check_state_dict(state["outer"]["optimizer"])
    entries = state["outer"], *(level["inner"] for level in levels)
    for lifecycle, entry in zip(outer.lifecycles, entries, strict=True):
        lifecycle.hooks.check_state_dict(entry["callbacks"])
        if entry["loss_replaced"] and lifecycle.cost_fn is lifecycle.first_cost_fn:
            warnings.warn(
                f"A callback had replaced the {lifecycle.view.level} loss of the saved run, and a "
                "checkpoint holds no functions. To resume exactly, build the optimizer with "
                "that loss.",
                BoatWarning,
                stacklevel=4,
            )
    Progress.from_state(state["progress"])
    random.Random().setstate(state["random"][0])


def load(outer: OuterLevel, path: str | os.PathLike[str]) -> None:
    communicator = outer.lifecycle.communicator
    with communicator.together("a checkpoint that was read"):
        communicator.barrier("a checkpoint")  # the first worker may still be writing it
        weights, state = archive.read(path)
        try:
            _check(outer, weights, state)
        except (AttributeError, KeyError, TypeError) as error:
            raise CheckpointError(
                f"{path} was not written by `outer.save`. Nothing was loaded."
            ) from error
    own, states = state["outer"], []
    with interrupts.deferred():
        parameters = _weights(outer)
        for name, array in weights.items():
            storage.write(parameters[name], array)
        outer.stages[-1].level.written.update(id(parameters[n]) for n in state.get("written", ()))
        outer.optimizer.load_state_dict(own["optimizer"])
        outer.lifecycle.load(own, own["epoch"])
        for stage, level in zip(outer.stages, _levels(state), strict=True):
            stage.level.load(level["inner"], own["epoch"])
            _restore(stage.method, level["method"])
            arrays = level["method_state"]
            states.append(arrays and {name: lazy.array(array) for name, array in arrays.items()})
        outer.state = OuterState(tuple(states), own["iteration"], own.get("shapes", {}))
        outer.progress = Progress.from_state(state["progress"])
        if communicator.first or not communicator.sharded:
            set_random_state(state["random"])
        else:  # of the first worker's place in its own data, only the counts hold here
            places = outer.progress.positions
            places |= {name: Position(at.drawn, at.cuts) for name, at in places.items()}
