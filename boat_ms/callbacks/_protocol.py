"""The optimizer as callbacks see it."""

import os
from typing import Any, Protocol

from mindspore import Parameter, Tensor, nn

__all__ = ["OptimizerView", "OuterOptimizerView"]


class OptimizerView(Protocol):
    """What a callback may use of either level.

    While a callback runs, the level's Parameters hold the current iterate.
    """

    batch: Any
    """The step's data, assignable at ``STEP_BEGIN``.

    An outer step has the pair ``(train_batch, val_batch)``. An inner step and a validation
    step have a single batch. A batch may be a ``Tasks``.
    """

    @property
    def level(self) -> str:
        """``"inner"`` or ``"outer"``."""

    @property
    def step_count(self) -> int:
        """The current step, or between steps the last one, from 1 over the whole run."""

    @property
    def epoch(self) -> int:
        """The current epoch, from 1."""

    @property
    def total_steps(self) -> int | None:
        """How many steps this fit will take, if known."""

    @property
    def callback_history(self) -> dict[str, list[Any]]:
        """What each callback's ``call`` has returned, by tag."""

    @property
    def metrics(self) -> dict[str, float]:
        """The figures of this step or validation pass. Callbacks may add to them.

        An inner step has ``inner_loss``, and a validation step ``validation_loss``. An outer
        step has ``outer_loss``, ``inner_loss`` and, if the method gives them,
        ``inner_residual``, ``solve_residual``, ``direct_norm`` and ``indirect_norm``. At
        ``EPOCH_END`` they are means.
        """

    @property
    def model(self) -> nn.Cell:
        """This level's Cell."""

    @property
    def optimizer(self) -> Any:
        """The stock MindSpore optimizer."""

    @property
    def parameter_names(self) -> list[str]:
        """A unique name for each of ``trainable_variables()``."""

    @property
    def grads(self) -> list[Tensor]:
        """The gradients, from ``BACKWARD_END`` on. Change them in ``update_grads`` only."""

    def trainable_variables(self) -> list[Parameter]:
        """Return the parameters that this level optimises."""

    def get_lr(self) -> float:
        """Return the learning rate."""

    def set_lr(self, value: float, /) -> None:
        """Set the learning rate."""

    def set_momentum(self, value: float, /) -> None:
        """Set the momentum."""

    def set_weight_decay(self, value: float, /) -> None:
        """Set the weight decay."""

    def set_lr_group(self, group: int, value: float, /) -> None:
        """Set the learning rate of one parameter group."""

    def set_momentum_group(self, group: int, value: float, /) -> None:
        """Set the momentum of one parameter group."""

    def set_weight_decay_group(self, group: int, value: float, /) -> None:
        """Set the weight decay of one parameter group."""


class OuterOptimizerView(OptimizerView, Protocol):
    """What a callback may use of the outer level."""

    @property
    def inner(self) -> OptimizerView:
        """The inner level."""

    @property
    def method(self) -> Any:
        """The hypergradient method. Its options are attributes, assignable between steps."""

    def save(self, path: str | os.PathLike[str], /, *, frozen: bool = True) -> None:
        """Write a checkpoint."""
