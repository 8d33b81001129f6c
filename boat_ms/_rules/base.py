"""What all update rules share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

__all__ = ["Array", "Factors", "Options", "Rule", "Steps", "Vectors"]

# A rule needs only arithmetic of its arrays.
Array: TypeAlias = Any
Vectors: TypeAlias = dict[str, Array]
Factors: TypeAlias = Mapping[str, Array]
Options: TypeAlias = Mapping[str, Any]
Steps: TypeAlias = int | np.ndarray


@dataclass(frozen=True)
class Rule(ABC):
    """One optimizer step as pure arithmetic: y ← y - lr · direction(scale · g + weight_decay · y).

    The fields are the switches that change the formula, so equal rules can share a compiled
    graph. Every number comes in through ``h``.

    Attributes:
        scaled: The gradient has a factor, from a loss scale or from maximising.
        decay: Weight decay is on.
        masked: Some parameters of a group are exempt from decay. Factors are per group, so the
            mask travels as a state vector that never changes.
    """

    scaled: bool = False
    decay: bool = False
    masked: bool = False

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the state vectors, in order."""
        return self._slots() + ("decay_mask",) * (self.decay and self.masked)

    @property
    def varying(self) -> frozenset[str]:
        """The factors that change with the step although the options stay the same."""
        return frozenset()

    def factors(self, options: Options, step: Steps) -> dict[str, Any]:
        """Return one group's ``h`` after ``step`` finished steps, or an array of such counts."""
        h = {"lr": options["lr"], **self._factors(options, step)}
        if self.scaled:
            h["scale"] = options["scale"]
        if self.decay:
            h["weight_decay"] = options["weight_decay"]
        return h

    def update(
        self, y: Array, g: Array, state: tuple[Array, ...], h: Factors
    ) -> tuple[Array, tuple[Array, ...]]:
        """Return the next iterate and state.

        Args:
            y: The iterate.
            g: The gradient at ``y``.
            state: The rule's state vectors.
            h: Scalar or per-element factors. ``h["lr"]`` is the bare learning rate and no other
                factor depends on it, so a learned rate can take its place.
        """
        s = dict(zip(self.slots, state, strict=True))
        if self.scaled:
            g = h["scale"] * g
        decay = None
        if self.decay:
            decay = h["weight_decay"] * (s["decay_mask"] * y if self.masked else y)
        return y - self._change(g, decay, s, h), tuple(s.values())

    @abstractmethod
    def _slots(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _factors(self, o: Options, step: Steps) -> dict[str, Any]: ...

    @abstractmethod
    def _change(self, g: Array, decay: Array | None, s: Vectors, h: Factors) -> Array:
        """Return what to subtract from y, and put the next state in ``s``."""
