"""What driving a stock optimizer needs from MindSpore's internals."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mindspore import Parameter, Tensor, log, nn, ops

from boat_ms._mindspore.releases import api

__all__ = [
    "COMPILER_MARKS",
    "has_forward_hooks",
    "quiet",
    "registered_parameters",
    "sub_cells",
    "uncompiled",
]

# They call deprecated operators. The second line comes with each further parameter group, and
# is a false alarm: an optimizer's tuple of gradients is not compiled in as a constant.
_NOISE = ("is deprecated", "Constant value tensor are detected")
_SWAPPING = threading.RLock()

#: The attributes that MindSpore adds to a Cell when it first compiles or runs it.
COMPILER_MARKS = frozenset(
    {
        "__compile_cell_hook__",
        "__parse_method__",
        "_mutable_flags",
        "current_phase",
        "sequence_modified",
    }
)


def registered_parameters(cell: nn.Cell) -> dict[str, Parameter]:
    """Return the live table through which a Cell's attribute names reach its Parameters."""
    return cell._params


def sub_cells(cell: nn.Cell) -> dict[str, nn.Cell]:
    """Return a Cell's children by attribute name."""
    return {name: child for name, child in cell._cells.items() if child is not None}


def has_forward_hooks(cell: nn.Cell) -> bool:
    """Whether calling a Cell runs a hook of the user's."""
    return bool(cell._forward_pre_hook or cell._forward_hook)


@contextmanager
def quiet() -> Iterator[None]:
    """Drop the log lines that stock optimizers cause and that the user can do nothing about."""

    def keep(record: logging.LogRecord) -> bool:
        return not any(noise in str(record.msg) for noise in _NOISE)

    logger = log._get_logger()
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


@contextmanager
def uncompiled(cell: nn.Cell) -> Iterator[None]:
    """Run ``jit`` functions as plain Python on this thread, to step the optimizer ``cell``."""
    thread = threading.get_ident()

    def executor(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return function
        return compiling(function, *args, **kwargs)

    def set_attribute(name: str, value: Any) -> None:
        # `self.power = tensor` assigns in place when compiled. Plain Python would call
        # `set_data`, which cuts the Parameter off from the graphs that are already built.
        target = cell._params.get(name)
        if target is not None and isinstance(value, Tensor) and value.shape == target.shape:
            ops.assign(target, value)
        else:
            type(cell)._set_attr_for_object(cell, name, value)

    with _SWAPPING:
        compiling = api._JitExecutor
        api._JitExecutor = executor
        vars(cell)["_set_attr_for_object"] = set_attribute
        try:
            yield
        finally:
            api._JitExecutor = compiling
            del vars(cell)["_set_attr_for_object"]
