"""Runs a first-order operation that the user wrote."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mindspore import ops

from boat_ms._compat.driver import Driver, optimizer
from boat_ms._mindspore import storage
from boat_ms._rules import NativeOptimizer
from boat_ms.errors import BoatTypeError
from boat_ms.methods import CG
from boat_ms.utils import op_utils


class Custom:
    """Calls ``optimize``, under either of BOAT's two conventions for it.

    Args:
        operation: The user's object.
        owner: The objectives, models, variables and ``solver_config``, as attributes.
        inherited: The driver of the built-in operation that it derives from, if any.
    """

    def __init__(self, operation: Any, owner: Any, inherited: Driver | None) -> None:
        self._operation, self._owner, self._inherited = operation, owner, inherited
        self._stock: NativeOptimizer | None = None
        self._implicit: Driver | None = None

    @property
    def _upper(self) -> NativeOptimizer:
        # Made late, since an operation that steps by itself needs no optimizer.
        self._stock = self._stock or NativeOptimizer(optimizer(self._owner.solver_config, "upper"))
        return self._stock

    def step(self, lower: Any, upper: Any, iteration: int, *, holding: bool) -> float:
        """If ``holding``, the upper level stays and its ``.grad`` get the hypergradient."""
        variables, config = self._owner.ul_var, self._owner.solver_config
        if holding:
            before, grads = op_utils.stop_grads(variables), _grads(variables)
            state = None if config.get("upper_level_opt") is None else self._upper.state_dict()
        steps = self._inherited_steps()
        result = self._operation.optimize(lower, upper, iteration)
        left_gradient = isinstance(result, Mapping)
        loss = self._loss(result.get("upper_loss") if left_gradient else result)
        if self._inherited_steps() != steps:
            return loss  # the built-in `optimize` ran, which honours `holding` itself
        if holding and not left_gradient:
            for parameter, value, grad in zip(variables, before, grads, strict=True):
                storage.write(parameter, value)
                parameter.grad = grad
            if state is not None:
                self._upper.load_state_dict(state)
            self._differentiate(lower, upper, iteration)
        elif left_gradient and not holding and any(g is not None for g in _grads(variables)):
            parameters = self._upper.parameters
            pairs = zip(parameters, _grads(parameters), strict=True)
            self._upper.apply([ops.zeros_like(q) if grad is None else grad for q, grad in pairs])
            for parameter in parameters:
                parameter.grad = None
        return loss

    def _inherited_steps(self) -> int:
        return 0 if self._inherited is None else self._inherited.outer.step_count

    def _differentiate(self, lower: Any, upper: Any, iteration: int) -> None:
        """The operation tells no gradient, so take the implicit one where it left y."""
        self._implicit = self._implicit or Driver([CG(steps=50)], self._owner, 0)
        self._implicit.holding = True
        self._implicit.step(lower, upper, iteration, keep=False)

    def _loss(self, value: Any) -> float:
        try:
            return float("nan" if value is None else value)
        except (TypeError, ValueError):
            raise BoatTypeError(
                f"{type(self._operation).__name__}.optimize returned {value!r}. It must return the "
                'upper loss, as a number or as {"upper_loss": number}.'
            ) from None


def _grads(parameters: Any) -> list[Any]:
    return [getattr(parameter, "grad", None) for parameter in parameters]
