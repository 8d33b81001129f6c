"""Compares a method's hypergradient with finite differences of the outer loss."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from mindspore import Tensor

from boat_ms._engine.transforms.space import Space
from boat_ms._support import checks
from boat_ms.errors import BoatTypeError, NonFiniteError
from boat_ms.methods import IMAML, Forward, Unroll
from boat_ms.optimizers._runner import Stage
from boat_ms.optimizers.outer import OuterOptimizer

# How far the entry that moves most goes, relative to the size of the outer parameters.
_MOVES = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4)
_ROUNDING = float(np.finfo(np.float32).eps)
_SETTLED, _FEWEST_STEPS, _DOUBLINGS = 1e-3, 20, 6


@dataclass(frozen=True)
class HypergradientCheck:
    """What :func:`check_hypergradient` found. Print it for a summary.

    Attributes:
        error: The distance from the method's hypergradient to the reference, relative to the
            larger of the two. With fewer directions than outer variables it is an estimate.
        noise: The uncertainty of the reference, on the same scale. An error of about this size
            says nothing against the method.
        method: The method's slope along each direction.
        reference: The finite-difference slope along each.
        complete: Whether the directions are all the coordinates of the trainable outer variables.
        inner_steps: The length of the reference's inner solves.
    """

    error: float
    noise: float
    method: tuple[float, ...]
    reference: tuple[float, ...]
    complete: bool
    inner_steps: int

    def __str__(self) -> str:
        if self.noise > 0.1 and self.error <= 3 * self.noise:
            verdict = (
                "The reference is too noisy to tell. Kinks such as ReLU do this, and so does an "
                "inner solve that does not converge."
            )
        elif self.error <= 3 * self.noise:
            verdict = "They agree as far as the reference can tell."
        else:
            verdict = "The difference is beyond the reference's noise."
        along = f"{len(self.method)} {'coordinates' if self.complete else 'directions'}"
        return (
            f"The hypergradient is {self.error:.2%} from finite differences, whose own noise is "
            f"{self.noise:.2%} ({along}, {self.inner_steps} inner steps). {verdict}"
        )


def check_hypergradient(
    outer: OuterOptimizer,
    train_batch: Any,
    val_batch: Any,
    *,
    directions: int = 8,
    steps: int | None = None,
    seed: int = 0,
) -> HypergradientCheck:
    """Measure how far the method's hypergradient is from a finite-difference one.

    The reference differences ``outer.evaluate``. For :class:`Unroll` and :class:`Forward`, and
    where a start or a learning rate is learned, its inner solves have the optimizer's own length.
    Other methods, :class:`IMAML` among them, aim at the converged solve, so the length is doubled
    until the slope settles. Nothing is changed, and no callback fires.

    Args:
        outer: The optimizer whose method is to be checked.
        train_batch: As for ``outer.step``; it may be a :class:`Tasks`.
        val_batch: Likewise.
        directions: With at most this many outer variables, each is moved in turn. With more, one
            follows the method's answer and the rest are random. Each costs 4 to 14 solves.
        steps: The length of the reference's inner solves, in place of the rule above.
        seed: Seeds the directions.

    Example:
        >>> import numpy as np
        >>> from mindspore import nn, ops
        >>> import boat_ms as boat
        >>> model = nn.Dense(1, 1)
        >>> def loss(batch, hyper, model):
        ...     return ops.mse_loss(model(batch[0]), batch[1])
        >>> inner = boat.InnerOptimizer(model, loss, nn.SGD(model.trainable_params(), 0.1), steps=2)
        >>> maml = boat.OuterOptimizer(model, loss, nn.SGD(model.trainable_params(), 0.3), inner)
        >>> batch = np.array([[-1.0], [1.0]]), np.array([[-3.0], [3.0]])
        >>> boat.check_hypergradient(maml, batch, batch).error < 0.01
        True
    """
    if not isinstance(outer, OuterOptimizer):
        raise BoatTypeError(f"`outer` must be a boat_ms.OuterOptimizer, not {outer!r}.")
    count = checks.count("directions", directions, 2)
    random = np.random.default_rng(checks.count("seed", seed))
    steps = None if steps is None else checks.count("steps", steps)
    landscape = _Landscape(outer, train_batch, val_batch)
    gradient = landscape.flat(outer.hypergradient(train_batch, val_batch))
    complete = gradient.size <= count

    shorter = None
    if steps is None and _aims_at_convergence(outer):
        shorter, steps = landscape.converge(gradient if gradient.any() else gradient + 1)
    steps = outer.inner.steps if steps is None else steps
    length = float(np.linalg.norm(gradient))
    lead = gradient / length if length else np.eye(1, gradient.size)[0]
    rows = []
    for i in range(gradient.size if complete else count):
        if complete:
            direction = np.eye(1, gradient.size, i)[0]
        elif i == 0:
            direction = lead
        else:
            # So scaled, the squared slopes add up to an estimate of all that the lead misses.
            direction = random.choice([-1.0, 1.0], gradient.size) / math.sqrt(count - 1)
            direction -= lead * (lead @ direction)
        slope = landscape.slope(direction, steps)
        drift = 0.0
        if shorter is not None:
            drift = abs(landscape.difference(direction, slope.move, shorter).value - slope.value)
        rows.append((float(gradient @ direction), slope.value, slope.noise + drift))

    method, reference, noise = np.array(rows).T
    scale = max(length, float(np.linalg.norm(reference))) or 1.0
    error, doubt = (float(np.linalg.norm(v)) / scale for v in (method - reference, noise))
    slopes = tuple(method.tolist()), tuple(reference.tolist())
    return HypergradientCheck(error, doubt, *slopes, complete, steps)


def _aims_at_convergence(outer: OuterOptimizer) -> bool:
    return all(map(_converges, outer._core.stages))  # noqa: SLF001


def _converges(stage: Stage) -> bool:
    method, setup = stage.method, stage.link.setup(stage.level.steps, tasks=False)
    while hasattr(method, "method"):  # a wrapper
        method = method.method
    finite = isinstance(method, Unroll | Forward) or setup.initialisation or setup.learned_rate
    return isinstance(method, IMAML) or not finite


class _Slope(NamedTuple):
    value: float
    noise: float
    move: float


class _Landscape:
    """The outer loss after an inner solve, as a function of the trainable outer variables."""

    def __init__(self, outer: OuterOptimizer, train: Any, val: Any) -> None:
        self._outer, self._batches = outer, (train, val)
        self._parameters = outer.trainable_variables()
        self._x = self.flat(self._parameters)
        self._size = math.sqrt(self._x @ self._x / max(self._x.size, 1))

    def flat(self, tensors: list[Tensor]) -> np.ndarray:
        pairs = zip(self._parameters, tensors, strict=True)
        parts = [t.asnumpy().ravel() for q, t in pairs if q.requires_grad]
        return np.concatenate([np.zeros(0), *parts])

    def _value(self, x: np.ndarray, steps: int) -> float:
        tensors, start = [], 0
        for q in self._parameters:
            part = x[start : (start := start + q.size)] if q.requires_grad else q.asnumpy()
            tensors.append(Tensor(np.array(part.reshape(q.shape), np.float32)))
        with Space(self._parameters).holding(tensors):
            return float(self._outer.evaluate(*self._batches, steps=steps).mean())

    def difference(self, direction: np.ndarray, move: float, steps: int) -> _Slope:
        """A central difference and its rounding, which is infinite outside the loss's domain."""
        step = move / (np.abs(direction).max() or 1.0)
        try:
            high, low = (self._value(self._x + h * direction, steps) for h in (step, -step))
        except NonFiniteError:
            return _Slope(0.0, math.inf, move)
        value = (high - low) / (2 * step)
        rounding = _ROUNDING * ((abs(high) + abs(low)) / step + abs(value) * self._size / move)
        return _Slope(float(value), float(rounding), move)

    def slope(self, direction: np.ndarray, steps: int) -> _Slope:
        """The difference that changes least from the next larger move. That change is its noise."""
        found: list[_Slope] = []
        before = None
        for move in _MOVES:
            now = self.difference(direction, move * self._scale(), steps)
            if before is not None:
                change = abs(now.value - before.value) if before.noise < math.inf else math.inf
                found.append(now._replace(noise=now.noise + change))
                # Smaller moves only add rounding.
                if change <= max(_SETTLED * abs(now.value), now.noise) < math.inf:
                    break
            before = now
        return min(found, key=lambda slope: slope.noise)

    def _scale(self) -> float:
        return max(self._size, 0.1) if self._size else 1.0

    def converge(self, direction: np.ndarray) -> tuple[int, int]:
        """A number of inner steps and its double, between which the slope hardly changes."""
        steps = _FEWEST_STEPS * max(1, math.ceil(self._outer.inner.steps / _FEWEST_STEPS))
        before = self.slope(direction, steps)
        for _ in range(_DOUBLINGS):
            steps *= 2
            now = self.difference(direction, before.move, steps)
            if abs(now.value - before.value) <= _SETTLED * abs(now.value) + now.noise:
                break
            before = now
        return steps // 2, steps
