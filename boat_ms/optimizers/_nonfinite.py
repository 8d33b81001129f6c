"""Finds where a NaN or an infinity arose. All but ``total`` stays out of an ordinary step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from mindspore import Tensor

from boat_ms._engine.frontend.batch import FlatBatch, Stack
from boat_ms._engine.transforms import lazy, xp
from boat_ms.errors import NonFiniteError

if TYPE_CHECKING:
    from boat_ms.optimizers._level import Level
    from boat_ms.optimizers.inner import InnerOptimizer

LOWER_RATE = "Lower the inner learning rate."
SINGULARITY = "Look for a logarithm, root or division of zero in the loss."


@xp.staged
def total(*vectors: Any) -> Any:
    """A number that is finite only if all the entries are."""
    first, *rest = [xp.sum(vector) for vector in vectors]
    return sum(rest, first)


def error(where: str, remedy: str) -> NonFiniteError:
    return NonFiniteError(f"A NaN or infinity arose in {where}. Nothing was changed. {remedy}")


def finite(tensor: Tensor) -> bool:
    return bool(np.isfinite(tensor.asnumpy()).all())


def inspect_parameters(*levels: Level) -> None:
    for level in levels:
        for name, parameter in zip(level.parameter_names, level._space.parameters, strict=True):
            if not finite(parameter):
                raise error(
                    f"the {level.level} parameter {name!r} before this step",
                    f"Load a checkpoint or reset it, and lower the {level.level} learning rate.",
                )


def inspect_squares(names: Iterable[str], grads: Iterable[Tensor]) -> None:
    """Adam and its kin square the gradient, and an overflow there turns the parameter to NaN."""
    for name, grad in zip(names, grads, strict=True):
        if (top := np.abs(grad.asnumpy()).max(initial=0)) > np.sqrt(np.finfo(np.float32).max):
            raise error(
                f"the square of the hypergradient of {name!r}, which reaches {top:.2g}",
                "Scale the data or the loss, lower the inner learning rate, or clip the gradient.",
            )


def inspect_batches(name: str, batches: Iterable[FlatBatch | Stack]) -> None:
    # Only for a NaN: an infinity may be meant, as in an attention mask.
    for batch in batches:
        tensors = batch.tensors if isinstance(batch, Stack) else batch.tensors()
        if any(np.isnan(tensor.asnumpy()).any() for tensor in tensors):
            raise error(f"the {name} batch", "Clean the data.")


def inspect_solve(
    inner: InnerOptimizer, batch: FlatBatch | Stack, steps: int, **options: Any
) -> None:
    """Run plain inner steps again, and raise at the first value that is not finite."""
    inspect_parameters(inner)
    inspect_batches("training", [batch])
    lazy.interpret()
    inner._solve(batch, real=False, careful=True, **options).run(steps)
