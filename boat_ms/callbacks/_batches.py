"""Callbacks that look at a step's batch or move it."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np

from boat_ms._support import tree
from boat_ms.callbacks._arguments import check_callable, check_choice
from boat_ms.callbacks._base import TRAINING, Callback, handles
from boat_ms.callbacks._events import Event, Phase
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.callbacks._subscription import Host, Subscription
from boat_ms.callbacks._values import to_numpy
from boat_ms.errors import BoatValueError, BoatWarning
from boat_ms.tasks import Tasks, map_tasks, stacked_batch

__all__ = ["SanityCheck", "ToDevice"]


def _arrays(batch: Any, where: str) -> Iterator[tuple[str, Any]]:
    """Each Tensor or array of a batch, with the expression that reaches it."""
    for path, node, _ in tree.walk(batch):
        place = where + "".join(f"[{key!r}]" for key in path)
        if isinstance(node, Tasks):
            whole = stacked_batch(node)
            yield from _arrays(list(node) if whole is None else whole.batch, place)
        elif isinstance(node, ms.Tensor | np.ndarray):
            yield place, node


class ToDevice(Callback):
    """Turns the arrays of each batch into Tensors on the device, keeping the batch's structure.

    Args:
        device: ``"CPU"``, ``"GPU"`` or ``"Ascend"``. MindSpore moves Tensors only to the host
            or to the device that ``mindspore.set_device`` chose, which is the default.
        float_dtype: A dtype for all floating-point arrays. By default they keep their own,
            except that NumPy's float64 becomes float32.
        tag: The class name, by default.

    Example:
        >>> from boat_ms.callbacks import ToDevice
        >>> callback = ToDevice("CPU")
    """

    order = -30

    def __init__(
        self, device: str | None = None, *, float_dtype: Any = None, tag: str | None = None
    ) -> None:
        super().__init__(tag)
        if device is not None:
            check_choice(self, "device", device, "CPU", "GPU", "Ascend")
        self.device = device
        self.float_dtype = float_dtype

    @handles(Event.STEP_BEGIN)
    def _move(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        current = ms.get_current_device().device_target
        device = self.device or current
        if device not in ("CPU", current):
            raise BoatValueError(
                f"ToDevice cannot move {optimizer.level} batches to {device}, as MindSpore runs "
                f"on {current}. Call mindspore.set_device({device!r}) before building the models."
            )

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Mapping):  # one that is no dict, as a tokenizer gives
                return tree.map(move, dict(leaf))
            return self._moved(leaf, device) if isinstance(leaf, ms.Tensor | np.ndarray) else leaf

        optimizer.batch = map_tasks(lambda batch: tree.map(move, batch), optimizer.batch)

    def _moved(self, array: Any, device: str) -> Any:
        if isinstance(array, np.ndarray):
            if array.dtype.kind not in "biufc":
                return array
            narrow = array.dtype == np.float64 and self.float_dtype is None
            array = ms.Tensor(np.array(array, np.float32 if narrow else None, order="C"))
        if self.float_dtype is not None and array.is_floating_point():
            array = array.astype(self.float_dtype)
        return array if str(array.device).split(":")[0] == device else array.move_to(device)


class SanityCheck(Callback):
    """Checks the first step and the first validation batch, and then costs nothing.

    It raises for an array that is empty or holds a NaN or an infinity, and for a failed check
    of yours. It warns if all of the first gradient is zero.

    Args:
        checks: Your own checks by name. Each takes the optimizer at ``STEP_BEGIN`` of the
            first training step, and returns whether all is well.
        tag: The class name, by default.

    Example:
        >>> from boat_ms.callbacks import SanityCheck
        >>> check = SanityCheck({"pixels are scaled": lambda opt: opt.batch[0][0].max() <= 1})
    """

    order = -25

    def __init__(
        self,
        checks: Mapping[str, Callable[[OptimizerView], Any]] | None = None,
        *,
        tag: str | None = None,
    ) -> None:
        super().__init__(tag)
        self.checks = dict(checks or {})
        for name, check in self.checks.items():
            check_callable(self, f"the check {name!r}", check)
        self._passed: set[str] = set()
        self._levels: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        """Return the phases that have passed."""
        return {"passed": sorted(self._passed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the phases that have passed."""
        self._passed = set(state["passed"])

    def _subscribe(self, host: Host) -> Subscription:
        subscription = super()._subscribe(host)
        self._levels.add(host.level)
        return replace(subscription, may_fire=lambda step: not self._levels <= self._passed)

    @handles(Event.STEP_BEGIN)
    def _check_batch(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        # There is no batch when gradients that were set by hand are applied.
        if phase.value in self._passed or (phase is Phase.OUTER and optimizer.batch is None):
            return
        problems: list[str] = []

        def inspect(value: Any, where: str) -> None:
            array = to_numpy(value)
            if array.size == 0:
                problems.append(f"{where} is empty, with shape {array.shape}")
            elif array.dtype.kind in "fc" and (count := np.count_nonzero(~np.isfinite(array))):
                problems.append(f"{where} has {count} NaN or infinite values of {array.size}")

        batches: Sequence[Any] = optimizer.batch if phase is Phase.OUTER else [optimizer.batch]
        names = ("train_batch", "val_batch") if phase is Phase.OUTER else ("batch",)
        for name, batch in zip(names, batches, strict=True):
            for where, array in _arrays(batch, name):
                inspect(array, where)
        if phase is not Phase.VALIDATION and not problems:
            problems += [
                f"the check {n!r} failed" for n, c in self.checks.items() if not c(optimizer)
            ]
        if problems:
            raise BoatValueError(
                f"The first {phase.value} step failed its sanity check: {'; '.join(problems)}. "
                "Correct the data, or remove SanityCheck if this is intended."
            )
        if phase is Phase.VALIDATION:
            self._passed.add(phase.value)

    @handles(Event.BACKWARD_END, phase=TRAINING)
    def _check_gradient(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        if phase.value in self._passed:
            return
        self._passed.add(phase.value)
        if not any(to_numpy(grad).any() for grad in optimizer.grads):
            warnings.warn(
                f"The first {phase.value} gradient is zero for every parameter "
                f"({', '.join(optimizer.parameter_names)}). Check that the losses use them, and "
                "that they do not start at a stationary point.",
                BoatWarning,
                stacklevel=2,
            )
