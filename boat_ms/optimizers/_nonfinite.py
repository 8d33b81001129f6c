"""Finds where a NaN or an infinity arose. None of it runs in an ordinary step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from boat_ms._engine.frontend.batch import FlatBatch, Stack
from boat_ms._engine.frontend.missing import NO_SAMPLES
from boat_ms.errors import NonFiniteError
from boat_ms.utils import op_utils

LOWER_RATE = "Lower the inner learning rate."
SINGULARITY = "Look for a logarithm, root or division of zero in the loss."


def error(where: str, remedy: str) -> NonFiniteError:
    return NonFiniteError(f"A NaN or infinity arose in {where}. Nothing was changed. {remedy}")


def finite(tensor: Tensor) -> bool:
    return bool(np.isfinite(tensor.asnumpy()).all())


def joint_norm(grads: Sequence[Tensor], names: Sequence[str], what: str) -> float:
    """The norm of all these gradients together, which must be finite."""
    norms = []
    for grad, name in zip(grads, names, strict=True):
        # Scaled, so that a large finite gradient can still be clipped.
        top = float(ops.abs(grad).max()) if grad.size else 0.0
        norms.append(top * float(op_utils.l2_reg([grad / (top or 1.0)])) ** 0.5)
        if not math.isfinite(norms[-1]):
            raise NonFiniteError(f"The {what} of {name!r} is not finite. Nothing was changed.")
    return math.hypot(*norms)


def inspect_parameters(*optimizers: Any) -> None:
    for each in optimizers:
        for name, parameter in zip(each.parameter_names, each.trainable_variables(), strict=True):
            if not finite(parameter):
                raise error(
                    f"the {each.level} parameter {name!r} before this step",
                    f"Load a checkpoint or reset it, and lower the {each.level} learning rate.",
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
        if not all(tensor.size for tensor in tensors):
            raise NonFiniteError(f"Nothing was changed. The {name} batch is empty: it {NO_SAMPLES}")
        if any(np.isnan(tensor.asnumpy()).any() for tensor in tensors):
            raise error(f"the {name} batch", "Clean the data.")
