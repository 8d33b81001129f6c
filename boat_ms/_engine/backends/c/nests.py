"""Elementwise expressions that have not been computed yet, and the loop nests that compute them."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from boat_ms._engine.backends.c import views
from boat_ms._engine.backends.c.steps import Nest, Operation
from boat_ms._engine.backends.c.views import Buffer, Runs, View


class Expression:
    """A tree of operations over one index space, with views for leaves. See `Operation`."""

    __slots__ = ("args", "cuts", "detail", "dtype", "name", "operations", "reads", "view")

    def __init__(
        self,
        name: str,
        dtype: np.dtype,
        args: Sequence[Expression] = (),
        view: View | None = None,
        detail: Any = None,
    ) -> None:
        self.name, self.dtype, self.args, self.view, self.detail = name, dtype, args, view, detail
        self.reads: dict[View, None] = {} if view is None else {view: None}
        self.cuts: frozenset[int] = frozenset() if view is None else views.cuts(view.runs)
        #: Those that compute something, each after its arguments.
        self.operations: dict[Expression, None] = {}
        for arg in args:
            self.reads |= arg.reads
            self.operations |= arg.operations
            self.cuts |= arg.cuts
        if args:
            self.operations[self] = None


def load(view: View) -> Expression:
    return Expression("load", view.buffer.dtype, view=view)


def nest(
    name: str, args: Sequence[Expression], size: int, target: View | Runs, detail: Any = None
) -> Nest:
    """The nest that ends by writing a view, or a new buffer laid out as the operands are.

    For a new buffer, ``target`` is a walk that stands still along what is reduced.
    """
    fixed = isinstance(target, View)
    runs = target.runs if isinstance(target, View) else target
    reads = list(dict.fromkeys(view for arg in args for view in arg.reads))
    sizes = views.nested(views.cuts(runs).union(*(arg.cuts for arg in args)))
    assert sizes is not None
    leaders = _leaders(reads)
    if fixed:
        leaders.insert(len(leaders) if name == "scatter" else 0, runs)
    order = _loop_order(sizes, tuple(leaders))
    if not isinstance(target, View):
        kept = [a for a, stride in enumerate(views.strides_in(runs, sizes)) if stride]
        strides = views.dense_strides(sizes, [axis for axis in order if axis in kept])
        buffer = Buffer(math.prod(sizes[axis] for axis in kept), args[-1].dtype)
        target = View(buffer, views.merged(zip(sizes, strides, strict=True)))
    moved = {
        view: View(view.buffer, views.permuted(view.runs, sizes, order), view.offset)
        for view in (*reads, target)
    }
    code: list[Operation] = []
    places: dict[Expression, int] = {}

    def place(x: Expression) -> int:
        if x not in places:
            given = tuple([place(arg) for arg in x.args])
            places[x] = len(code)
            code.append(Operation(x.name, x.dtype, given, x.view and moved[x.view], x.detail))
        return places[x]

    code.append(Operation(name, args[-1].dtype, tuple(map(place, args)), moved[target], detail))
    cuts = frozenset().union(*[views.cuts(view.runs) for view in moved.values()])
    reads = [moved[view] for view in reads] + [moved[target]] * (name == "scatter")
    return Nest(reads, [target], size, code, cuts)


def _leaders(reads: Sequence[View]) -> list[Runs]:
    """The operands' walks, from the one whose layout matters most."""
    weights: collections.Counter[Runs] = collections.Counter()
    for view in reads:
        # In a tie, follow a layout that an earlier step chose, such as channels last.
        weights[view.runs] += 2 * view.extent + (len(view.runs) > 1)
    return [runs for runs, _ in weights.most_common()]


@functools.lru_cache(maxsize=4096)
def _loop_order(sizes: tuple[int, ...], walks: tuple[Runs, ...]) -> tuple[int, ...]:
    """The axes from the outermost, by the strides of the first walk that moves along both."""
    strides = [views.strides_in(runs, sizes) for runs in walks]
    order: list[int] = []
    for axis in range(len(sizes)):
        at = len(order)
        for i in reversed(range(len(order))):
            other = order[i]
            gaps = (abs(s[axis]) - abs(s[other]) for s in strides if s[axis] and s[other])
            gap = next(filter(None, gaps), 0)
            if gap < 0:
                break
            at = i if gap else at
        order.insert(at, axis)
    return tuple(order)
