"""BOAT's operation GAFFO."""

from boat_ms.fo_ol._base import FirstOrder
from boat_ms.operation_registry import register_class

__all__ = ["GAFFO"]


@register_class
class GAFFO(FirstOrder):
    """BOAT's rule for learning an initialisation: :class:`boat_ms.methods.BoatGAFFO`."""
