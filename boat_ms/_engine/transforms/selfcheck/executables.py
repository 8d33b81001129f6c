"""Holds an executable to the NumPy interpreter, which runs the graph one task at a time.

So it sees the faults of the factoring, the task axis, a backend and the machine's compiler.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from boat_ms._engine.backends import Executable, Value, as_numpy
from boat_ms._engine.backends.interpreter.backend import Interpreter
from boat_ms._engine.ir import passes
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.digest import digest
from boat_ms._engine.ir.graph import (
    INPUT,
    ITEM,
    Kind,
    Node,
    Program,
    ordered,
    placeholder,
    rebuild,
)
from boat_ms._engine.ir.scan import SCAN, Loop, row
from boat_ms._engine.ir.vmap import TASK_MEAN
from boat_ms._engine.transforms.selfcheck import points, rounding
from boat_ms._engine.transforms.selfcheck.comparison import (
    OFF,
    POINTS,
    Arrays,
    Record,
    distances,
    tolerance_of,
)
from boat_ms.errors import SelfCheckError

Make = Callable[[Sequence[Node]], Executable]

#: Enough iterations of a loop to show how one hands over to the next.
_ITERATIONS = 2
#: How many nodes' values one executable gives in the search for a fault.
_SEARCHED = 200


def executable(
    program: Program,
    made: Executable,
    args: Sequence[Value],
    tasks: Sequence[int],
    name: str,
    make: Make,
) -> bool:
    """Check ``made``, which is ``make(program.outputs)``. False if there is no verdict.

    ``program`` is the graph of one task, and ``tasks`` the length of each argument's task axis.
    """
    record = Record(made.program, "interpreter", digest(program), made.backend.identity)
    if record.exists():
        return True
    point, first = _Point(program, args, tasks), program.outputs[0]
    for seed in range(POINTS):
        if (wrong := point.wrong(program.outputs, made)) is None:
            return False
        if not wrong:
            record.make()
            return True
        first = program.outputs[wrong[0]]
        point.move(np.random.default_rng(seed))
    raise SelfCheckError(
        f"The code that runs {name} disagrees with the NumPy interpreter, "
        f"{_culprit(point, program.outputs, make) or _when_fused(first)}. "
        "That is a fault of boat_ms, or of this machine's compiler or kernels: please report it. "
        f"On a CPU, the environment variable BOAT_MS_FUSE=0 does without the compiler.\n{OFF}"
    )


class _Point:
    """Arguments in which all tasks are copies of two, so that the reference runs only those."""

    def __init__(self, program: Program, args: Sequence[Value], tasks: Sequence[int]) -> None:
        self._inputs, self._tasks, self._limit = program.inputs, tasks, _limit(program.outputs)
        count = max(tasks, default=0)
        # The Thue-Morse sequence has no period, so no mix-up of the task axis maps it to itself.
        self._copies = np.array([i.bit_count() % 2 for i in range(count or 1)])
        self._values = [
            np.array(as_numpy(x)[[0, -1]]) if n else as_numpy(x)
            for x, n in zip(args, tasks, strict=True)
        ]

    def move(self, random: np.random.Generator) -> None:
        """Far enough to leave a kink, and no further: some arguments are settings."""
        self._values = [
            np.where(x == np.rint(x), x, points.nearby(x, random, reach=1e-3))
            if x.dtype.kind == "f"
            else x
            for x in self._values
        ]

    def wrong(self, outputs: Sequence[Node], made: Executable) -> list[int] | None:
        """The places of the outputs that ``made`` gets wrong. None if none can be compared."""
        reference, args = self._each_task(outputs)
        stacked = [x.ndim > y.ndim for x, y in zip(made.program.outputs, outputs, strict=True)]

        def arrange(results: Arrays) -> Arrays:
            columns = (results[i :: len(outputs)] for i in range(len(outputs)))
            return [
                np.stack(column)[self._copies] if by_task else column[0]
                for column, by_task in zip(columns, stacked, strict=True)
            ]

        theirs = arrange(Executable(reference, Interpreter()).run(args, self._limit))
        given = [
            x[self._copies] if n else x for x, n in zip(self._values, self._tasks, strict=True)
        ]
        ours = list(map(as_numpy, made.run(given, self._limit)))
        sizes = distances(theirs)
        known = np.isfinite(sizes)
        allowed = tolerance_of(outputs) * np.minimum(sizes, _changes(theirs, given)) + 1e-6 * sizes
        gaps = np.where(known, distances(ours, theirs), 0) - np.where(known, allowed, 0)
        del ours
        estimates = rounding.allowances(reference, args, theirs, self._limit, arrange)
        wrong = rounding.unexplained(gaps, estimates).tolist()
        return wrong if wrong or known.all() or _is_finite(given) else None

    def _each_task(self, outputs: Sequence[Node]) -> tuple[Program, list[np.ndarray]]:
        """A graph that has the outputs of one task after those of the other, and its arguments."""
        shares = np.bincount(self._copies) / len(self._copies)
        args: dict[Node, np.ndarray] = {}
        new: list[dict[Node, Node]] = [{} for _ in shares]
        for node, value, count in zip(self._inputs, self._values, self._tasks, strict=True):
            for i, task in enumerate(new):
                task[node] = placeholder(("task", i, node.params), *node.kind) if count else node
                args[task[node]] = value[i, ...] if count else value
        for node in ordered(outputs):
            if node.op is TASK_MEAN:
                terms = [task[node.args[0]] for task in new]
                weighted = functools.reduce(p.add, map(p.mul, terms, shares.tolist()))
                mean = terms[0] if len(set(terms)) == 1 else weighted
            for task in new if node.op is not INPUT else ():
                task[node] = (
                    mean if node.op is TASK_MEAN else rebuild(node, [task[x] for x in node.args])
                )
        program = Program(tuple(args), tuple(task[node] for task in new for node in outputs))
        return program, list(args.values())


def _is_finite(arrays: Arrays) -> bool:
    return not any(np.isnan(x).any() for x in arrays if x.dtype.kind == "f")


def _changes(results: Arrays, args: Arrays) -> np.ndarray:
    """Each result's distance from the most similar argument, to judge an update by its size."""
    alike: dict[Kind, list[np.ndarray]] = defaultdict(list)
    for x in args:
        alike[x.shape, x.dtype].append(x)
    found = np.full(len(results), math.inf)
    for i, y in enumerate(results):
        if y.size > 1 and (others := alike[y.shape, y.dtype]):
            gaps = distances([x.flat[:16] for x in others], [y.flat[:16]] * len(others))
            found[i] = distances([others[gaps.argmin()]], [y])[0]
    return found


