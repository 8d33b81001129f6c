"""Runs the loops of a program from the host, with a function for each stretch between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mindspore import ops

from boat_ms._engine.backends.base import Runnable, Value, as_numpy, as_tensor
from boat_ms._engine.ir.graph import CONSTANT, INPUT, ITEM, Node, Program, ordered, placeholder
from boat_ms._engine.ir.primitives.structure import BROADCAST, RESHAPE, TRANSPOSE
from boat_ms._engine.ir.scan import SCAN, Loop

Compile = Callable[[Program], Callable[[Sequence[Value]], Sequence[Value]]]
_VIEWS = (CONSTANT, BROADCAST, RESHAPE, TRANSPOSE)


def with_host_loops(program: Program, compile: Compile) -> Runnable:
    """``compile`` is given programs that have no loops."""
    order = ordered(program.outputs)
    loops = [node for node in order if node.op is SCAN]
    if not loops:
        whole = compile(program)
        return lambda args, limit: whole(args)
    stages: list[tuple[Any, ...]] = []
    known = {node for node in order if node.op in (INPUT, ITEM)}
    for loop in (*loops, None):
        wanted = program.outputs if loop is None else loop.args
        stretch = ordered(wanted, known.__contains__)
        reads = [node for node in stretch if node in known]
        made = {node for node in stretch if node.op not in _VIEWS} - known
        known |= made
        pending = [x for node in loops[len(stages) + 1 :] for x in node.args] + [*program.outputs]
        later = [x for x in ordered(pending, known.__contains__) if x in made]
        new = dict.fromkeys(x for x in (*wanted, *later) if x not in reads)
        gives = list(wanted if loop is None else new)
        formal = tuple(placeholder(("stretch", i), *x.kind) for i, x in enumerate(reads))
        run = compile(Program(formal, Program(tuple(reads), tuple(gives))(*formal)))
        items = [node for node in order if node.op is ITEM and node.args[0] is loop]
        iterate = None if loop is None else _host_loop(loop.params[0], compile)
        stages.append((run, reads, gives, iterate, wanted, items))
    last_use = {x: i for i, stage in enumerate(stages) for x in (*stage[1], *stage[4])}

    def run_all(args: Sequence[Value], limit: int | None) -> Sequence[Value]:
        values: dict[Node, Value] = dict(zip(program.inputs, args, strict=True))
        for i, (run, reads, gives, iterate, wanted, items) in enumerate(stages):
            results = run([values.get(x) for x in reads])
            if iterate is not None:
                values.update(zip(gives, results, strict=True))
                results = iterate([values[x] for x in wanted], limit)
                values = {x: value for x, value in values.items() if last_use.get(x, -1) > i}
                values.update((x, results[x.params[0]]) for x in items)
        return results

    return run_all


def _host_loop(loop: Loop, compile: Compile) -> Runnable:
    body = with_host_loops(loop.body, compile)

    def run(args: Sequence[Value], limit: int | None) -> Sequence[Value]:
        constants, carry, arrays = loop.split(args)
        count = min(loop.length, limit or loop.length)
        rows = [ops.unbind(as_tensor(array)) for array in arrays]
        stacked: list[Sequence[Value]] = [()] * count
        for k in range(count)[:: -1 if loop.reverse else 1]:
            results = body([*constants, *carry, *(each[k] for each in rows)], limit)
            carry, stacked[k] = list(results[: loop.carries]), results[loop.carries :]
            if loop.until is not None and not stacked[k] and as_numpy(carry[loop.until]).all():
                break
        columns = ([*map(as_tensor, column)] for column in zip(*stacked, strict=False))
        rest = loop.length - count
        return [
            *carry,
            *(ops.stack(c + [ops.zeros_like(x) for x in c[:1] * rest]) for c in columns),
        ]

    return run
