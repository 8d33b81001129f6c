"""Python's arithmetic operators, for anything that can apply a primitive by name."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound="Operators")

#: The primitive behind each operator, by name. The primitives fill it.
OPERATORS: dict[str, Callable[..., Any]] = {}


class Operators:
    """Mixin that routes operators to ``_apply``. ``==`` keeps meaning identity."""

    __slots__ = ()
    # Makes NumPy scalars defer to the reflected operators below.
    __array_ufunc__ = None

    def _apply(self: T, name: str, *args: Any) -> T:
        raise NotImplementedError

    def __add__(self: T, other: Any) -> T:
        return self._apply("add", self, other)

    def __radd__(self: T, other: Any) -> T:
        return self._apply("add", other, self)

    def __sub__(self: T, other: Any) -> T:
        return self._apply("sub", self, other)

    def __rsub__(self: T, other: Any) -> T:
        return self._apply("sub", other, self)

    def __mul__(self: T, other: Any) -> T:
        return self._apply("mul", self, other)

    def __rmul__(self: T, other: Any) -> T:
        return self._apply("mul", other, self)

    def __truediv__(self: T, other: Any) -> T:
        return self._apply("div", self, other)

    def __rtruediv__(self: T, other: Any) -> T:
        return self._apply("div", other, self)

    def __pow__(self: T, other: Any) -> T:
        return self._apply("power", self, other)

    def __rpow__(self: T, other: Any) -> T:
        return self._apply("power", other, self)

    def __xor__(self: T, other: Any) -> T:
        return self._apply("bit_xor", self, other)

    def __rshift__(self: T, other: Any) -> T:
        return self._apply("shift_right", self, other)

    def __neg__(self: T) -> T:
        return self._apply("neg", self)

    def __gt__(self: T, other: Any) -> T:
        return self._apply("greater", self, other)

    def __lt__(self: T, other: Any) -> T:
        return self._apply("greater", other, self)

    def __ge__(self: T, other: Any) -> T:
        return self._apply("greater_equal", self, other)

    def __le__(self: T, other: Any) -> T:
        return self._apply("greater_equal", other, self)

    def __and__(self: T, other: Any) -> T:
        return self._apply("bit_and", self, other)

    def __or__(self: T, other: Any) -> T:
        return self._apply("logical_or", self, other)

    def __invert__(self: T) -> T:
        return self._apply("logical_not", self)
