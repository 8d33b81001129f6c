"""BOAT's operation NS."""

from boat_ms.na_ol._base import Approximation
from boat_ms.operation_registry import register_class

__all__ = ["NS"]


@register_class
class NS(Approximation):
    """The Neumann series, with the lower rate as its step: :class:`boat_ms.methods.Neumann`."""
