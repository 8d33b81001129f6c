"""Packs runs of C functions into custom operators, and writes the graph that calls them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import mindspore as ms
import numpy as np
from mindspore import ops

from boat_ms._engine.backends.native.fusion import loops, toolchain
from boat_ms._engine.backends.native.fusion.direct import Direct
from boat_ms._engine.backends.native.fusion.schedule import schedule
from boat_ms._engine.backends.native.fusion.steps import Step, step
from boat_ms._engine.backends.native.views import Writer
from boat_ms._engine.ir.graph import Shape
from boat_ms._mindspore import dtypes

# An operator holds all its inputs until it ends, so one ends after each large step.
_LARGE = 1 << 18
# Entries touched. In a smaller graph, idle threads cost more than working ones save.
_WORTH_THREADS = 1 << 22
_SIGNATURE = (
    "(int count, void **p, int *ranks, int64_t **shapes, const char **types, void *a, void *b)"
)


@dataclass(eq=False)
class _Operator:
    functions: list[loops.Function] = field(default_factory=list)
    closed: bool = False

    def inputs(self) -> list[str]:
        written = {v for function in self.functions for v in function.writes}
        reads = (v for function in self.functions for v in function.reads if v not in written)
        return list(dict.fromkeys(reads))


def fuse(w: Writer, inputs: Sequence[str], results: Sequence[str]) -> list[str] | Direct:
    """The lines of a graph that computes ``results``; or, if all of it is C, that function."""
    roots: dict[str, str] = {}
    steps = []
    for instruction in w.instructions:
        if w.kernels.get(instruction.function, ("",))[0] == "Reshape":
            roots[instruction.result] = roots.get(instruction.args[0], instruction.args[0])
        else:
            steps.append(step(w, instruction, lambda v: roots.get(v, v)))
    returned = {roots.get(v, v) for v in results}
    units = _units(w, schedule(steps), returned)
    if all(isinstance(unit, _Operator) for unit in units):
        whole = _Operator(
            [f for unit in units if isinstance(unit, _Operator) for f in unit.functions]
        )
        outputs = [roots.get(v, v) for v in results]
        threads = sum(step.work for step in steps) >= _WORTH_THREADS
        return _Library(w).direct(whole, inputs, outputs, [w.kinds[v] for v in results], threads)
    # What MindSpore's own kernels and the caller ask for, each in a shape of its own.
    asked = [v for unit in units if isinstance(unit, Step) for v in w.variables(unit.instruction)]
    wanted = {roots.get(v, v): w.kinds[v][0] for v in reversed([*asked, *results])}
    shared = {v for unit in units if isinstance(unit, _Operator) for v in unit.inputs()} | {*wanted}

    library, lines = _Library(w), []
    held: dict[str, tuple[str, Shape]] = {}

    def holder(root: str) -> tuple[str, Shape]:
        return held.get(root, (root, w.kinds[root][0]))

    def provide(variable: str) -> None:
        (source, shape), target = holder(roots.get(variable, variable)), w.kinds[variable][0]
        if source != variable:
            reshape = w.primitive("Reshape")
            lines.append(
                f"{variable} = " + (source if shape == target else f"{reshape}({source}, {target})")
            )

    for unit in units:
        if isinstance(unit, Step):
            for variable in w.variables(unit.instruction):
                provide(variable)
            lines.append(str(unit.instruction))
            continue
        outputs = [v for function in unit.functions for v in function.writes if v in shared]
        # A result with no axes would come back as a Python number.
        shapes = [wanted.get(v, w.kinds[v][0]) or (1,) for v in outputs]
        given = unit.inputs() or list(inputs[:1])  # an operator needs some input
        name = library.add(unit, given, outputs, shapes)
        lines.append(f"{name}_out = {name}({', '.join(holder(v)[0] for v in given)})")
        for i, (variable, shape) in enumerate(zip(outputs, shapes, strict=True)):
            lines.append(f"{variable}_out = {name}_out[{i}]")
            held[variable] = (f"{variable}_out", shape)
    for variable in results:
        provide(variable)
    library.link()
    return list(dict.fromkeys(lines))


def _units(w: Writer, groups: list[list[Step]], returned: set[str]) -> list[Step | _Operator]:
    needed = set(returned)
    for group in groups:
        needed |= {v for member in group for v in member.reads} - {m.result for m in group}
    units: list[Step | _Operator] = []
    for group in groups:
        if type(group[0]) is Step:
            units.append(group[0])
            continue
        operator = units[-1] if units else None
        if not isinstance(operator, _Operator) or operator.closed:
            units.append(operator := _Operator())
        operator.functions.append(loops.function(w, group, needed))
        operator.closed = group[0].work >= _LARGE
    return units


class _Library:
    """The C source of one graph. Equal functions, as in the steps of a loop, are written once."""

    def __init__(self, w: Writer) -> None:
        self._w = w
        self._functions: dict[str, str] = {}
        self._entries: dict[str, str] = {}
        self._operators: dict[str, tuple[str, list[Shape], list[object]]] = {}

    def _bytes(self, variable: str) -> int:
        shape, dtype = self._w.kinds[variable]
        return -(-math.prod(shape) * dtype.itemsize // 64) * 64

    def _entry(self, operator: _Operator, inputs: list[str], outputs: list[str]) -> tuple[str, int]:
        """The C function that runs an operator, and the bytes of scratch space that it needs."""
        pointers = {variable: f"p[{i}]" for i, variable in enumerate([*inputs, *outputs])}
        lines = [f"char *scratch = p[{len(pointers)}];", "int status;"]
        last_read = {v: i for i, function in enumerate(operator.functions) for v in function.reads}
        free: dict[int, list[str]] = defaultdict(list)
        used = 0
        for i, function in enumerate(operator.functions):
            for variable in (v for v in function.writes if v not in pointers):
                size = self._bytes(variable)
                if not free[size]:
                    free[size].append(f"(void *)(scratch + {used})")
                    used += size
                pointers[variable] = free[size].pop()
            name = self._functions.setdefault(function.code, f"f{len(self._functions)}")
            call = f"{name}({', '.join(pointers[v] for v in (*function.reads, *function.writes))})"
            lines.append(f"if ((status = {call})) return status;")
            for variable in dict.fromkeys(function.reads):
                if last_read[variable] == i and "scratch" in pointers[variable]:
                    free[self._bytes(variable)].append(pointers[variable])
        return self._entries.setdefault("\n".join(lines), f"boat_{len(self._entries)}"), used

    def _build(self, *, threads: bool) -> str:
        source = []
        for code, name in self._functions.items():
            source.append(f"static __attribute__((noinline)) int {name}{code}")
        for code, name in self._entries.items():
            source.append(f"int {name}{_SIGNATURE} {{\n{code}\nreturn 0;\n}}")
        return toolchain.build("\n".join(source), threads=threads)

    def direct(
        self,
        operator: _Operator,
        arguments: Sequence[str],
        outputs: list[str],
        kinds: list[tuple[Shape, np.dtype]],
        threads: bool,
    ) -> Direct:
        inputs, constants = operator.inputs(), self._w.values
        entry, scratch = self._entry(operator, inputs, outputs)
        sources = [constants[v] if v in constants else arguments.index(v) for v in inputs]
        return Direct(self._build(threads=threads), entry, sources, kinds, scratch)

    def add(
        self, operator: _Operator, inputs: list[str], outputs: list[str], shapes: list[Shape]
    ) -> str:
        """The name under which the graph calls this operator. Its last result is scratch space."""
        entry, scratch = self._entry(operator, inputs, outputs)
        types = [dtypes.to_mindspore(self._w.kinds[v][1]) for v in outputs]
        name = f"fused{len(self._operators)}"
        self._operators[name] = (entry, [*shapes, (scratch // 4 + 1,)], [*types, ms.float32])
        return name

    def link(self) -> None:
        # Between MindSpore's kernels, its spinning threads and OpenMP's would fight for the cores.
        path = self._build(threads=False) if self._operators else ""
        for name, (entry, shapes, types) in self._operators.items():
            self._w.objects[name] = ops.Custom(
                f"{path}:{entry}", tuple(shapes), tuple(types), "aot"
            )
