"""BOAT's operation VFO."""

from boat_ms.fo_ol._base import FirstOrder
from boat_ms.operation_registry import register_class

__all__ = ["VFO"]


@register_class
class VFO(FirstOrder):
    """The value-function method with a dynamic barrier: :class:`boat_ms.methods.VFO`."""
