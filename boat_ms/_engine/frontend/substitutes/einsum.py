"""``ops.einsum``, which has no CPU kernel, as transposes and matrix products."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, ops

from boat_ms._engine.frontend.sandbox import Original, Sandbox, substitutes
from boat_ms._mindspore import dispatch
from boat_ms.errors import BoatValueError

#: A letter for each axis, or for those under an ellipsis a number that counts from its end.
Labels = list[Any]
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    problem = BoatValueError(f"einsum: {equation!r} does not fit operands of {list(ranks)} axes.")

    def labelled(term: str, rank: int | None, spare: int = 0) -> Labels:
        if not (parts := _TERM.fullmatch(term)):
            raise problem
        spare = spare if rank is None else rank - len(parts[1] + parts[3])
        labels = [*parts[1], *(range(-spare, 0) if parts[2] else ()), *parts[3]]
        if rank is not None and len(labels) != rank:
            raise problem
        return labels

    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(ranks):
        raise problem
    terms = [labelled(term, rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    every = [label for term in terms for label in term]
    if not arrow:
        right = "..." + "".join(
            sorted(k for k in every if isinstance(k, str) and left.count(k) == 1)
        )
    out = labelled(right, None, len({label for label in every if isinstance(label, int)}))
    if len(set(out)) < len(out) or not set(out) <= set(every):
        raise problem
    return terms, out


def _reduced(x: Tensor, labels: Labels, needed: Labels) -> tuple[Tensor, Labels]:
    """Take the diagonal of repeated labels, and sum out those that are not needed."""
    while (twice := next((k for k in labels if labels.count(k) > 1), None)) is not None:
        pair = [axis for axis, label in enumerate(labels) if label == twice][:2]
        x = ops.diagonal(x, 0, *pair)
        labels = [*(label for axis, label in enumerate(labels) if axis not in pair), twice]
    summed = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    return x.sum(summed) if summed else x, [label for label in labels if label in needed]


def _arranged(x: Tensor, labels: Labels, order: Labels) -> Tensor:
    return x if labels == order else x.transpose([labels.index(label) for label in order])


@substitutes(ops.Einsum, missing=True)
def _stock(box: Sandbox, original: Original, op: Any, operands: Sequence[Tensor]) -> Tensor:
    return einsum(op.attrs["equation"], operands)


@substitutes(*dispatch.primitives("EinsumExt"), missing=True)
def _mint(box: Sandbox, original: Original, op: Any, *args: Any) -> Tensor:
    return einsum(*args)


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    terms, out = _parse(equation, [x.ndim for x in operands])
    sizes: dict[Any, int] = {}
    for x, term in zip(operands, terms, strict=True):
        for label, n in zip(term, x.shape, strict=True):
            if n != 1 and sizes.setdefault(label, n) != n:
                raise BoatValueError(f"einsum: axis {label} has sizes {sizes[label]} and {n}.")

    def shape(labels: Labels) -> tuple[int, ...]:
        return tuple(sizes.get(label, 1) for label in labels)

    def grouped(x: Tensor, labels: Labels, *groups: Labels) -> Tensor:
        x = x if x.shape == shape(labels) else x.broadcast_to(shape(labels))
        x = _arranged(x, labels, [label for group in groups for label in group])
        return x.reshape([math.prod(shape(group)) for group in groups])

    a, left = operands[0], terms[0]
    for i in range(1, len(operands)):
        later = [*out, *(label for term in terms[i + 1 :] for label in term)]
        a, left = _reduced(a, left, later + terms[i])
        b, right = _reduced(operands[i], terms[i], later + left)
        batch = [k for k in left if k in right and k in later]
        inner = [k for k in left if k in right and k not in later]
        rows, columns = [k for k in left if k not in right], [k for k in right if k not in left]
        a = ops.bmm(grouped(a, left, batch, rows, inner), grouped(b, right, batch, inner, columns))
        left = batch + rows + columns
        a = a.reshape(shape(left))
    return _arranged(*_reduced(a, left, out), out)
