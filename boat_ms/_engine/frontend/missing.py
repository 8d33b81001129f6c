"""Explains MindSpore's error for an operation that has no kernel."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

import mindspore as ms
from mindspore import nn

from boat_ms._mindspore import dispatch
from boat_ms.errors import UnsupportedOperationError


@contextlib.contextmanager
def explaining_missing_kernels() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if (name := dispatch.missing_kernel(error)) is None:
            raise
        selves = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        cells = dict.fromkeys(type(x).__name__ for x in selves if isinstance(x, nn.Cell))
        place = f" in Cell {' > '.join(cells)}" if cells else ""
        raise UnsupportedOperationError(
            f"{name}{place} has no kernel on {ms.get_context('device_target')}, and boat_ms has no "
            "rule to compute it by. Write it with other operations, or give its Cell a stand-in "
            "with `boat.register_replacement`."
        ).with_traceback(error.__traceback__) from None
