"""Scan: a loop as one node, with its derivative and vmap rules.

A scan's arguments are its constants, its first carry, and arrays with a row for each iteration. Its
results are the last carry and, stacked, what each iteration gave. Every scan also offers the
history of its carry and its costly products, which a later loop may read; ``passes.pruned``
removes those that nothing reads.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from boat_ms._engine.ir import autodiff, vmap
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import (
    CONSTANT,
    INDEX,
    ITEM,
    Kind,
    Node,
    Op,
    Program,
    fresh,
    inputs_of,
    item,
    make_multiple,
    ordered,
    pack,
    placeholder,
    rewrite,
)
from boat_ms._engine.ir.primitives.contraction import CONTRACT
from boat_ms._engine.ir.primitives.elementwise import ADD, widens
from boat_ms._engine.ir.primitives.indexing import TAKE
from boat_ms._engine.ir.primitives.structure import BROADCAST, RESHAPE, TRANSPOSE

T = TypeVar("T")
Nodes = Sequence[Node]
#: ``step(index, *carry)`` gives the next carry and the values to stack.
Step = Callable[..., tuple[Nodes, Nodes]]

#: How many entries a loop may keep of an earlier loop's products, rather than recompute them.
RESIDUAL_BUDGET = 1 << 25
#: How many times the size of its carry a loop may stack for the factors of one product.
_FACTORS = 4
_VIEWS = (CONSTANT, BROADCAST, RESHAPE, TRANSPOSE)


class Loop(NamedTuple):
    """The parameter of a scan. ``body`` maps (constants, carry, rows) to (carry, rows)."""

    body: Program
    constants: int
    carries: int
    length: int
    #: Whether the rows are read, and written, from the last to the first.
    reverse: bool
    #: The place of a boolean carry. Once all of it is true, iterations change nothing, so a
    #: backend may end a loop that stacks nothing.
    until: int | None

    def split(self, args: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The constants, the carry and the rows among a scan's arguments or its body's inputs."""
        end = self.constants + self.carries
        return list(args[: self.constants]), list(args[self.constants : end]), list(args[end:])

    def results(self) -> list[Kind]:
        carry, rows = self.body.outputs[: self.carries], self.body.outputs[self.carries :]
        return [*(x.kind for x in carry), *(((self.length, *x.shape), x.dtype) for x in rows)]


def row(stacked: Node, index: Node) -> Node:
    """``stacked[index]``, simplified where the rows are known."""
    if stacked.op is BROADCAST and stacked.args[0].shape[0] == 1:
        return p.broadcast(p.drop_axes(stacked.args[0], [0]), stacked.shape[1:])
    if stacked.op is CONSTANT and stacked is p.arange(stacked.shape[0]):
        return index
    if stacked.op is TAKE and stacked.params[0] == 0 and stacked.args[1].ndim:
        return p.take(stacked.args[0], row(stacked.args[1], index), 0)
    return p.take(stacked, index, 0)


def scan(
    step: Step,
    init: Nodes,
    length: int,
    *,
    reverse: bool = False,
    until: int | None = None,
    budget: int = RESIDUAL_BUDGET,
) -> tuple[list[Node], list[Node]]:
    """The last carry and the stacked values of ``step`` over ``range(length)``.

    ``step`` is called once and may use any node; it reads a row by ``row(stacked, index)``. Work
    that no iteration changes is moved out of the loop.
    """
    index, carry = placeholder(object(), (), INDEX), [fresh(x) for x in init]
    new, stacked = step(index, *carry)
    if [x.kind for x in new] != [x.kind for x in init]:
        raise TypeError(f"A loop's carry changes from {list(init)} to {list(new)}.")
    unchanged = {x: first for x, y, first in zip(carry, new, init, strict=True) if x is y}
    moving = [i for i, x in enumerate(carry) if x not in unchanged]
    outputs = rewrite([*(new[i] for i in moving), *stacked], unchanged)
    outputs = _with_residuals(outputs, index, length, budget)
    flag = moving.index(until) if until in moving else None
    start = {carry[i]: init[i] for i in moving}
    results = _closed(outputs, index, start, length, reverse, flag)
    last = dict(zip(moving, results, strict=False))
    return [last.get(i, first) for i, first in enumerate(init)], results[len(moving) :]


