"""BOAT's operation GDA."""

from boat_ms.gm_ol._base import Dynamics
from boat_ms.operation_registry import register_class

__all__ = ["GDA"]


@register_class
class GDA(Dynamics):
    """Lower steps that mix in the upper loss: :class:`boat_ms.methods.GDA`."""
