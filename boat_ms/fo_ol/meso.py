"""BOAT's operation MESO."""

from boat_ms.fo_ol._base import FirstOrder
from boat_ms.operation_registry import register_class

__all__ = ["MESO"]


@register_class
class MESO(FirstOrder):
    """The Moreau-envelope method: :class:`boat_ms.methods.MESO`."""
