"""The callback that feeds a `GradientFlowAnalyzer`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from boat_ms.callbacks._base import TRAINING, Callback, handles
from boat_ms.callbacks._events import Event, Phase
from boat_ms.callbacks._protocol import OptimizerView
from boat_ms.callbacks._subscription import Host, Subscription
from boat_ms.callbacks._values import to_numpy
from boat_ms.diagnostics import GradientFlowAnalyzer
from boat_ms.errors import BoatTypeError, BoatValueError, NonFiniteError

__all__ = ["GradientFlow"]

_Arrays = dict[str, np.ndarray]


class GradientFlow(Callback):
    """Feeds a `GradientFlowAnalyzer` from either level.

    It records gradients as they are before any callback changes them, so clipping does not
    hide an explosion, and updates as they were applied. On the outer level it adds the
    residuals and the parts of the hypergradient.

    Args:
        analyzer: The analyzer to feed. A new one, by default.
        tag: The class name, by default.
        steps_per_call: Record every so many steps. It also reads the gradient of the step
            before each, as an even stride would hide an oscillation.

    Example:
        >>> from boat_ms.callbacks import GradientFlow
        >>> flow = GradientFlow()
        >>> print(flow.analyzer.get_stats())
        No step has been recorded.
    """

    def __init__(
        self,
        analyzer: GradientFlowAnalyzer | None = None,
        *,
        tag: str | None = None,
        steps_per_call: int = 1,
    ) -> None:
        super().__init__(tag, steps_per_call)
        if not isinstance(analyzer, GradientFlowAnalyzer | None):
            raise BoatTypeError(f"GradientFlow feeds a GradientFlowAnalyzer, not {analyzer!r}.")
        self.analyzer = analyzer or GradientFlowAnalyzer()
        self._level: str | None = None
        self._previous: _Arrays | None = None
        self._pending: tuple[int, _Arrays, _Arrays] | None = None

    def on_error(self, error: BaseException, optimizer: OptimizerView) -> None:
        """Record the step that met a NaN or an infinity."""
        pending, self._pending = self._pending, None
        if not isinstance(error, NonFiniteError):
            return
        if pending is not None:
            step, gradients, _ = pending
            self.analyzer.record_step(gradients, step=step, previous_gradients=self._previous)
        self.analyzer.record_failure(str(error))

    def state_dict(self) -> dict[str, Any]:
        """Return the analyzer's state."""
        return {"analyzer": self.analyzer.state_dict(), "previous": self._previous}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the analyzer's state."""
        self.analyzer.load_state_dict(state["analyzer"])
        self._previous, self._pending = state["previous"], None

    def _subscribe(self, host: Host) -> Subscription:
        if self._level not in (None, host.level):
            raise BoatValueError(
                f"This GradientFlow already follows the {self._level} level. Give the {host.level} "
                "level one of its own."
            )
        self._level = host.level
        return super()._subscribe(host)

    def _due(self, step: int) -> bool:
        return super()._due(step) or super()._due(step + 1)

    @handles(Event.STEP_BEGIN, phase=TRAINING)
    def _forget_cancelled(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        self._pending = None

    @handles(Event.BACKWARD_END, phase=TRAINING)
    def _look(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        gradients = _copies(optimizer, optimizer.grads)
        if optimizer.step_count % self.steps_per_call:
            self._previous = gradients
        else:
            weights = _copies(optimizer, optimizer.trainable_variables())
            self._pending = optimizer.step_count, gradients, weights

    @handles(Event.STEP_END, phase=TRAINING)
    def _record(self, event: Event, phase: Phase, optimizer: OptimizerView) -> None:
        if self._pending is None:
            return
        step, gradients, before = self._pending
        after = _copies(optimizer, optimizer.trainable_variables())
        with np.errstate(invalid="ignore"):
            updates = {name: after[name].astype(np.float64) - before[name] for name in before}
        self.analyzer.record_step(
            gradients,
            updates,
            parameters=before,
            metrics=optimizer.metrics,
            step=step,
            previous_gradients=self._previous,
        )
        self._previous = self._pending = None


def _copies(optimizer: OptimizerView, tensors: Sequence[Any]) -> _Arrays:
    pairs = zip(optimizer.parameter_names, tensors, strict=True)
    return {name: to_numpy(tensor).copy() for name, tensor in pairs}
