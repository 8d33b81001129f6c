"""What an optimizer tells a callback when it is attached, and what the callback answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from boat_ms.callbacks._events import Event, Phase
from boat_ms.callbacks._protocol import OptimizerView

__all__ = ["FitPlan", "Host", "Route", "Subscription"]

Route = tuple[Event, Phase]


@dataclass(frozen=True)
class FitPlan:
    """The arguments of the running ``fit``. What is not known is None."""

    last_epoch: int | None = None
    epoch_steps: int | None = None
    train_data: Any = None
    validation: Any = None


@dataclass
class Host:
    """What built-in callbacks need to know of an optimizer, beyond its public attributes."""

    level: str
    loss: Callable[..., Any] | None = None
    workers: int = 1
    first_worker: bool = True
    #: Adds up each worker's sums over a validation pass.
    pooled: Callable[[dict[str, Any]], dict[str, Any]] = dict
    plan: FitPlan = FitPlan()


@dataclass(frozen=True)
class Subscription:
    """When one callback wants to run on one optimizer, and how to send it an event."""

    routes: frozenset[Route]
    steers: bool
    receive: Callable[[Event, Phase, OptimizerView], None]
    #: Whether anything could run on a step, given that the callback takes part in steps.
    may_fire: Callable[[int], bool]
    #: Whether a metric that takes work to compute might be looked at.
    may_read: Callable[[str], bool] = lambda metric: True
