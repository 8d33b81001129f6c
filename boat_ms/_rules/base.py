"""The interface of a differentiable update rule."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

__all__ = ["Array", "Options", "Rule"]

# A rule needs only arithmetic of its arrays.
Array: TypeAlias = Any
Options: TypeAlias = Mapping[str, float]


class Rule(ABC):
    """One optimizer step as pure arithmetic on flat vectors.

    Subclasses are frozen dataclasses whose fields are the switches that change the formula,
    so equal rules can share a compiled graph. Every number comes in through ``h``.
    """

    @abstractmethod
    def update(
        self, y: Array, g: Array, state: tuple[Array, ...], h: Mapping[str, Array]
    ) -> tuple[Array, tuple[Array, ...]]:
        """Return the next iterate and state.

        Args:
            y: The iterate.
            g: The gradient at ``y``.
            state: The rule's state vectors.
            h: Scalar or per-element factors. ``h["lr"]`` is the bare learning rate and no other
                factor depends on it, so a learned rate can take its place.
        """
