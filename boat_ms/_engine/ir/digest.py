"""A name for a program that is the same in every process."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

import numpy as np

from boat_ms._engine.ir.foreign import Kernel
from boat_ms._engine.ir.graph import INPUT, Literal, Program, ordered


class _Opaque(Exception):
    """The program holds something that only this process can tell from its likes."""


def digest(program: Program) -> str | None:
    """Equal for programs that differ only in their inputs' names.

    None if the program holds a foreign kernel, or reads an input that it does not list.
    """
    try:
        return _program(program)
    except _Opaque:
        return None


def _program(program: Program) -> str:
    numbers = {node: i for i, node in enumerate(program.inputs)}
    lines = [f"{node.shape}{node.dtype!r}" for node in program.inputs]
    dtypes: dict[np.dtype, str] = {}  # NumPy is slow to name them
    for node in ordered(program.outputs, numbers.__contains__):
        if node in numbers:
            continue
        if node.op is INPUT:
            raise _Opaque
        numbers[node] = len(lines)
        # Operations with one name may differ in their derivative.
        op = node.op.name, getattr(node.op.vjp, "__name__", None)
        dtype = dtypes.get(node.dtype) or dtypes.setdefault(node.dtype, repr(node.dtype))
        args = [numbers[arg] for arg in node.args]
        lines.append(f"{op}{args}{_plain(node.params)}{node.shape}{dtype}")
    lines.append(str([numbers[node] for node in program.outputs]))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _plain(value: Any) -> Any:
    """A node's parameter in terms whose ``repr`` says all there is to it."""
    if value is None or isinstance(value, int | float | str | np.generic | np.dtype):
        return value
    if isinstance(value, Program):
        return _program(value)
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    if isinstance(value, Literal):
        array = value.value
        return array.shape, array.dtype.char, hashlib.sha256(array.tobytes()).hexdigest()
    if dataclasses.is_dataclass(value) and not isinstance(value, Kernel):
        return [_plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    raise _Opaque
