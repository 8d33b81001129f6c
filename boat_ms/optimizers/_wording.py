"""The remedies that messages give, in the words of the interface that the user called."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from boat_ms.methods import Implicit, Method
from boat_ms.methods._options import parts


@dataclass(frozen=True)
class Wording:
    #: What the user calls a class of method, if not by its own name.
    names: Mapping[type, str] = field(default_factory=dict)
    #: A template for the largest ``step`` that converges.
    smaller_step: str = "Use step_size={step:.2g} or less, or None to have it chosen."
    regularise: str = (
        "`result.solve` has the residual. Give the method `damping`, add an L2 penalty to the "
        "inner loss, or take more inner steps."
    )
    converge: str = "Take more inner steps, raise the inner learning rate, or use Unroll."
    prox: str = "give the InnerOptimizer `prox=boat.L1(...)` or `boat.GroupLasso`"
    reach: str = (
        "Read them in a loss, through its `hyper` argument. To learn a rate, pass `learning_rate=` "
        "to the InnerOptimizer."
    )

    def solver(self, method: Method) -> str:
        """The name of the part of a method that solves its linear system."""
        every = parts(method)
        kind = type(next((part for part in every[::-1] if isinstance(part, Implicit)), every[-1]))
        return self.names.get(kind, kind.__name__)


_NATIVE = Wording()
_CURRENT = ContextVar("wording", default=_NATIVE)
current = _CURRENT.get


@contextlib.contextmanager
def using(wording: Wording) -> Iterator[None]:
    token = _CURRENT.set(wording)
    try:
        yield
    finally:
        _CURRENT.reset(token)
