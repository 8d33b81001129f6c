"""BOAT's operation PTT."""

from boat_ms.na_ol._base import Approximation
from boat_ms.operation_registry import register_class

__all__ = ["PTT"]


@register_class
class PTT(Approximation):
    """Differentiates the worst lower iterate: :class:`boat_ms.methods.PTT`."""