def remat(outputs: Nodes, inputs: Nodes) -> list[Node]:
    """The outputs, with all that lies between them and ``inputs`` recomputed by each derivative.

    That is what a loop's derivative does, so this is a loop of one iteration.
    """

    def step(k: Node) -> tuple[Nodes, Nodes]:
        return [], rewrite(outputs, {x: p.take(p.reshape(x, (1, *x.shape)), k, 0) for x in inputs})

    return [p.drop_axes(x, [0]) for x in scan(step, [], 1, budget=0)[1]]


def _is_row(node: Node, index: Node, length: int) -> bool:
    taken = node.op is TAKE and node.args[1] is index and node.params[0] == 0
    return taken and node.args[0].shape[0] == length


def _closed(
    outputs: Nodes,
    index: Node,
    start: Mapping[Node, Node],
    length: int,
    reverse: bool,
    until: int | None,
) -> list[Node]:
    """Closure conversion: the results of a scan whose body reads nothing but its inputs."""
    inside, rows = {index, *start}, {index: p.arange(length)}
    for node in (order := ordered(outputs)):
        if _is_row(node, index, length) and node.args[0] not in inside:
            rows[node] = node.args[0]
        if any(arg in inside for arg in node.args):
            inside.add(node)
    new, given = outputs[: len(start)], outputs[len(start) :]
    # Of a row that is read from outside the loop, such as a batch, only the index is stacked.
    read = [x.op is TAKE and x.params[0] == 0 and x.args[0] not in inside for x in given]
    stacked = [x.args[1] if flag else x for x, flag in zip(given, read, strict=True)]
    costly = [node for node in order if node in inside and node.op.work is not None]
    kept = [x for x in dict.fromkeys([*stacked, *start, *costly]) if x in inside and x not in rows]

    def is_input(node: Node) -> bool:
        return (
            node in rows
            or node in start
            or not (node in inside or node.op in _VIEWS or widens(node))
        )

    reached = [node for node in ordered([*new, *kept], stop=is_input) if is_input(node)]
    constants, used = [x for x in reached if x not in inside], [x for x in reached if x in rows]
    formal = [*constants, *start, *used]
    inputs = tuple(placeholder(("scan", i), *x.kind) for i, x in enumerate(formal))
    body = Program(inputs, rewrite([*new, *kept], dict(zip(formal, inputs, strict=True))))
    loop = Loop(body, len(constants), len(start), length, reverse, until)
    node = make_scan(loop, [*constants, *start.values(), *(rows[x] for x in used)])
    found = rows | {x: item(node, len(start) + i) for i, x in enumerate(kept)}
    columns = (found[x] if x in found else p.broadcast(x, (length, *x.shape)) for x in stacked)
    return [
        *(item(node, i) for i in range(len(start))),
        *(
            p.take(x.args[0], c, 0) if flag else c
            for x, c, flag in zip(given, columns, read, strict=True)
        ),
    ]


def make_scan(loop: Loop, args: Nodes) -> Node:
    return make_multiple(SCAN, args, (loop,))


def _history(node: Node) -> list[Node | None]:
    """For each carry, its value at the start of every iteration, if the scan stacks that."""
    loop: Loop = node.params[0]
    stacked = {x: i for i, x in enumerate(loop.body.outputs) if i >= loop.carries}
    return [
        item(node, stacked[x]) if x in stacked else None for x in loop.split(loop.body.inputs)[1]
    ]


