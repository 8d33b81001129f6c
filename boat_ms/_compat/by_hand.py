"""Serves gm and na operations that a program calls itself, without a ``Problem``.

The native optimizers take the lower steps and differentiate them in one piece. So the lower
chain leaves a note of where it started, and the upper chain solves again from there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mindspore import Tensor

from boat_ms._compat import keys, selection
from boat_ms._compat.driver import Driver, held
from boat_ms._mindspore import storage
from boat_ms.errors import BoatValueError
from boat_ms.methods import Method
from boat_ms.utils import op_utils

_NOTE = "_last_lower_solve"


class _Note(NamedTuple):
    operations: tuple[Any, ...]
    start: list[Any]
    iteration: int


def require_own_model(operation: Any, auxiliary_model: Any) -> None:
    if auxiliary_model is not None and auxiliary_model is not operation.ll_model:
        raise BoatValueError(
            "auxiliary_model must be None or the lower model: the operations work on the lower "
            "model itself, and need no functional copy."
        )


class ByHand:
    """Runs the chains that end in one operation, its owner."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._driver: Driver | None = None
        self._key: list[int] = []
        self._other_chain: list[Any] | None = None

    def _driver_for(self, gm: Sequence[Any], na: Sequence[Any], steps: int) -> Driver:
        """A driver that lasts as long as the chain is the same."""
        key = [*map(id, gm), *map(id, na), steps]
        if self._driver is None or self._key != key:
            selection.check(self._owner.solver_config, gm, na, steps)
            self._driver, self._key = Driver([*gm, *na], self._owner, steps), key
        return self._driver

    def _companions(self, key: str, default: str, **arguments: Any) -> list[Any]:
        """The other chain's operations, from the configuration."""
        if self._other_chain is None:
            config = self._owner.solver_config
            names = ("ll_objective", "ul_objective", "ll_model", "ul_model", "solver_config")
            arguments |= {name: getattr(self._owner, name) for name in names}
            found = selection.resolve(config, key, selection.listed(config, key) or [default])
            self._other_chain = [op if isinstance(op, Method) else op(**arguments) for op in found]
        return list(self._other_chain)

    def advance(self, gm: Sequence[Any], lower: Any, upper: Any, iteration: int) -> None:
        """Take the lower steps. DM, a single loop, moves the upper level too."""
        config = self._owner.solver_config
        variables = {"ll_var": held(config, "lower"), "ul_var": held(config, "upper")}
        na = self._companions("na_op", "RAD", **variables)
        driver = self._driver_for(gm, na, self._owner.lower_loop)
        driver.holding = "DM" not in driver.names
        start = op_utils.stop_grads(variables["ll_var"])
        grads = [getattr(parameter, "grad", None) for parameter in variables["ul_var"]]
        driver.step(lower, upper, iteration)
        for parameter, grad in zip(variables["ul_var"], grads, strict=True):
            parameter.grad = grad
        config[_NOTE] = _Note(tuple(gm), start, iteration)

    def differentiate(self, na: Sequence[Any], lower: Any, upper: Any) -> float:
        """Add the hypergradient to ``.grad``, and return the upper loss."""
        config = self._owner.solver_config
        note: _Note | None = config.get(_NOTE)
        if note is None:
            steps = keys.setting(config, "lower_iters")
            gm: Sequence[Any] = self._companions("gm_op", "NGD", lower_loop=steps)
        else:
            gm, steps = note.operations, note.operations[-1].lower_loop
        driver = self._driver_for(gm, na, steps)
        driver.holding = True
        if note is None:
            return driver.step(lower, upper, driver.outer.iteration)
        parameters = held(config, "lower")
        end = op_utils.stop_grads(parameters)
        _write(parameters, note.start)
        try:
            loss = driver.step(lower, upper, note.iteration)
        except BaseException:
            _write(parameters, end)
            raise
        del config[_NOTE]
        return loss


def _write(parameters: Sequence[Any], tensors: Sequence[Tensor | None]) -> None:
    for parameter, tensor in zip(parameters, tensors, strict=True):
        storage.write(parameter, tensor)
