"""BOAT's operation NGD."""

from boat_ms.gm_ol._base import Dynamics
from boat_ms.operation_registry import register_class

__all__ = ["NGD"]


@register_class
class NGD(Dynamics):
    """Plain steps of the lower optimizer, which starts each solve from its first state."""
