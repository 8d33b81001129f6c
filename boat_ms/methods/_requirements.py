"""Conditions that several methods put on their options and on a problem."""

from __future__ import annotations

from typing import Any

from boat_ms._support import checks
from boat_ms.errors import BoatTypeError, BoatValueError
from boat_ms.methods._base import Method, Setup


def _label(method: Method, name: str) -> tuple[str, Any]:
    return f"{type(method).__name__}'s {name}", getattr(method, name)


def positive(method: Method, *names: str) -> None:
    for name in names:
        checks.number(*_label(method, name), positive=True)


def positive_or_none(method: Method, *names: str) -> None:
    positive(method, *(name for name in names if getattr(method, name) is not None))


def not_negative(method: Method, *names: str) -> None:
    for name in names:
        checks.number(*_label(method, name))


def fraction(method: Method, *names: str) -> None:
    for name in names:
        label, value = _label(method, name)
        if checks.number(label, value) > 1:
            raise BoatValueError(f"{label} must be at most 1, not {value}.")


def count(method: Method, name: str, least: int = 0) -> None:
    checks.count(*_label(method, name), least)


def choice(method: Method, name: str, *allowed: Any) -> None:
    checks.choice(*_label(method, name), *allowed)


def flags(method: Method, *names: str) -> None:
    for name in names:
        choice(method, name, True, False)


def function_or_none(method: Method, name: str) -> None:
    label, value = _label(method, name)
    if value is not None and not callable(value):
        raise BoatTypeError(f"{label} must be a function or None, not {value!r}.")


def inner_steps(method: Method, setup: Setup) -> None:
    if not setup.steps:
        raise method.refuse("it needs at least one inner step. Raise the inner `steps`.")


def initialisation(method: Method, setup: Setup) -> None:
    if not setup.initialisation:
        raise method.refuse(
            "it learns an initialisation, but no parameter is held by both optimizers. Give both "
            "the model's parameters, or wrap the method in IAD to start from a copy of the model."
        )


def fixed_rate(method: Method, setup: Setup) -> None:
    if setup.learned_rate:
        raise method.refuse("it would give the learned inner rate no gradient. Use Unroll.")


def minimiser(method: Method, setup: Setup) -> None:
    """The method takes y for a minimiser of f, however it was reached."""
    if setup.initialisation:
        raise method.refuse(
            "both optimizers hold a parameter, so it is an initialisation, and a converged "
            "solve does not depend on where it started. Use Unroll or IMAML."
        )
    if setup.learned_rate:
        raise method.refuse("a converged solve does not depend on its learning rate. Use Unroll.")
    if setup.decoupled_decay:
        raise method.refuse(
            "with decoupled weight decay, as in AdamW, the inner solve minimises no loss. "
            "Put the penalty in the inner loss, or use Unroll or CG."
        )


def single_loop(method: Method, setup: Setup) -> None:
    """The method moves y and x together, so y converges only over many outer steps."""
    minimiser(method, setup)
    inner_steps(method, setup)
    if not setup.warm_start or setup.tasks:
        cause = "Tasks are new at each one" if setup.tasks else "warm_start=False drops them"
        raise method.refuse(
            f"it carries the inner parameters from one outer step to the next, and {cause}. "
            "Use one warm-started problem, or Unroll or CG."
        )


def rate_for_copy(method: Method, setup: Setup, lr: float | None) -> None:
    """The method's answer is the gap between y and a copy of it that takes plain steps."""
    if lr is None and setup.adaptive:
        raise method.refuse(
            "its copy of the inner parameters takes plain gradient steps, and at the rate of an "
            "adaptive inner optimizer it would fall far behind. Give `lr`, or use SGD inside."
        )
