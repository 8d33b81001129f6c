"""BOAT's operation CG."""

from boat_ms.na_ol._base import Approximation
from boat_ms.operation_registry import register_class

__all__ = ["CG"]


@register_class
class CG(Approximation):
    """Implicit differentiation by conjugate gradients: :class:`boat_ms.methods.CG`."""
