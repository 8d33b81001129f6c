"""BOAT's operation IAD."""

from boat_ms.na_ol._base import Approximation
from boat_ms.operation_registry import register_class

__all__ = ["IAD"]


@register_class
class IAD(Approximation):
    """The upper parameters start the lower steps: :class:`boat_ms.methods.IAD`."""
