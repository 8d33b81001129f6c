"""Points near the real one, at which a function is checked."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
from mindspore import Tensor

from boat_ms._engine.backends import Value, as_numpy, as_tensor
from boat_ms._engine.frontend.noise import Noise
from boat_ms._engine.frontend.trace import Trace, UserFunction
from boat_ms._engine.ir.graph import is_float
from boat_ms._mindspore import storage

KEY = (0,)
PERIOD = 65521


def uniform(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Numbers in [0, 1). A long array repeats them with an odd period, which is much faster."""
    return np.resize(random.random(min(math.prod(shape), PERIOD), np.float32), shape)


def nearby(
    value: Value, random: np.random.Generator, fill: bool = False, reach: float = 0.1
) -> np.ndarray:
    """Other values that keep signs and ranges. With ``fill``, zeros become small numbers."""
    values = as_numpy(value)
    if not is_float(values.dtype):
        return np.roll(values, 1, 0) if values.ndim else values.copy()
    shares = random.random(min(values.size, PERIOD), np.float32).astype(values.dtype)
    shares *= -reach
    shares += 1
    moved = np.resize(shares, values.shape)
    zero = np.flatnonzero(values == 0 if fill else ())
    filling = (1 - moved.flat[zero]) / 2
    moved *= values
    moved.flat[zero] = filling
    return moved


def other_data(trace: Trace, data: Sequence[Tensor], random: np.random.Generator) -> list[Tensor]:
    """What the function read on the host stays."""
    pairs = zip(data, trace.graph.others, strict=False)
    return [
        t if node in trace.reads or not t.size else as_tensor(nearby(t, random))
        for t, node in pairs
    ]


@contextlib.contextmanager
def elsewhere(f: UserFunction, random: np.random.Generator) -> Iterator[None]:
    """Move the parameters a little."""
    with contextlib.ExitStack() as stack:
        for q in f.parameters:  # one at a time, so that only the old values are held
            if q.size:
                stack.callback(storage.write, q, old := np.array(as_numpy(q)))
                storage.write(q, nearby(old, random, fill=True))
        yield


def arguments(f: UserFunction, trace: Trace, data: Sequence[Tensor]) -> list[Value]:
    """The values of the inputs of the trace's graph."""
    noise = Noise(KEY)
    return [*f.parameters, *data, *trace.captured, *(noise.draw(*draw) for draw in trace.draws)]
