"""vmap, and the call of a Cell with other values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from boat_ms._engine.frontend import tracer as tracing
from boat_ms._engine.ir import foreign, vmap
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Node, make, placeholder
from boat_ms._engine.transforms.nested.scope import Scope
from boat_ms._mindspore import capture
from boat_ms._support import tree
from boat_ms.errors import BoatValueError


def mapped(fn: Callable[..., Any], axes: tuple[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
    """``fn`` for each row. ``axes`` are the ``in_axes`` and ``out_axes`` of ``mindspore.vmap``."""
    if isinstance(fn, nn.CellList):
        return _ensemble(fn, axes, args, kwargs)
    scope, stacked = Scope(), dict[Node, Node]()
    tracer, box = scope.tracer, scope.tracer.box

    def row(tensor: Tensor, axis: int | None) -> Tensor:
        if axis is None:
            return tensor
        axis = _axis(axis, tensor.ndim, "in_axes")
        rows = p.move_axis(tracer.node(tensor), axis, 0)
        if not rows.shape[0]:
            raise BoatValueError("vmap cannot map over an empty axis.")
        stacked[scope.variable(given := scope.row(tensor, rows, axis))] = rows
        return given

    given = _along(row, args, axes[0], "in_axes")
    if len(sizes := sorted({rows.shape[0] for rows in stacked.values()})) != 1:
        raise BoatValueError(f"The axes that vmap maps must have one length, and have {sizes}.")
    statistics, first = dict(box.statistics), len(box.noise.draws)
    scope.run(fn, given, kwargs)
    box.statistics = statistics  # no row's batch is the one to remember
    draws = list(enumerate(box.noise.draws))[first:]
    for i, ((kind, shape), _) in draws:  # each row gets numbers of its own
        with tracer.paused():
            drawn = box.noise.draw(kind, (*sizes, *shape))
        stacked[placeholder(("noise", i), shape)] = tracer.node(drawn)
    batched = vmap.batched(scope.outputs, stacked)
    if not draws:
        scope.expect_last_rows(batched)
    supply, nodes = zip(batched, scope.outputs, strict=True), list[Node]()

    def place(_: Tensor, axis: int | None) -> None:
        new, old = next(supply)
        if axis is None and new.ndim > old.ndim:
            raise BoatValueError("out_axes has None for a result that differs among the rows.")
        if axis is not None:
            new = p.broadcast(new, (*sizes, *old.shape))
            new = p.move_axis(new, 0, _axis(axis, new.ndim, "out_axes"))
        nodes.append(new)

    _along(place, scope.result, axes[1], "out_axes")
    for variable in stacked.keys() & tracer.variables.mapped:
        reason = "a Tensor from inside vmap is used outside it. Return it from the function."
        tracer.variables.origins[variable] = make(foreign.REFUSED, (), (reason,), *variable.kind)
    return tree.unflatten(scope.result, scope.finish(nodes), Tensor)


def _axis(axis: Any, rank: int, name: str) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise BoatValueError(f"{name} has {axis!r} for a Tensor of {rank} axes.")
    return axis % rank


def _along(function: Callable[[Tensor, Any], Any], values: Any, axes: Any, name: str) -> Any:
    """Apply ``function(tensor, axis)``. One axis in ``axes`` may serve a whole branch."""
    if not isinstance(axes, tuple | list | dict):
        return tree.map(lambda tensor: function(tensor, axes), values, Tensor)
    if isinstance(values, Tensor) and not isinstance(axes, dict) and len(axes) == 1:
        return function(values, axes[0])
    children, given = dict(tree.children(values) or ()), dict(tree.children(axes) or ())
    if children.keys() != given.keys():
        raise BoatValueError(f"{name} has {len(given)} entries for {len(children)} values.")
    found = [_along(function, child, given[key], name) for key, child in children.items()]
    return tree.unflatten(values, tree.leaves(found))


def _ensemble(cells: nn.CellList, axes: tuple[Any, Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Each Cell of a list on its own row."""
    columns = list(zip(*(cell.get_parameters() for cell in cells), strict=True))

    def one(values: Sequence[Tensor], args: Sequence[Any]) -> Any:
        given = [(column[0], value) for column, value in zip(columns, values, strict=True)]
        return call_with(cells[0], given, *args, **kwargs)

    return mapped(one, ((0, axes[0]), axes[1]), [ops.stack(column) for column in columns], args)


def call_with(
    cell: nn.Cell, values: Sequence[tuple[Parameter, Tensor]], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a Cell with Tensors in place of its Parameters. This works in eager code too."""
    new = {id(parameter): capture.stand_in(parameter, value) for parameter, value in values}
    with contextlib.ExitStack() as stack:
        for _, member in list(cell.cells_and_names()):
            tables = {id(table): table for table in capture.parameter_tables(member)}
            for table in tables.values():
                for key, held in list(table.items()):
                    found = () if id(held) in tables else tree.leaves(held, Parameter)
                    if any(id(x) in new for x in found):
                        stack.callback(table.__setitem__, key, held)
                        table[key] = _swapped(held, new)
        if (tracer := tracing.current()) is not None:
            _forbid_other_uses(tracer, values, stack)
        return cell(*args, **kwargs)


def _swapped(held: Any, new: Mapping[int, Tensor]) -> Any:
    held = tuple(held) if isinstance(held, tuple) and not hasattr(held, "_fields") else held
    return tree.map(lambda x: new.get(id(x), x), held, Parameter)


def _forbid_other_uses(
    tracer: tracing.Tracer, values: Sequence[tuple[Parameter, Tensor]], stack: contextlib.ExitStack
) -> None:
    for parameter, _ in values:
        reason = (
            f"functional_call cannot replace Parameter {parameter.name!r}, since the Cell reads "
            "it through something else than its attributes, such as a closure."
        )
        stack.callback(tracer.bind, parameter, node := tracer.node(parameter))
        tracer.bind(parameter, make(foreign.REFUSED, (), (reason,), *node.kind))
