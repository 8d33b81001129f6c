"""BOAT's operation DM."""

from boat_ms.gm_ol._base import Dynamics
from boat_ms.operation_registry import register_class

__all__ = ["DM"]


@register_class
class DM(Dynamics):
    """The single-loop method of multipliers: :class:`boat_ms.methods.DM`."""

    strategy: str