def _with_residuals(outputs: Nodes, index: Node, length: int, budget: int) -> tuple[Node, ...]:
    """Where this loop would repeat a product of a loop whose rows it reads, read that too."""
    present = set(order := ordered(outputs))
    read = [x.args[0] for x in order if _is_row(x, index, length) and x.args[0].op is ITEM]
    offers: dict[Node, Node] = {}
    for source in dict.fromkeys(x.args[0] for x in read if x.args[0].op is SCAN):
        loop: Loop = source.params[0]
        constants, _, rows = loop.split(source.args)
        history = [fresh(x) if h is None else row(h, index) for x, h in _carries(source)]
        args = [*constants, *history, *(row(x, index) for x in rows)]
        given = dict(zip(loop.body.inputs, args, strict=True))
        saved = {
            x: row(item(source, i), index)
            for i, x in enumerate(loop.body.outputs)
            if i >= loop.carries
        }
        given |= {x: value for x, value in saved.items() if value in present}
        for value, x in zip(rewrite(list(saved), given), saved, strict=True):
            if value in present and value.op.work is not None:
                offers[value] = saved[x]
    chosen: dict[Node, Node] = {}
    for value in sorted(offers, key=lambda x: -x.op.work(x) / max(x.size, 1)):  # type: ignore[misc]
        if value.size * length <= budget:
            chosen[value], budget = offers[value], budget - value.size * length
    return rewrite(outputs, chosen)


def _carries(node: Node) -> list[tuple[Node, Node | None]]:
    return list(zip(node.params[0].split(node.args)[1], _history(node), strict=True))


def _spread(
    loop: Loop, marked: Sequence[bool], follow: Callable[[list[bool]], list[bool]]
) -> tuple[list[bool], list[bool]]:
    """The inputs and outputs of the body that a property reaches, over any number of iterations."""
    marked = list(marked)
    while True:
        reached = follow(marked)
        constants, carry, rows = loop.split(marked)
        wider = [a or b for a, b in zip(carry, reached, strict=False)]
        if wider == carry:
            return marked, [*carry, *reached[loop.carries :]]
        marked = [*constants, *wider, *rows]


def _smooth(loop: Loop, moving: Sequence[bool]) -> tuple[list[bool], list[bool]]:
    order = ordered(loop.body.outputs)

    def follow(marked: list[bool]) -> list[bool]:
        sources = [x for x, flag in zip(loop.body.inputs, marked, strict=True) if flag]
        found = autodiff.varying(order, sources)
        return [x in found for x in loop.body.outputs]

    return _spread(loop, moving, follow)


def _pullback(
    node: Node, cotangents: Mapping[int, Node], moving: Sequence[bool]
) -> list[Node | None]:
    """A scan in the other direction, which recomputes each iteration from the carry's history."""
    loop: Loop = node.params[0]
    constants, init, rows = loop.split(node.args)
    of_constants, of_carry, of_rows = (
        [i for i, flag in enumerate(flags) if flag]
        for flags in loop.split(_smooth(loop, moving)[0])
    )
    history = _history(node)
    assert all(h is not None for h in history), "a pruned scan has no derivative"
    stacked = [i for i in cotangents if i >= loop.carries]
    formal = loop.split(loop.body.inputs)
    wrt = [
        part[i]
        for part, chosen in zip(formal, (of_constants, of_carry, of_rows), strict=True)
        for i in chosen
    ]
    outputs = [loop.body.outputs[i] for i in (*of_carry, *stacked)]
    seeds = [fresh(x) for x in outputs]
    slopes = autodiff.backward(outputs, seeds, wrt)
    shares, slopes = slopes[: len(of_constants)], slopes[len(of_constants) :]
    # The history is kept anyway, so a few times as much does not change how memory grows.
    room = _FACTORS * sum(x.size for x in inputs_of([*shares, *slopes]).intersection(formal[1]))
    terms = list(dict.fromkeys(term for share in shares for term in _terms(share, room)))
    thin, summed = ([x for x in terms if _is_thin(x, room) is flag] for flag in (True, False))
    factors = [arg for x in thin for arg in x.args]
    back = Program((*loop.body.inputs, *seeds), (*summed, *slopes, *factors))
    sums, ends = len(summed), len(summed) + len(of_carry)

    def step(k: Node, *carry: Node) -> tuple[Nodes, Nodes]:
        read = [row(x, k) for x in (*history, *rows) if x is not None]
        found = back(*constants, *read, *carry[sums:], *(row(cotangents[i], k) for i in stacked))
        return [*map(p.add, carry[:sums], found), *found[sums:ends]], found[ends:]

    first = [p.zeros_like(x) for x in summed]
    first += [cotangents[i] if i in cotangents else p.zeros_like(init[i]) for i in of_carry]
    last, by_row = scan(step, first, loop.length, reverse=not loop.reverse)
    totals, columns = dict(zip(summed, last, strict=False)), iter(by_row[len(of_rows) :])
    for x in thin:
        left, right, out = x.params
        totals[x] = p.contract(next(columns), next(columns), (-1, *left), (-1, *right), out)
    found = dict(zip(wrt, [*rewrite(shares, totals), *last[sums:], *by_row], strict=False))
    return [found.get(x) for x in loop.body.inputs]


