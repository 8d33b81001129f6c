"""BOAT's operation VSO."""

from boat_ms.fo_ol._base import FirstOrder
from boat_ms.operation_registry import register_class

__all__ = ["VSO"]


@register_class
class VSO(FirstOrder):
    """The value-function interior-point method: :class:`boat_ms.methods.VSO`."""
