"""C for the kernels that are not entrywise. Each reads ``x0, x1, ...`` and writes ``y``."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from boat_ms._engine.ir.graph import Shape

#: What a generated function returns for an index out of range.
OUT_OF_RANGE = 58


class Call(NamedTuple):
    args: tuple[Any, ...]
    attributes: tuple[Any, ...]
    shapes: list[Shape]
    out: Shape
    dtype: np.dtype


def parallel(work: int) -> bool:
    """Whether a loop over this many entries is worth sharing among threads."""
    return work >= 1 << 15


def _threads(call: Call, loops: int) -> str:
    return f"#pragma omp parallel for collapse({loops})" * parallel(math.prod(call.out))


def _around(shape: Shape, axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _concat(call: Call) -> str:
    rows, n, after = _around(call.out, call.attributes[0])
    copies, at = [], 0
    for i, shape in enumerate(call.shapes):
        size = shape[call.attributes[0]] * after
        copies.append(f"memcpy(y + b * {n * after} + {at}, x{i} + b * {size}, {size} * sizeof *y);")
        at += size
    return f"for (long b = 0; b < {rows}; b++) {{\n" + "\n".join(copies) + "\n}"


def _checked(count: int, size: int) -> str:
    return f"""int bad = 0;
#pragma omp simd reduction(|:bad)
for (long j = 0; j < {count}; j++) bad |= (uint32_t)x1[j] >= {size}u;
if (bad) return {OUT_OF_RANGE};"""


def _gather(call: Call) -> str:
    (rows, n, after), count = _around(call.shapes[0], call.args[2]), math.prod(call.shapes[1])
    return f"""{_checked(count, n)}
{_threads(call, 2)}
for (long b = 0; b < {rows}; b++) for (long j = 0; j < {count}; j++)
memcpy(y + (b * {count} + j) * {after}, x0 + (b * {n} + x1[j]) * {after}, {after} * sizeof *y);"""


def _segment_sum(call: Call) -> str:
    (count, width), size = call.shapes[0], call.out[0]
    return f"""{_checked(count, size)}
memset(y, 0, {size * width} * sizeof *y);
for (long j = 0; j < {count}; j++) {{
#pragma omp simd
for (long a = 0; a < {width}; a++) y[(long)x1[j] * {width} + a] += x0[j * {width} + a];
}}"""


def _argmax(call: Call) -> str:
    rows, n, after = _around(call.shapes[0], call.attributes[0])
    return f"""{_threads(call, 1)}
for (long b = 0; b < {rows}; b++) {{
#pragma omp simd
for (long a = 0; a < {after}; a++) {{
__typeof__(*x0 + 0) best = x0[b * {n * after} + a];
int32_t at = 0;
#pragma GCC unroll 9
for (int32_t k = 1; k < {n}; k++) {{
__typeof__(best) value = x0[(b * {n} + k) * {after} + a];
at = value > best ? k : at;
best = value > best ? value : best;
}}
y[b * {after} + a] = at;
}}}}"""


#: By kernel: its C statements.
BLOCKS: dict[str, Callable[[Call], str]] = {
    "Concat": _concat,
    "Gather": _gather,
    "UnsortedSegmentSum": _segment_sum,
    "Argmax": _argmax,
}
