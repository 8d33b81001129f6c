"""What an optimizer's class does with its attributes, read from its bytecode."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from mindspore import nn

__all__ = ["assigned_names", "is_stock", "own_words"]


def is_stock(cls: type) -> bool:
    """Tell MindSpore's own classes from the user's."""
    return cls.__module__.partition(".")[0] in ("mindspore", "builtins")


def assigned_names(cls: type, *, stock: bool) -> frozenset[str]:
    """Return the attributes that the stock, or else the user's, part of a class assigns."""
    return frozenset().union(*map(_assigned, _code(cls, stock)))


@lru_cache(1024)
def _assigned(code: CodeType) -> frozenset[str]:
    return frozenset(
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname == "STORE_ATTR"
    )


def own_words(cls: type) -> frozenset[str]:
    """Return the names and strings that the user's part of a class uses after construction."""
    return frozenset(
        word
        for code in _code(cls, stock=False)
        if code.co_name != "__init__"
        for word in code.co_names + code.co_consts
        if isinstance(word, str)
    )


def _code(cls: type, stock: bool) -> Iterator[CodeType]:
    for base in cls.__mro__:
        if base not in nn.Cell.__mro__ and is_stock(base) == stock:
            for member in vars(base).values():
                if inspect.isfunction(member):
                    yield from _nested(_undecorated(member))


def _undecorated(function: Any) -> CodeType:
    function = inspect.unwrap(function)
    # MindSpore decorates its constructors without `functools.wraps`.
    if function.__code__.co_freevars == ("fn",):
        function = function.__closure__[0].cell_contents
    return function.__code__


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
