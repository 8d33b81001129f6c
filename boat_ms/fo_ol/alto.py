"""BOAT's operation ALTO."""

from boat_ms.fo_ol._base import FirstOrder
from boat_ms.operation_registry import register_class

__all__ = ["ALTO"]


@register_class
class ALTO(FirstOrder):
    """One lower step, then the direct gradient: :class:`boat_ms.methods.ALTO`."""
