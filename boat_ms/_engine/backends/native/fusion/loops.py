"""Writes a group of steps as one C function."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from boat_ms._engine.backends.native.fusion.blocks import parallel
from boat_ms._engine.backends.native.fusion.schedule import cuts, strides_in
from boat_ms._engine.backends.native.fusion.steps import Access, Block, Loop, Step, c_type
from boat_ms._engine.backends.native.views import Writer

# Sums are kept in double precision, on the stack. More results than this means short sums.
_WIDE_SUMS = 8192


class Function(NamedTuple):
    """``code`` follows the function's name. Its arguments point to the reads, then the writes."""

    code: str
    reads: list[str]
    writes: list[str]


def function(w: Writer, group: Sequence[Step], needed: Container[str]) -> Function:
    """``needed`` holds the variables that something outside their own group reads."""
    if isinstance(block := group[0], Block):
        reads, writes, body, names = block.reads, [block.result], block.body, ["y"]
    else:
        nest = _Nest(w, [loop for loop in group if isinstance(loop, Loop)], needed)
        reads, writes, body = nest.reads, nest.writes, nest.code()
        names = [f"y{i}" for i in range(len(writes))]
    arguments = [f"const {c_type(w.kinds[v][1])} *restrict x{i}" for i, v in enumerate(reads)]
    arguments += [
        f"{c_type(w.kinds[v][1])} *restrict {n}" for v, n in zip(writes, names, strict=True)
    ]
    return Function(f"({', '.join(arguments)}) {{\n{body}\nreturn 0;\n}}", reads, writes)


def _literal(value: np.ndarray) -> str:
    number = value.item()
    if not isinstance(number, float):
        return f"({c_type(value.dtype)})({int(number)}LL)"
    special = "NAN" if math.isnan(number) else "-INFINITY" if number < 0 else "INFINITY"
    return f"({c_type(value.dtype)})({number.hex() if math.isfinite(number) else special})"


class _Nest:
    """Loops over one index space. Values pass between them in registers."""

    def __init__(self, w: Writer, loops: Sequence[Loop], needed: Container[str]) -> None:
        self._w = w
        self._sizes = [high // low for low, high in itertools.pairwise(cuts(loops))]
        self.reads: list[str] = []
        self.writes: list[str] = []
        self._values: dict[str, str] = {}
        # Statements around the whole nest, around its innermost loop, and inside that.
        self._first: list[str] = []
        self._last: list[str] = []
        self._before: list[str] = []
        self._after: list[str] = []
        self._inside: list[str] = []
        self._clauses: list[str] = []
        # Threads never add into the same place, so their number cannot change a result.
        self._parallel = parallel(loops[0].work)
        for loop in loops:
            value = loop.expression.format(*(self._read(loop, access) for access in loop.operands))
            if loop.reduction:
                self._reduce(loop, value)
                continue
            self._values[loop.result] = name = self._local(loop.result, value)
            if loop.result in needed:
                self._inside.append(
                    f"{self._output(loop)}[{self._index(loop, loop.target)}] = {name};"
                )

    def _local(self, like: str, value: str) -> str:
        name = f"t{len(self._inside)}"
        self._inside.append(f"{c_type(self._w.kinds[like][1])} {name} = {value};")
        return name

    def _index(self, loop: Loop, access: Access) -> str:
        strides = strides_in(loop, access, self._sizes)
        return " + ".join(
            [str(access.offset), *(f"i{a} * {s}" for a, s in enumerate(strides) if s)]
        )

    def _output(self, loop: Loop) -> str:
        self.writes.append(loop.result)
        return f"y{len(self.writes) - 1}"

    def _read(self, loop: Loop, access: Access) -> str:
        variable = access.variable
        if variable in self._values:
            return self._values[variable]
        if (value := self._w.values.get(variable)) is not None and value.size == 1:
            return _literal(value)
        if variable not in self.reads:
            self.reads.append(variable)
        # Loaded whatever a condition says, so that the choice can be vectorised.
        return self._local(variable, f"x{self.reads.index(variable)}[{self._index(loop, access)}]")

    def _reduce(self, loop: Loop, value: str) -> None:
        shape, dtype = self._w.kinds[loop.result]
        count, y, at = math.prod(shape), self._output(loop), self._index(loop, loop.target)
        self._parallel = self._parallel and bool(strides_in(loop, loop.target, self._sizes)[0])
        adding = loop.reduction == "ReduceSum"
        start = "0" if adding else "-INFINITY"
        merge = "{0} += {1};" if adding else "{0} = {1} > {0} ? {1} : {0};"
        every, kind, total = f"for (long i = 0; i < {count}; i++)", c_type(dtype), y
        if adding and count <= _WIDE_SUMS and loop.work > 64 * count:
            kind, total = "double", f"wide_{y}"
            self._first.append(f"double {total}[{count}];")
            self._last.append(f"{every} {y}[i] = {total}[i];")
        self._first.append(f"{every} {total}[i] = {start};")
        if self._sizes and not strides_in(loop, loop.target, self._sizes)[-1]:
            self._before.append(f"{kind} part_{y} = {start};")
            self._clauses.append(f"reduction({'+' if adding else 'max'}:part_{y})")
            self._inside.append(merge.format(f"part_{y}", value))
            self._after.append(merge.format(f"{total}[{at}]", f"part_{y}"))
        else:
            self._inside.append(merge.format(f"{total}[{at}]", value))

    def code(self) -> str:
        heads = [f"for (long i{a} = 0; i{a} < {n}; i{a}++)" for a, n in enumerate(self._sizes)]
        innermost = [" ".join(["#pragma omp simd", *self._clauses]), heads.pop()] if heads else []
        if self._parallel and heads:
            heads.insert(0, "#pragma omp parallel for")
        elif self._parallel:
            innermost[0] = "#pragma omp parallel for simd schedule(simd:static)"
        inner = [*self._before, *innermost, "{", *self._inside, "}", *self._after]
        return "\n".join([*self._first, *heads, "{", *inner, "}", *self._last])
