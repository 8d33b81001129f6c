"""What the recipes add to an ``OuterOptimizer``."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from boat_ms.errors import BoatTypeError, BoatWarning, NonFiniteError
from boat_ms.optimizers._modes import idle_layer
from boat_ms.optimizers._results import History
from boat_ms.optimizers.outer import OuterOptimizer


def refuse(options: Mapping[str, Any], **instead: str) -> None:
    """Refuse the inner options that the recipe sets itself."""
    for name in options.keys() & instead.keys():
        raise BoatTypeError(f"This recipe sets the inner `{name}` itself. Pass `{instead[name]}`.")


class Recipe(OuterOptimizer):
    #: The argument that lowers the inner rate.
    _rate_argument = "`inner_optimizer`"
    _mode_checked = False

    @functools.wraps(OuterOptimizer.fit)
    def fit(self, train_data: Any, val_data: Any = None, **options: Any) -> History:
        self._check_mode(stacklevel=3)
        return super().fit(train_data, val_data, **options)

    def _step(self, *args: Any) -> None:
        self._check_mode(stacklevel=4)
        try:
            super()._step(*args)
        except NonFiniteError as error:
            error.args = (
                f"{error} A recipe's default rate suits centred inputs of about unit size: scale "
                f"the data, or set a lower rate with {self._rate_argument}.",
            )
            raise

    def _check_mode(self, stacklevel: int) -> None:
        if self._mode_checked:
            return
        self._mode_checked = True
        if (layer := idle_layer(self.inner.model, self.inner.batch_norm)) is not None:
            warnings.warn(
                "A new Cell is in evaluation mode, so the model trains with its "
                f"{type(layer).__name__} off. Call `model.set_train()` first, or "
                "`model.set_train(False)` if that is what you want.",
                BoatWarning,
                stacklevel=stacklevel,
            )
