"""Finds out whether a user's optimizer honours a setting, by steps that are then undone."""

import copy
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import mindspore as ms
import numpy as np
from mindspore import Tensor

from boat_ms._mindspore import storage
from boat_ms._mindspore.optimizers import quiet, registered_parameters, uncompiled
from boat_ms._rules.families import Family
from boat_ms._rules.overrides import step_with
from boat_ms._rules.settings import Settings
from boat_ms._rules.state import own_parameters
from boat_ms._rules.stock import own_attributes

__all__ = ["ignores"]

# Most settings show at once. The long trial is for warm-ups, accumulation and steps by sign.
_LENGTHS = (2, 32)


def ignores(family: Family, name: str) -> bool:
    """Whether the parameters move, and move the same under two values of a setting."""
    for steps in _LENGTHS:
        end = _end(family, name, 0.125, steps)
        if end != _end(family, name, 0.875, steps):
            return False
    return end != _end(family, name, 0.125, 0)


def _end(family: Family, name: str, value: float, steps: int) -> bytes:
    """A digest of the parameters after so many steps along random gradients."""
    rng, digest = np.random.default_rng(0), hashlib.sha256()
    with _undone(family), quiet(), uncompiled(family.optimizer):
        settings = Settings(family)
        # The rate in force may be zero, or a list that runs out.
        for key, number in ({"lr": 0.01} | {name: value}).items():
            settings.put(key, [number] * len(family.groups))
        for _ in range(steps):
            size = 10 ** rng.uniform(-2, 0)
            grads = (Tensor(rng.normal(0, size, p.shape), p.dtype) for p in family.parameters)
            step_with(family, settings, tuple(grads))
        for parameter in family.parameters:
            digest.update(parameter.asnumpy().tobytes())
    return digest.digest()


@contextmanager
def _undone(family: Family) -> Iterator[None]:
    """Put back the optimizer, its parameters and the global random generators afterwards."""
    optimizer = family.optimizer
    parameters = own_parameters(optimizer, []).values()
    values = [parameter.asnumpy().copy() for parameter in parameters]
    tables = [(table, dict(table)) for table in (vars(optimizer), registered_parameters(optimizer))]
    generators = random.getstate(), np.random.get_state(), ms.get_rng_state()
    try:
        # The trial works on copies of the Python state, which share the Parameters.
        shared = {id(each): each for each in (optimizer, *parameters)}
        for name in {*own_attributes(optimizer), "param_groups"} & vars(optimizer).keys():
            with suppress(Exception):  # An operator or a file, which holds no state of the step.
                vars(optimizer)[name] = copy.deepcopy(vars(optimizer)[name], dict(shared))
        yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)
        for parameter, value in zip(parameters, values, strict=True):
            storage.write(parameter, value)
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        ms.set_rng_state(generators[2])
