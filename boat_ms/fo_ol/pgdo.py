"""BOAT's operation PGDO."""

from boat_ms.fo_ol._base import FirstOrder
from boat_ms.operation_registry import register_class

__all__ = ["PGDO"]


@register_class
class PGDO(FirstOrder):
    """Penalty-based gradient descent: :class:`boat_ms.methods.PGDO`."""
