"""BOAT's operation FOA."""

from boat_ms.na_ol._base import Approximation
from boat_ms.operation_registry import register_class

__all__ = ["FOA"]


@register_class
class FOA(Approximation):
    """Drops second derivatives from IAD: :class:`boat_ms.methods.FirstOrder`."""
