"""BOAT's operation FD."""

from boat_ms.na_ol._base import Approximation
from boat_ms.operation_registry import register_class

__all__ = ["FD"]


@register_class
class FD(Approximation):
    """One unrolled step by finite differences: :class:`boat_ms.methods.FD`."""
