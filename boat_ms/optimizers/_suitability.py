"""Whether each inner level's method suits the level's options and its place among the levels."""

from __future__ import annotations

from collections.abc import Sequence

from boat_ms import methods
from boat_ms.methods import Method, _options
from boat_ms.methods._wrapper import Wrapper
from boat_ms.optimizers._runner import Stage

# These differentiate the steps as they are taken, or do not differentiate them.
_FOLLOW_STEPS = (methods.Unroll, methods.Forward, methods.FD, methods.FirstOrder, methods.Reptile)
_FOLLOW_STEPS += (methods.ALTO,)  # type: ignore[assignment]


def core(method: Method) -> Method:
    """The method inside all wrappers and IMAML."""
    if isinstance(method, Wrapper):
        return core(method.method)
    return core(method.solver) if isinstance(method, methods.IMAML) else method


def require(stages: Sequence[Stage], *, tasks: bool) -> None:
    for stage in stages:
        method, spec = stage.method, stage.level.spec
        setup = stage.link.setup(stage.level.steps, tasks=tasks)
        if spec.solver is not None and not isinstance(method, methods.Implicit):
            raise method.refuse(
                f"{type(spec.solver).__name__} gives only the solution, with no steps to follow. "
                "Use an implicit method, such as CG."
            )
        _options.verify(method, setup)
        if stage is not stages[-1]:
            _require_end_only(method)
        if not (setup.transformed or setup.proximal) or isinstance(
            inside := core(method), _FOLLOW_STEPS
        ):
            continue
        option = "prox" if setup.proximal else "transform"
        if not isinstance(inside, methods.Implicit):
            raise method.refuse(f"it cannot follow the inner `{option}`. Use Unroll or CG.")
        if setup.transformed and (setup.constrained or spec.optimizer.rule.decay):
            raise method.refuse(
                "beside weight decay, constraints or `prox`, an inner `transform` moves the point "
                "where the solve comes to rest. Put the penalty in the inner loss, or use Unroll."
            )
        if setup.transformed and not stage.link.keeps_stationary_points(setup.steps):
            raise method.refuse(
                "the inner `transform` changes where the solve comes to rest: it must give zero "
                "for a gradient of zero, and for no other. Use Unroll."
            )


def _require_end_only(method: Method) -> None:
    mixing = methods.GDA | methods.PTT
    if not method.nested or any(isinstance(part, mixing) for part in _options.parts(method)):
        raise method.refuse(
            "it uses the outer loss during its solve, and for a level that others follow that "
            "loss is known only at the end. Use Unroll or CG for this level."
        )