def _limit(outputs: Sequence[Node]) -> int:
    """A loop over a sequence must run whole, or the layers after it would see only zeros."""
    sequences = [
        arg.args[0].params[0].length
        for node in passes.every_node(outputs)
        for arg in (node.args if node.op is not SCAN else ())
        if arg.op is ITEM and arg.args[0].op is SCAN and arg.ndim > 2
        if arg.params[0] >= arg.args[0].params[0].carries
    ]
    return max([_ITERATIONS, *sequences])


def _culprit(point: _Point, outputs: Sequence[Node], make: Make) -> str | None:
    """The first node that is wrong when every node is a result."""
    nodes = [x for x in ordered(outputs) if x.args and x.op.results is None and x.size]
    for start in range(0, len(nodes), _SEARCHED):
        part = tuple(nodes[start : start + _SEARCHED])
        if wrong := point.wrong(part, make(part)):
            node = part[wrong[0]]
            if node.op is ITEM and node.args[0].op is SCAN:
                inside = _culprit(point, _first_iterations(node.args[0]), make)
                return inside or "in how a loop passes on or stacks its values"
            return f"first at {_described(node)}"
    return None


def _first_iterations(node: Node) -> Sequence[Node]:
    """The start of a loop, written out."""
    loop: Loop = node.params[0]
    constants, carry, arrays = loop.split(node.args)
    found: list[Node] = []
    for k in range(min(loop.length, _ITERATIONS))[:: -1 if loop.reverse else 1]:
        results = loop.body(*constants, *carry, *(row(x, p.constant(k, "int32")) for x in arrays))
        carry, found = list(results[: loop.carries]), [*found, *results]
    return found


def _when_fused(node: Node) -> str:
    return f"in the result of {_described(node)}, though each operation is right by itself"


def _described(node: Node) -> str:
    shapes = " and ".join(f"{x.dtype}{list(x.shape)}" for x in node.args if x.op.results is None)
    return f"the operation {node.op.name}" + f" of {shapes}" * bool(shapes)
