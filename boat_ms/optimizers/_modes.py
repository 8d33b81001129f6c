"""Train and evaluation mode, which MindSpore leaves to the user and which fail silently."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mindspore import Tensor, nn

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def has_statistics(cell: nn.Cell) -> bool:
    return hasattr(cell, "moving_mean") or hasattr(cell, "running_mean")


@contextlib.contextmanager
def switched(model: Any, *, statistics: bool | None, others: bool | None) -> Iterator[None]:
    """For a while, the mode of the layers with statistics and of the others. None keeps it."""
    cells = model.cells_and_names() if isinstance(model, nn.Cell) else ()
    modes = [(cell, cell.training) for _, cell in cells]
    try:
        for cell, training in modes:  # parents come first
            wanted = statistics if has_statistics(cell) else others
            _set_mode(cell, training if wanted is None else wanted)
        yield
    finally:
        for cell, training in modes:
            _set_mode(cell, training)


def _set_mode(cell: nn.Cell, training: bool) -> None:
    if cell.training != training:
        cell.set_train(training)


def predicting(model: Any) -> contextlib.AbstractContextManager[None]:
    """Evaluation mode for a while, except that BatchNorm keeps its mode."""
    return switched(model, statistics=None, others=False)


def without_dropout(loss: Callable[[Any, Any, Any], Tensor]) -> Callable[[Any, Any, Any], Tensor]:
    """The loss of the model as it will be used."""

    def judged(batch: Any, hyper: Any, model: Any) -> Tensor:
        with predicting(model):
            return loss(batch, hyper, model)

    return judged


def idle_layer(model: nn.Cell, batch_norm: str) -> nn.Cell | None:
    """A layer that does nothing only because nobody has set its mode."""
    for _, cell in model.cells_and_names():
        follows = isinstance(cell, _DROPOUTS) or (batch_norm == "running" and has_statistics(cell))
        if follows and not cell.training and "training" not in cell.get_flags():
            return cell
    return None
