"""Renders a group of nests as one C kernel, and the launch that runs it over their tiles."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from boat_ms._engine.backends.c import operations, tiling, views
from boat_ms._engine.backends.c.nests import load, nest
from boat_ms._engine.backends.c.operations import in_memory, in_register
from boat_ms._engine.backends.c.steps import Launch, Nest, Operation
from boat_ms._engine.backends.c.views import Buffer, View

_WRITES = ("store", "reduce", "scatter")


def launches(group: Sequence[Nest], needed: Container[Buffer], lanes: int) -> list[Launch]:
    """Of the temporary buffers that the group stores, only the ``needed`` ones are written."""
    code = _merged(group, needed)
    size, ends = group[0].size, [x for x in code if x.name in _WRITES]
    if not ends:
        return []
    operands = list(dict.fromkeys(x.view for x in code if x.view))
    sizes = views.nested(frozenset().union(*[views.cuts(x.runs) for x in operands])) or ()
    sizes = (1,) * (2 - len(sizes)) + sizes
    strides = {view: views.strides_in(view.runs, sizes) for view in operands}
    totals = {x.view: x for x in ends if x.view and x.name != "store"}
    reduced = [n > 1 and any(not strides[x][a] for x in totals) for a, n in enumerate(sizes)]
    large = [strides[view] for view in operands if view.extent == size]
    cost = 1 + sum(3 if x.view else 1 if x.name in operations.CHEAP else 16 for x in code) // 10
    splittable = any(x.name == "reduce" for x in ends)
    tiles = tiling.tiled(sizes, large, reduced, cost, splittable, lanes)
    kernel = _Kernel(code, strides, tiles, sizes, lanes)

    split = totals if tiles.parts > 1 else {}
    partial = {x: View(Buffer(tiles.parts * x.buffer.size, x.buffer.dtype), x.runs) for x in split}
    fields: list[Any] = [len(operands), len(sizes), tiles.kept, tiles.reduced, tiles.parts]
    fields.append(tiles.tasks)
    for axis in tiles.row, tiles.column:
        fields += [sizes[axis], tiles.blocks[axis], tiles.loops.index(axis)]
    for view in operands:
        fields += [partial.get(view, view), view.buffer.bytes * (view in partial)]
    for axis in tiles.loops:
        block = tiles.blocks[axis]
        fields.append(-(-sizes[axis] // block))
        fields += [strides[view][axis] * block * view.buffer.dtype.itemsize for view in operands]
    reads = [x.view for x in code if x.view and x.name not in ("store", "reduce")]
    writes = [partial.get(x.view, x.view) for x in ends if x.view]
    launch = Launch(reads, writes, "fused", fields + kernel.numbers, size * cost, kernel.source)
    launch.overwrites.update(_overwrites(code))
    sums = [summed(partial[x].buffer, x.buffer, totals[x].detail) for x in partial]
    return [launch, *(launches(sums, {x.buffer for x in partial}, lanes) if sums else [])]


def summed(parts: Buffer, total: Buffer, combine: str = "Add") -> Nest:
    """The nest that combines partial results, which lie one after another."""
    target = View(total, views.merged([(parts.size // total.size, 0), (total.size, 1)]))
    return nest(
        "reduce", [load(View(parts, views.row_major(parts.size)))], parts.size, target, combine
    )


def _merged(group: Sequence[Nest], needed: Container[Buffer]) -> list[Operation]:
    """The nests' operations with no repeats, and with values passed on in registers."""
    places: dict[Operation, int] = {}
    stored: dict[View | None, int] = {}
    for member in group:
        own: list[int] = []
        for x in member.code:
            if x.args:
                x = Operation(x.name, x.dtype, tuple([own[i] for i in x.args]), x.view, x.detail)
            if x.name == "store" and x.view:
                stored[x.view] = x.args[0]
                if x.view.buffer.is_temporary and x.view.buffer not in needed:
                    continue
            passed = x.name == "load" and x.view in stored
            own.append(stored[x.view] if passed else places.setdefault(x, len(places)))
    return list(places)


