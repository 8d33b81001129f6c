"""Methods that modify another one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from boat_ms.errors import BoatTypeError
from boat_ms.methods._base import Estimate, Method, Setup, State
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._unroll import Unroll


@dataclass
class Wrapper(Method):
    """Passes everything on to ``method``. Wrappers give the same result in any order."""

    method: Method = field(default_factory=Unroll)

    nested: ClassVar[bool] = True

    def _check_options(self) -> None:
        name, part = type(self).__name__, self.method
        if not isinstance(part, Method):
            raise BoatTypeError(f"{name} wraps a method object such as Unroll(), not {part!r}.")
        if not part.nested:
            raise self.refuse(
                f"it changes a plain inner solve, and {type(part).__name__} moves the inner "
                "parameters by a rule of its own. Wrap Unroll, CG or another nested method. "
                "(DM mixes in the outer loss through its own option `mu`.)"
            )
        kinds = {name}
        while isinstance(part, Wrapper):
            if type(part).__name__ == name:
                raise self.refuse("it is applied twice. Remove one.")
            kinds.add(type(part).__name__)
            part = part.method
        if {"DI", "IAD"} <= kinds:
            raise self.refuse("DI and IAD both choose where the inner solve starts. Remove one.")

    def check(self, setup: Setup) -> None:
        self.method.check(setup)

    def initial_state(self, problem: Bilevel) -> State:
        return self.method.initial_state(problem)

    def dynamics(self, problem: Bilevel, state: State) -> Bilevel:
        return self.method.dynamics(problem, state)

    def adaptation(self, problem: Bilevel) -> Bilevel:
        return self.method.adaptation(problem)

    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        return self.method.hypergradient(problem, state)
