"""BOAT's operation RGT."""

from boat_ms.na_ol._base import Approximation
from boat_ms.operation_registry import register_class

__all__ = ["RGT"]


@register_class
class RGT(Approximation):
    """Leaves the first ``truncate_iter`` lower steps undifferentiated."""
