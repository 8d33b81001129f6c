"""What a hypergradient method is."""

from __future__ import annotations

import abc
import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar

from boat_ms._engine.transforms.lazy import Array
from boat_ms.errors import BoatValueError
from boat_ms.linalg import Solution
from boat_ms.methods._iterates import Iterate
from boat_ms.methods._problem import Bilevel

#: What a method carries from one outer step to the next. It goes into checkpoints.
State = dict[str, Array]


@dataclass(frozen=True)
class Setup:
    """The facts about a problem that decide whether a method suits it."""

    #: The number of inner steps.
    steps: int
    warm_start: bool
    #: Some parameter is held by both levels.
    initialisation: bool
    #: An inner learning rate depends on the outer parameters.
    learned_rate: bool
    #: The inner level has constraints.
    constrained: bool
    #: The inner optimizer decays weights as AdamW does, so it minimises no loss.
    decoupled_decay: bool
    #: The step is over ``Tasks``. This is known only once a step is asked for.
    tasks: bool
    outer_size: int
    inner_size: int
    #: The inner optimizer rescales gradients, as Adam does, so its rate is no plain descent's.
    adaptive: bool = False
    #: How many numbers both levels hold.
    shared_size: int = 0
    outer_shapes: tuple[tuple[int, ...], ...] = ()
    inner_shapes: tuple[tuple[int, ...], ...] = ()
    #: The inner level has a ``transform=``, and a ``prox=``.
    transformed: bool = False
    proximal: bool = False


@dataclass(frozen=True)
class Estimate:
    """A method's answer for one outer step.

    Attributes:
        grad: The hypergradient.
        end: The inner level's new state. The losses are reported here, unless ``at`` is given.
        state: What the method gets back at the next step.
        solve: The linear solve, if there was one, whose status the user is told.
        at: The inner parameters at which to report the losses.
        start_grad: The derivative of ``F`` in the start of the solve, if it came for free.
    """

    grad: Array
    end: Iterate
    state: State = field(default_factory=dict)
    solve: Solution | None = None
    at: Array | None = None
    start_grad: Array | None = None


class Method(abc.ABC):
    """A way to estimate the hypergradient. Write :meth:`hypergradient`; the rest is optional.

    A method holds options only, as attributes that may change between steps. What it remembers
    goes in ``Estimate.state``, so a failed step changes nothing and a checkpoint holds it all.
    """

    #: Whether the estimate stays valid when an inner callback changes a gradient.
    allows_changed_gradients: ClassVar[bool] = False
    #: Whether :meth:`hypergradient` takes just the plain inner steps, all of them, from
    #: ``problem.start``. GDA, DI, PTT and IAD can wrap such a method.
    nested: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._check_options()

    def _check_options(self) -> None:
        """Raise if an option is not valid, whatever the problem."""
        return

    def _real_steps(self, steps: int) -> int:
        """How many inner steps a built-in method takes, so how many batches it draws."""
        return steps

    def check(self, setup: Setup) -> None:
        """Raise, with the reason, if the options or the problem do not suit this method.

        It is called when the optimizer is built, and again before every step.
        """
        return

    def initial_state(self, problem: Bilevel) -> State:
        """The state before the first step. A method that has one cannot run over ``Tasks``."""
        return {}

    def dynamics(self, problem: Bilevel, state: State) -> Bilevel:
        """The problem that :meth:`hypergradient` gets: change the steps' loss or start here."""
        return problem

    def adaptation(self, problem: Bilevel) -> Bilevel:
        """The problem that ``outer.evaluate`` solves. It must leave ``F`` out of the steps."""
        return problem

    @abc.abstractmethod
    def hypergradient(self, problem: Bilevel, state: State) -> Estimate:
        """Advance the inner level and estimate the gradient of the outer loss in x."""

    def refuse(self, reason: str) -> BoatValueError:
        """The error for :meth:`check` to raise."""
        return BoatValueError(f"The outer method {type(self).__name__} cannot be used: {reason}")

    def options(self) -> dict[str, Any]:
        """The public attributes."""
        if dataclasses.is_dataclass(self):
            return {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}
