"""An outer model that is the initialisation of a separate inner one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from boat_ms.methods._base import Method, Setup, State
from boat_ms.methods._problem import Bilevel
from boat_ms.methods._wrapper import Wrapper


@dataclass
class IAD(Wrapper):
    """Start each inner solve from the outer parameters, ``y_0 = x``, pairing them in order.

    A parameter that both optimizers hold is an initialisation anyway, and then this changes
    nothing. It serves two models of the same shape. ``IAD(Unroll())`` is MAML.

    Finn et al. 2017, *Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks*.

    Args:
        method: :class:`Unroll` (the default), :class:`FirstOrder`, :class:`IMAML` or
            :class:`Reptile`.

    Example:
        >>> from boat_ms.methods import IAD, FirstOrder
        >>> method = IAD(FirstOrder())
    """

    def check(self, setup: Setup) -> None:
        super().check(setup if setup.initialisation else paired(self, setup))

    def dynamics(self, problem: Bilevel, state: State) -> Bilevel:
        return self.method.dynamics(problem.initialised_by_x(), state)

    def adaptation(self, problem: Bilevel) -> Bilevel:
        return self.method.adaptation(problem.initialised_by_x())


def paired(method: Method, setup: Setup) -> Setup:
    """The setup once each outer parameter stands for the inner one in its place."""
    if setup.outer_shapes != setup.inner_shapes:
        raise method.refuse(
            "it pairs the outer and inner parameters in order, but their shapes are "
            f"{list(setup.outer_shapes)} and {list(setup.inner_shapes)}. Use models of one shape."
        )
    return replace(setup, initialisation=True, shared_size=setup.outer_size)
