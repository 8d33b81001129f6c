"""BOAT's operation RAD."""

from boat_ms.na_ol._base import Approximation
from boat_ms.operation_registry import register_class

__all__ = ["RAD"]


@register_class
class RAD(Approximation):
    """Reverse mode through the lower steps: :class:`boat_ms.methods.Unroll`."""