def _overwrites(code: Sequence[Operation]) -> dict[Buffer, list[Buffer]]:
    uses: dict[Buffer, list[Operation]] = {}
    for x in code:
        if x.view:
            uses.setdefault(x.view.buffer.root, []).append(x)
    once = [
        (x.name, x.view) for x, *more in uses.values() if not more and x.view and x.view.is_whole
    ]
    return {
        new.buffer: [
            old.buffer
            for use, old in once
            if use == "load" and old.runs == new.runs and old.buffer.bytes == new.buffer.bytes
        ]
        for use, new in once
        if use == "store"
    }


class _Kernel:
    """C for one tile: an outer and an inner loop, one over rows ``i`` and one over columns ``j``.

    The source says only how operands move. Their strides are the ``numbers``, which it reads as
    ``s``, so that it serves for other sizes.
    """

    def __init__(
        self,
        code: Sequence[Operation],
        strides: dict[View, tuple[int, ...]],
        tiles: tiling.Tiling,
        sizes: Sequence[int],
        lanes: int,
    ) -> None:
        self._code, self._strides, self._tiles, self._lanes = code, strides, tiles, lanes
        self._single = sizes[tiles.column] == 1
        self._operands = {view: i for i, view in enumerate(strides)}
        self._named: dict[tuple[str, int], int] = {}
        self._declared: list[str] = []
        # Statements by how many loops enclose them, before and after the loop within.
        self._before: list[list[str]] = [[], [], []]
        self._after: list[list[str]] = [[], [], []]
        self._depths: list[int] = []
        self._column_depth, self._row_depth = (1, 2) if tiles.downward else (2, 1)
        for i, x in enumerate(code):
            self._depths.append(self._write(i, x) if x.name in _WRITES else self._value(i, x))
        self.numbers = [number for _, number in self._named]
        rows = "for (int64 i = 0; i < rows; i++) {"
        columns = "for (int64 j = 0; j < columns; j += LANES) { int n = MIN(columns - j, LANES);"
        outer, inner = (columns, rows) if tiles.downward else (rows, columns)
        if not any(walk[tiles.row] for walk in strides.values()) and sizes[tiles.row] == 1:
            outer, inner = (x.replace(rows, "{ const int64 i = 0;") for x in (outer, inner))
        lines = [
            *(
                f"{in_memory(x.buffer.dtype)} *p{i} = (void *)p[{i}];"
                for i, x in enumerate(strides)
            ),
            *(f"const int64 s{i} = s[{i}];" for i in range(len(self.numbers))),
        ]
        (top, middle, bottom), (last, closing, stores) = self._before, self._after
        lines += [*top, outer, *middle, inner, *bottom, *stores, "}", *closing, "}", *last]
        if any(x.name in ("take", "scatter") for x in code):
            lines = [
                "v_int32 bad = {0};",
                *lines,
                "for (int l = 0; l < LANES; l++) if (bad[l]) return 1;",
            ]
        self.source = "\n".join(["{", *lines, "return 0;", "}"])

    def _number(self, role: str, value: int) -> str:
        return f"s{self._named.setdefault((role, value), len(self._named))}"

    def _access(self, view: View) -> tuple[str, str, int]:
        """The address of the present entries, their step, and the innermost loop that moves it."""
        down, across = (self._strides[view][a] for a in (self._tiles.row, self._tiles.column))
        address = f"p{self._operands[view]}"
        step = str(across) if across in (0, 1) else self._number("column", across)
        address += f" + i * {self._number('row', down)}" if down else ""
        address += "" if not across else " + j" if across == 1 else f" + j * {step}"
        return address, step, max(self._row_depth * bool(down), self._column_depth * bool(across))

    def _value(self, i: int, x: Operation) -> int:
        depth = max([self._depths[arg] for arg in x.args], default=0)
        kind = in_register(x.dtype)
        if x.name == "literal":
            value = f"SPLAT({kind}, {-x.detail if x.dtype.kind == 'b' else x.detail})"
        elif x.view is None:
            lanes = "1" if self._single else "n" if depth == 2 else "LANES"
            given = self._code[x.args[-1]].dtype
            args = [f"t{arg}" for arg in x.args]
            value = operations.expression(x.name, args, given, x.dtype, lanes)
            if lanes == "1" and value.startswith("EACH"):
                value = f"SPLAT({kind}, {value}[0])"
        elif x.name == "take":
            address, step, uniform = self._indexed(i, x)
            each = f"EACH({in_memory(x.dtype)}, n, ({address})[l * {step}])"
            value, depth = _read(address, step, x.dtype) if uniform else each, 2
            value = operations.loaded(value, x.dtype)
        else:
            address, step, depth = self._access(x.view)
            value = operations.loaded(_read(address, step, x.dtype), x.dtype)
        self._before[depth].append(f"v_{kind} t{i} = (v_{kind})({value});")
        return depth

    def _indexed(self, i: int, x: Operation) -> tuple[str, str, bool]:
        """The address and step of a take or a scatter, and whether all lanes have one index."""
        assert x.view is not None
        (address, step, _), index = self._access(x.view), self._code[x.args[0]]
        uniform = index.name == "load" and index.view is not None
        uniform = uniform and not self._strides[index.view][self._tiles.column]  # type: ignore[index]
        stride, size = self._number("index", x.detail[0]), self._number("bound", x.detail[1])
        self._before[2].append(f"v_int32 k{i} = CHECKED(t{x.args[0]}, {size}, n);")
        return f"{address} + k{i}[{0 if uniform else 'l'}] * {stride}", step, uniform

    def _write(self, i: int, x: Operation) -> int:
        """Writes come last in their loop, as a result may lie where an operand did."""
        assert x.view is not None
        value = f"t{x.args[-1]}"
        if x.name == "store":
            address, step, _ = self._access(x.view)
            self._after[2].append(_written(address, step, x.dtype, value))
        elif x.name == "reduce":
            self._reduce(f"t{i}", value, x)
        else:
            address, step, uniform = self._indexed(i, x)
            each = f"for (int l = 0; l < n; l++) ({address})[l * {step}] += {value}[l];"
            total = f"({_read(address, step, x.dtype)} + {value})"
            whole = uniform and step != "0"
            self._after[2].append(_written(address, step, x.dtype, total) if whole else each)
        return 2

    def _reduce(self, total: str, value: str, x: Operation) -> None:
        assert x.view is not None
        kind, (address, step, depth) = in_register(x.dtype), self._access(x.view)
        neutral = f"SPLAT({kind}, {_lowest(x.dtype) if x.detail == 'Maximum' else 0})"

        def combine(other: str) -> str:
            both = operations.expression(x.detail, [total, "u"], x.dtype, x.dtype, "n")
            return f"{{ v_{kind} u = (v_{kind})({other}); {total} = {both}; }}"

        self._before[depth].append(f"v_{kind} {total} = {neutral};")
        across = not self._tiles.downward
        self._before[2].append(
            combine(f"SELECT(IOTA < n, {value}, {neutral})" if across else value)
        )
        lines = self._after[depth]
        for shift in range(self._lanes.bit_length() - 1 if across else 0):
            lines.append(combine(f"SHUFFLE({total}, {total}, PARTNER, {1 << shift})"))
        lines.append(
            f"if (!first) {combine(operations.loaded(_read(address, step, x.dtype), x.dtype))}"
        )
        lines.append(_written(address, step, x.dtype, total))


def _lowest(dtype: np.dtype) -> str:
    if dtype.kind in "iu":
        return f"{np.iinfo(dtype).min + 1}ll - 1"
    return "-__builtin_inff()"


def _read(address: str, step: str, dtype: np.dtype) -> str:
    kind = in_memory(dtype)
    if step == "0":
        return f"SPLAT({kind}, *({address}))"
    if step == "1":
        return f"{'LOAD4' if dtype.itemsize == 4 else 'LOAD'}({kind}, {address}, n)"
    return f"GATHER({kind}, {address}, {step}, n)"


def _written(address: str, step: str, dtype: np.dtype, value: str) -> str:
    kind, value = in_memory(dtype), operations.stored(value, dtype)
    if step == "0":
        return f"*({address}) = {value}[0];"
    if step == "1":
        return f"{'STORE4' if dtype.itemsize == 4 else 'STORE'}({kind}, {address}, n, {value});"
    return f"SPREAD({kind}, {address}, {step}, n, {value});"
