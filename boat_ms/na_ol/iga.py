"""BOAT's operation IGA."""

from boat_ms.na_ol._base import Approximation
from boat_ms.operation_registry import register_class

__all__ = ["IGA"]


@register_class
class IGA(Approximation):
    """Outer products for second derivatives: :class:`boat_ms.methods.IGA`."""
