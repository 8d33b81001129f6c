"""The operations that a :class:`~boat_ms.Problem` configuration can name."""

from __future__ import annotations

from typing import Any, TypeVar

from boat_ms._compat import selection, values
from boat_ms.errors import BoatTypeError, BoatValueError

__all__ = ["Operation_REGISTRY", "get_registered_operation", "register_class"]

_Class = TypeVar("_Class", bound=type)

#: Each operation's class, by its name.
Operation_REGISTRY: dict[str, Any] = selection.REGISTRY


def register_class(cls: _Class) -> _Class:
    """Make a class available under its own name, in place of any other of that name.

    Args:
        cls: A first-order operation (see :class:`~boat_ms.gm_ol.DynamicalSystem`) or a
            :class:`~boat_ms.Method`.

    Returns:
        The class, so that this works as a decorator.
    """
    if not isinstance(cls, type):
        raise BoatTypeError(f"register_class takes a class, not {cls!r}.")
    Operation_REGISTRY[cls.__name__] = cls
    return cls


def get_registered_operation(name: str) -> Any:
    """The class of that name. Letter case matters only where two names differ by nothing else.

    Raises:
        ValueError: If there is none.

    Example:
        >>> import boat_ms as boat
        >>> boat.get_registered_operation("meso").__name__
        'MESO'
    """
    if isinstance(name, str):
        alike = [known for known in Operation_REGISTRY if known.lower() == name.strip().lower()]
        if name in alike or len(alike) == 1:
            return Operation_REGISTRY[name if name in alike else alike[0]]
    raise BoatValueError(
        f"The operation {name!r} is not registered.{values.nearest(name, Operation_REGISTRY)} "
        f"There are {', '.join(sorted(Operation_REGISTRY))}; add yours with `register_class`."
    )
