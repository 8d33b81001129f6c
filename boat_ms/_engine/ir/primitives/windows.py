"""The geometry of sliding windows, which convolution and pooling share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from boat_ms._engine.ir.graph import Shape


class Window(NamedTuple):
    """On each axis, tap ``k`` of window ``p`` reads position ``p stride + k dilation - before``."""

    #: The spatial shape that is read, and the number of windows.
    size: Shape
    out: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    #: The padding at the start of each axis.
    before: Shape

    @classmethod
    def of(cls, *fields: Iterable[int]) -> Window:
        return cls(*(tuple(map(int, field)) for field in fields))

    @property
    def after(self) -> Shape:
        """The padding that is read at the end of each axis; negative if a tail is left unread."""
        axes = zip(*self, strict=True)
        return tuple((m - 1) * s + (k - 1) * d + 1 - b - n for n, m, k, s, d, b in axes)

    def table(self) -> np.ndarray:
        """``table[p, k]``: the flat position at tap ``k`` of window ``p``, or -1 in padding."""
        size, _, _, stride, dilation, before = (np.reshape(field, (-1, 1, 1)) for field in self)
        windows = np.indices(self.out).reshape(len(size), -1, 1) * stride
        at = windows + np.indices(self.kernel).reshape(len(size), 1, -1) * dilation - before
        inside = ((at >= 0) & (at < size)).all(axis=0)
        return np.where(inside, np.ravel_multi_index(tuple(at), self.size, mode="clip"), -1)

    def inverse_table(self) -> np.ndarray:
        """``inverse[q, k]``: the window whose tap ``k`` reads position ``q``, or -1."""
        table = self.table()
        inverse = np.full((np.prod(self.size), table.shape[1]), -1)
        window, tap = np.nonzero(table >= 0)
        inverse[table[window, tap], tap] = window
        return inverse
