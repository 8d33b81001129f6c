"""Proximal maps for ``prox=``. They are ordinary MindSpore code, traced as a user's would be."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from boat_ms._support import checks
from boat_ms.errors import BoatValueError


@dataclass(frozen=True, eq=False)
class _Penalty(abc.ABC):
    strength: Any

    def __post_init__(self) -> None:
        for part in self.strength if isinstance(self.strength, list | tuple) else [self.strength]:
            if not (isinstance(part, Tensor) or (part is self.strength and callable(part))):
                checks.number(f"{type(self).__name__}'s strength", part)

    def __call__(self, parameters: Sequence[Tensor], hyper: Any, rate: Tensor) -> list[Tensor]:
        given = self.strength
        given = given(hyper) if callable(given) and not isinstance(given, Tensor) else given
        strengths = given if isinstance(given, list | tuple) else [given] * len(parameters)
        if len(strengths) != len(parameters):
            raise self._misfit(f"{len(strengths)} entries for {len(parameters)} inner parameters")
        return [self._shrunk(y, s * rate) for y, s in zip(parameters, strengths, strict=True)]

    @abc.abstractmethod
    def _shrunk(self, y: Tensor, threshold: Tensor) -> Tensor:
        """The proximal map of ``threshold`` times the penalty."""

    def _fitted(self, threshold: Tensor, shape: tuple[int, ...]) -> Tensor:
        if threshold.size == 1:
            return threshold.reshape(())
        if [n for n in threshold.shape if n != 1] == [n for n in shape if n != 1]:
            return threshold.reshape(shape)
        pairs = zip(reversed(threshold.shape), reversed(shape), strict=False)
        if threshold.ndim > len(shape) or any(n not in (1, m) for n, m in pairs):
            raise self._misfit(f"the shape {threshold.shape}, which does not broadcast to {shape}")
        return threshold

    def _misfit(self, found: str) -> BoatValueError:
        return BoatValueError(
            f"{type(self).__name__}'s strength has {found}. Give one number, or a list with an "
            "entry for each inner parameter; 0 leaves one unpenalised."
        )


@dataclass(frozen=True, eq=False)
class L1(_Penalty):
    """The penalty ``sum(strength * |y|)``, by soft thresholding, which gives exact zeros.

    Pass it as the inner ``prox=``, and leave it out of the inner loss. With a squared penalty in
    the loss, this is the elastic net. Bertrand et al. 2022, *Implicit differentiation for fast
    hyperparameter selection in non-smooth convex learning*.

    Args:
        strength: A number, an outer Parameter, or a function of ``hyper``. It is one number, or a
            list with a number or Tensor for each inner parameter, which broadcasts to it. Keep a
            learned one positive, with ``exp`` or a constraint.

    Example:
        >>> import boat_ms as boat
        >>> prox = boat.L1(lambda hyper: [hyper.log_strength.exp(), 0])  # a weight and a bias
    """

    def _shrunk(self, y: Tensor, threshold: Tensor) -> Tensor:
        threshold = self._fitted(threshold, y.shape)
        return ops.where(y.abs() < threshold, ops.zeros_like(y), y - ops.sign(y) * threshold)


@dataclass(frozen=True, eq=False)
class GroupLasso(_Penalty):
    """The penalty ``sum(strength * norm(y, axis))``, which sets whole groups exactly to zero.

    Args:
        strength: As for :class:`L1`, with at most one number for each group.
        axis: The axis or axes that a group runs along; by default, a parameter is one group. In a
            parameter that has none of these axes, each entry is a group.

    Example:
        >>> import boat_ms as boat
        >>> prox = boat.GroupLasso([0.1, 0], axis=0)  # drops a Dense layer's input features
    """

    axis: int | tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for axis in () if self.axis is None else np.ravel(self.axis).tolist():
            checks.count("GroupLasso's axis", axis, -32)

    def _shrunk(self, y: Tensor, threshold: Tensor) -> Tensor:
        every = range(y.ndim) if self.axis is None else np.ravel(self.axis).tolist()
        axes = tuple(axis for axis in every if -y.ndim <= axis < y.ndim)
        squares = (y * y).sum(axes, keepdims=True) if axes else y * y
        threshold, ones = self._fitted(threshold, squares.shape), ops.ones_like(squares)
        # The root of zero has no derivative, even in the branch that is not taken.
        norm = ops.where(squares == 0, ones, squares).sqrt()
        dropped = ops.where(squares == 0, squares, norm) < threshold
        return y * ops.where(dropped, ops.zeros_like(squares), ones - threshold / norm)
