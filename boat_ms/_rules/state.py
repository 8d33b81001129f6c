"""Finding all the state of an optimizer whose class may be the user's own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn

from boat_ms._mindspore.optimizers import registered_parameters, sub_cells
from boat_ms._rules.stock import own_attributes, stock_attributes
from boat_ms.errors import CheckpointError

__all__ = ["own_parameters", "pack_attributes", "unpack_attributes"]


def own_parameters(optimizer: nn.Cell, others: Sequence[Parameter]) -> dict[str, Parameter]:
    """Return an optimizer's Parameters, apart from ``others``, by their place in it.

    Places, unlike names, are unique and do not depend on how the model is nested.
    """
    seen = {id(p) for p in others}
    found = {}
    for place, parameter in _walk(optimizer, "", set()):
        if id(parameter) not in seen:
            seen.add(id(parameter))
            found[place[1:]] = parameter
    return found


def _walk(value: Any, place: str, visited: set[int]) -> Iterator[tuple[str, Parameter]]:
    if isinstance(value, Parameter):
        yield place, value
    elif isinstance(value, nn.Cell | dict | list | tuple) and id(value) not in visited:
        visited.add(id(value))
        items: list[tuple[Any, Any]]
        if isinstance(value, nn.Cell):
            table = registered_parameters(value)
            items = [(k, v) for k, v in vars(value).items() if v is not table]
            items = [item for item in items if isinstance(item[1], dict | list | tuple)]
            # Tuples come first, because the table repeats their members by name.
            items = [*sub_cells(value).items(), *items, *table.items()]
        else:
            items = list(value.items() if isinstance(value, dict) else enumerate(value))
        for index, (key, item) in enumerate(items):
            yield from _walk(item, f"{place}.{key if isinstance(key, str) else index}", visited)


class _Opaque(Exception):
    """A value is not plain data."""


def pack_attributes(optimizer: nn.Cell, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """Return the state that a user's class keeps outside Parameters, such as a Python counter."""
    index = {id(p): n for n, p in enumerate(parameters)}

    def pack(value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if id(value) in index:
            return {"parameter": index[id(value)]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {"array" if isinstance(value, np.ndarray) else "scalar": np.array(value)}
        if isinstance(value, Tensor) and not isinstance(value, Parameter):
            return {"tensor": np.array(value.asnumpy())}
        if type(value) in (list, tuple):
            return {type(value).__name__: [pack(item) for item in value]}
        if isinstance(value, dict):
            return {"dict": [[pack(key), pack(item)] for key, item in value.items()]}
        raise _Opaque

    packed = {}
    for name in own_attributes(optimizer):
        with suppress(_Opaque):  # An operator, a function, or Parameters, which are saved by place.
            packed[name] = pack(vars(optimizer)[name])
    return packed


def unpack_attributes(
    packed: Any, optimizer: nn.Cell, parameters: Sequence[Parameter]
) -> dict[str, Any]:
    """Check the result of ``pack_attributes``, and return the attributes' values."""

    def unpack(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        ((kind, content),) = value.items()
        return {
            "parameter": lambda: parameters[content],
            "array": lambda: np.array(content),
            "scalar": lambda: np.array(content)[()],
            "tensor": lambda: Tensor(np.array(content)),
            "list": lambda: [unpack(item) for item in content],
            "tuple": lambda: tuple(unpack(item) for item in content),
            "dict": lambda: {unpack(key): unpack(item) for key, item in content},
        }[kind]()

    message = f"The checkpoint does not hold the attributes of this {type(optimizer).__name__}."
    if not isinstance(packed, Mapping) or any(
        name != "state" and name in stock_attributes(optimizer) for name in packed
    ):
        raise CheckpointError(message)
    try:
        return {name: unpack(value) for name, value in packed.items()}
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(message) from error