def _is_thin(node: Node, room: int) -> bool:
    """Whether to sum this product over all iterations at once, as for a recurrent weight."""
    return node.op is CONTRACT and sum(x.size for x in node.args) <= min(node.size, room)


def _terms(share: Node, room: int) -> list[Node]:
    """What an iteration's share of a gradient is linear in, with each thin product by itself."""
    if share.op not in (ADD, RESHAPE, TRANSPOSE):
        return [share]
    terms = [term for arg in share.args for term in _terms(arg, room)]
    return terms if any(_is_thin(term, room) for term in terms) else [share]


def _rerun(loop: Loop, body: Program, constants: Nodes, init: Nodes, rows: Nodes) -> list[Node]:
    """The results of a loop like this one with another body."""

    def step(k: Node, *carry: Node) -> tuple[Nodes, Nodes]:
        outputs = body(*constants, *carry, *(row(x, k) for x in rows))
        return outputs[: len(init)], outputs[len(init) :]

    last, stacked = scan(step, init, loop.length, reverse=loop.reverse, until=loop.until, budget=0)
    return [*last, *stacked]


def _batch(node: Node, *args: Node) -> Node:
    loop: Loop = node.params[0]
    given = [new.ndim > old.ndim for new, old in zip(args, node.args, strict=True)]
    size = args[given.index(True)].shape[0]

    def mapped(marked: Sequence[bool]) -> Program:
        pairs = zip(loop.body.inputs, marked, strict=True)
        inputs = {x: fresh(x, size) if flag else x for x, flag in pairs}
        return Program(tuple(inputs.values()), vmap.batched(loop.body.outputs, inputs))

    def follow(marked: list[bool]) -> list[bool]:
        pairs = zip(mapped(marked).outputs, loop.body.outputs, strict=True)
        return [new.ndim > old.ndim for new, old in pairs]

    marked, results = _spread(loop, given, follow)
    inputs, outputs = mapped(marked)
    shapes = [x.shape for x in loop.split(inputs)[1]]
    outputs = (*map(p.broadcast, outputs, shapes), *outputs[loop.carries :])
    constants, init, rows = loop.split(args)
    rows = [
        p.move_axis(x, 0, 1) if flag else x
        for x, flag in zip(rows, loop.split(given)[2], strict=True)
    ]
    init = list(map(p.broadcast, init, shapes))
    found = _rerun(loop, Program(inputs, outputs), constants, init, rows)
    return pack(
        [
            p.move_axis(x, 1, 0) if flag and i >= loop.carries else x
            for i, (x, flag) in enumerate(zip(found, results, strict=True))
        ]
    )


def _pin(node: Node, args: Nodes, base: Nodes) -> Node:
    """Run the loop at both points side by side, so that one follows the other's branches."""
    loop: Loop = node.params[0]
    inputs, outputs = loop.body
    twins = [fresh(x) for x in inputs]
    moved = autodiff.pinned(outputs, dict(zip(inputs, twins, strict=True)))
    formal = [[*a, *b] for a, b in zip(loop.split(inputs), loop.split(twins), strict=True)]
    actual = [[*a, *b] for a, b in zip(loop.split(base), loop.split(args), strict=True)]
    body = Program(tuple(x for part in formal for x in part), (*outputs[: loop.carries], *moved))
    return pack(_rerun(loop, body, *actual)[loop.carries :])


SCAN = Op(
    "scan",
    results=lambda node: node.params[0].results(),
    reach=lambda node, moving: _smooth(node.params[0], moving)[1],
    pullback=_pullback,
    batch=_batch,
    mixed=True,
    pin=_pin,
)
