"""What a checkpoint holds, and how it is checked before anything is loaded."""

from __future__ import annotations

import os
import random
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from mindspore import Parameter, Tensor, ops

from boat_ms._engine.transforms import xp
from boat_ms._engine.transforms.lazy import Array
from boat_ms._support import archive
from boat_ms.errors import BoatWarning, CheckpointError
from boat_ms.methods import Method
from boat_ms.optimizers import _interrupts as interrupts
from boat_ms.optimizers._data import Position, random_state, set_random_state
from boat_ms.optimizers._fit import Progress
from boat_ms.optimizers._level import unique_names

if TYPE_CHECKING:
    from boat_ms.optimizers.outer import OuterOptimizer

_REMEDY = "Nothing was loaded. Build the models and the optimizers as in the saved run."


def _weights(outer: OuterOptimizer) -> dict[str, Parameter]:
    """Every Parameter of both levels. The inner model's keep their names, for plain MindSpore."""
    found: dict[int, Parameter] = {}
    for level in outer.inner, outer:
        found.update((id(q), q) for q in level._every_parameter())
    return dict(zip(unique_names(q.name for q in found.values()), found.values(), strict=True))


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


def _problem(outer: OuterOptimizer) -> dict[str, Any]:
    """What must be the same for the saved vectors to mean the same."""
    names = {id(q): name for name, q in _weights(outer).items()}
    return {
        "outer parameters": [names[id(q)] for q in outer._space.parameters],
        "inner parameters": [names[id(q)] for q in outer.inner._space.parameters],
        "method": _kinds(_describe(outer.method)),
        "warm_start": outer.inner.warm_start,
    }


def _to_host(arrays: Mapping[str, Array]) -> dict[str, np.ndarray]:
    return {name: array.numpy() for name, array in arrays.items()}


def _to_device(arrays: Mapping[str, np.ndarray]) -> dict[str, Array]:
    return {name: xp.array(array) for name, array in arrays.items()}


def save(outer: OuterOptimizer, path: str | os.PathLike[str]) -> None:
    inner = outer.inner
    state = {
        "problem": _problem(outer),
        "outer": {
            "step_count": outer.step_count,
            "epoch": outer.epoch,
            "iteration": outer._iteration,
            "optimizer": outer._stock.state_dict(),
            "callbacks": outer._hooks.state_dict(),
            "loss_replaced": outer._cost_fn is not outer._first_cost_fn,
        },
        "inner": {
            "step_count": inner.step_count,
            "steps": inner.steps,
            "seed": inner._seed,
            "solves": inner._solves,
            "count": inner._count,
            "slots": _to_host(inner._slots),
            "origin": None if inner._origin is None else inner._origin.numpy(),
            "optimizer": inner._mirror.state_dict(),
            "callbacks": inner._hooks.state_dict(),
            "loss_replaced": inner._cost_fn is not inner._first_cost_fn,
        },
        "method": _describe(outer.method),
        "method_state": None if outer._state is None else _to_host(outer._state),
        "progress": outer._progress.state_dict(),
        "random": random_state(),
    }
    archive.write(path, {name: q.asnumpy() for name, q in _weights(outer).items()}, state)


def _check(outer: OuterOptimizer, weights: Mapping[str, np.ndarray], state: Any) -> None:
    own = _weights(outer)
    if odd := own.keys() ^ weights.keys():
        side = "this problem" if min(odd) in own else "the checkpoint"
        raise CheckpointError(f"Only {side} has the parameter {min(odd)!r}. {_REMEDY}")
    for name, parameter in own.items():
        now, saved = parameter.asnumpy(), weights[name]
        if (now.shape, now.dtype) != (saved.shape, saved.dtype):
            raise CheckpointError(
                f"Parameter {name!r} is {now.dtype} {now.shape}, but {saved.dtype} {saved.shape} "
                f"in the checkpoint. {_REMEDY}"
            )
    for what, mine in _problem(outer).items():
        if (theirs := state["problem"][what]) != mine:
            raise CheckpointError(f"The checkpoint's {what}: {theirs}. Here: {mine}. {_REMEDY}")
    _check_functions(outer.method, state["method"])
    for level in outer, outer.inner:
        level._driver.check_state_dict(state[level.level]["optimizer"])
    for level in outer, outer.inner:
        level._hooks.check_state_dict(state[level.level]["callbacks"])
        if state[level.level]["loss_replaced"] and level._cost_fn is level._first_cost_fn:
            warnings.warn(
                f"A callback had replaced the {level.level} loss of the saved run, and a "
                "checkpoint holds no functions. To resume exactly, build the optimizer with "
                "that loss.",
                BoatWarning,
                stacklevel=4,
            )
    Progress.from_state(state["progress"])
    random.Random().setstate(state["random"][0])


def load(outer: OuterOptimizer, path: str | os.PathLike[str]) -> None:
    team = outer._team
    with team.together("a checkpoint that was read"):
        team.barrier("a checkpoint")  # the first worker may still be writing it
        weights, state = archive.read(path)
        try:
            _check(outer, weights, state)
        except (KeyError, TypeError) as error:
            raise CheckpointError(
                f"{path} was not written by `outer.save`. Nothing was loaded."
            ) from error
    inner, of_outer, of_inner = outer.inner, state["outer"], state["inner"]
    with interrupts.deferred():
        for name, parameter in _weights(outer).items():
            ops.assign(parameter, Tensor(np.array(weights[name])))
        for level in outer, inner:
            level._driver.load_state_dict(state[level.level]["optimizer"])
            level._hooks.load_state_dict(state[level.level]["callbacks"])
            level.step_count, level.epoch = state[level.level]["step_count"], of_outer["epoch"]
        inner.steps, inner._count = of_inner["steps"], of_inner["count"]
        inner._seed, inner._solves = of_inner["seed"], of_inner["solves"]
        inner._slots = _to_device(of_inner["slots"])
        inner._origin = None if of_inner["origin"] is None else xp.array(of_inner["origin"])
        _restore(outer.method, state["method"])
        outer._state = None if state["method_state"] is None else _to_device(state["method_state"])
        outer._iteration = of_outer["iteration"]
        outer._progress = Progress.from_state(state["progress"])
        if team.first or not team.sharded:
            set_random_state(state["random"])
        else:  # of the first worker's place in its own data, only the counts hold here
            places = outer._progress.positions
            places |= {name: Position(at.drawn, at.cuts) for name, at in places.items()}
