"""Train and evaluation mode, which MindSpore leaves to the user and which fail silently."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mindspore import Tensor, nn

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def _has_statistics(cell: nn.Cell) -> bool:
    return hasattr(cell, "moving_mean") or hasattr(cell, "running_mean")


@contextlib.contextmanager
def predicting(model: nn.Cell, *, batch_statistics: bool = False) -> Iterator[nn.Cell]:
    """Evaluation mode for a while, except that BatchNorm keeps its mode or uses the batch."""
    modes = [(cell, cell.training) for _, cell in model.cells_and_names()]
    try:
        for cell, training in modes:  # parents come first
            _set_mode(cell, _has_statistics(cell) and (training or batch_statistics))
        yield model
    finally:
        for cell, training in modes:
            _set_mode(cell, training)


def _set_mode(cell: nn.Cell, training: bool) -> None:
    if cell.training != training:
        cell.set_train(training)


def without_dropout(loss: Callable[[Any, Any, Any], Tensor]) -> Callable[[Any, Any, Any], Tensor]:
    """The loss of the model as it will be used."""

    def judged(batch: Any, hyper: Any, model: Any) -> Tensor:
        with predicting(model):
            return loss(batch, hyper, model)

    return judged


def idle_layer(model: nn.Cell, batch_norm: str) -> nn.Cell | None:
    """A layer that does nothing only because nobody has set its mode."""
    for _, cell in model.cells_and_names():
        follows = isinstance(cell, _DROPOUTS) or (batch_norm == "running" and _has_statistics(cell))
        if follows and not cell.training and "training" not in cell.get_flags():
            return cell
    return None
