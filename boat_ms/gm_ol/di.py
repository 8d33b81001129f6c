"""BOAT's operation DI."""

from boat_ms.gm_ol._base import Dynamics
from boat_ms.operation_registry import register_class

__all__ = ["DI"]


@register_class
class DI(Dynamics):
    """A learned start for the lower steps: :class:`boat_ms.methods.DI`."""
