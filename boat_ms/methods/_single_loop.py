"""What the methods share that move vectors of their own along with the inner steps."""

from __future__ import annotations

from typing import Any

from boat_ms.methods._iterates import Iterate
from boat_ms.methods._problem import Bilevel, Body


def rate_of(lr: Any, problem: Bilevel, point: Iterate) -> Any:
    """A method's own rate, which by default is the inner optimizer's."""
    return problem.learning_rate(point) if lr is None else lr


def repeat(problem: Bilevel, body: Body, carry: Any) -> tuple[Iterate, Any, Any]:
    """As ``problem.scan`` from the start, but with the output of the last step only."""
    last = problem.steps - 1

    def silent(*args: Any) -> tuple[Iterate, Any, None]:
        return *body(*args)[:2], None

    point, carry, _ = problem.scan(silent, problem.start, carry, steps=last)
    return body(point, carry, last)
