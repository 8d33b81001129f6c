"""Explains MindSpore's errors for an operation that has no kernel, or no samples."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Sequence

import mindspore as ms
from mindspore import Tensor, nn

from boat_ms._mindspore import dispatch
from boat_ms.errors import BoatError, BoatValueError, UnsupportedOperationError

NO_SAMPLES = "has an array with no samples. Skip such a batch, or check how the data are split."


@contextlib.contextmanager
def explaining_empty_batch(name: str, data: Sequence[Tensor]) -> Iterator[None]:
    """Not refused beforehand, as a sum over no samples is a sound loss."""
    try:
        yield
    except (RuntimeError, ValueError, ZeroDivisionError) as error:
        if isinstance(error, BoatError) or all(tensor.size for tensor in data):
            raise
        raise BoatValueError(f"The batch of {name} is empty: it {NO_SAMPLES}") from error


@contextlib.contextmanager
def explaining_missing_kernels() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if (name := dispatch.missing_kernel(error)) is None:
            raise
        # A late error comes from the wait after a Cell's call, where that Cell is named `cell`.
        frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
        selves = [names.get(name) for names in frames for name in ("self", "cell")]
        cells = dict.fromkeys(type(x).__name__ for x in selves if isinstance(x, nn.Cell))
        place = f" in Cell {' > '.join(cells)}" if cells else ""
        raise UnsupportedOperationError(
            f"{name}{place} has no kernel on {ms.get_context('device_target')}, and boat_ms has no "
            "rule to compute it by. Write it with other operations, or give its Cell a stand-in "
            "with `boat.register_replacement`."
        ).with_traceback(error.__traceback__) from None
